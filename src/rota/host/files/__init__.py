"""Packing a directory's files, and landing them in another. Clients and runners share this."""
