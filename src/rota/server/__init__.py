"""The server: one writer loop around the core, and the routes that feed it."""
