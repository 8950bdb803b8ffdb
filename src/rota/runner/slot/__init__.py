"""One slot: `state.py` decides, in the words of `instructions.py`, and `loop.py` does the I/O.

Only `runner/main.py` and the roles that extend a slot, such as `runner/setup_role`, may import it.
"""
