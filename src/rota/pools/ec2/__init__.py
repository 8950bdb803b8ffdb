"""Pools of machines on Amazon EC2, or on any cloud with its API."""
