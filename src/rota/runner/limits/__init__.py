"""Holding a slot's processes to their account, CPUs and memory, and finding all of them."""
