"""What the agent does for each slot: an account, directories, cgroups, blobs and a runner.

Only the agent may import it.
"""
