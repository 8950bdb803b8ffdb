"""The server's side of the lasting connections: to agents, Executors and terminals.

The service holds one of each kind, and routes hand their WebSockets to them.
"""
