"""What this node has, and how much of it is in use."""
