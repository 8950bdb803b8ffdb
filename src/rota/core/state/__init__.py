"""The cluster as the core holds it, and its indexes.

The rest of the core imports it; it imports only `model`.
"""
