"""The commands that run, show and change a cluster."""
