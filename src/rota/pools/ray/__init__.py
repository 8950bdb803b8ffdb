"""Pools whose machines are shares of a Ray cluster."""
