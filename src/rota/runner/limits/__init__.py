"""Holding a slot's processes to their account, CPUs and memory, and finding all of them.

The runner may import it, and the agent.
"""
