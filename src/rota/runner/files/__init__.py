"""A slot's copy of a snapshot, and the files that its tasks write there.

Only the runner may import it.
"""
