"""The sockets that the server listens on, and what all connections share. The rest of the server may import this."""
