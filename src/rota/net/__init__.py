"""Reaching the server: its address, HTTP, and finding it on the network.

Clients, agents and runners import this.
"""
