"""The HTTP API. A route checks its input, then asks for a change or a view."""
