"""Pools whose machines are jobs of a batch system."""
