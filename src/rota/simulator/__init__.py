"""Replaying past jobs through the real core, on a fake clock. Only the CLI imports this."""
