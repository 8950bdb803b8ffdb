"""The commands that make, show and change jobs. Only cli/ imports this."""
