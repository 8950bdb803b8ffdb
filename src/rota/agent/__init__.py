"""The agent: starts runners on its node, and relays between them and the server.

`state.py` decides and `agent.py` acts. Only the CLI may import it, to start one.
"""
