"""The server: one writer around the core, and the routes and links that feed it.

`main` starts the process, `event_loop` runs it, and `service` holds its parts. Every change goes through `writer`.
Only the CLI imports this, to start a server or to copy its database.
"""
