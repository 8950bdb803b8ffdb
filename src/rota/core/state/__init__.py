"""The cluster as the core holds it, and its indexes. `cluster.py` is the place to start.

The rest of the core imports it; it imports only `model`.
"""
