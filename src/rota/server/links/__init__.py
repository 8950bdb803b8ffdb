"""The server's side of the lasting connections: to agents, Executors and terminals."""
