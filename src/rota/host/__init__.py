"""This machine: rota's home, locks, starting processes, systemd and terminals.

Any process may import this.
"""
