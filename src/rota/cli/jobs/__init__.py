"""The commands that make, show and change jobs."""
