"""Which job gets the next slot and where, and which tasks stream through the slots."""
