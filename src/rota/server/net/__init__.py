"""The sockets that the server listens on, and what all connections share."""
