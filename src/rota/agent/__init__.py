"""The agent: starts runners on its node and relays between them and the server."""
