"""Keeping a server running: its database, disk, log and metrics.

The rest of the server may import this, and the CLI imports `databases`.
"""
