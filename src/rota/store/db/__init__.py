"""Opening a database of either kind, and surviving damage and restores."""
