"""Keeping a server running: its database, disk, log and metrics."""
