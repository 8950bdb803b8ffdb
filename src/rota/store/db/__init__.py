"""Opening a database of either kind, and surviving damage and restores. The store and the server import this."""
