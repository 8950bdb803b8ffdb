"""What this node has, and how much of it is in use.

Only the agent may import it.
"""
