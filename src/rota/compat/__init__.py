"""Other schedulers' interfaces, on top of the client."""
