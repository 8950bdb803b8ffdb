"""Which nodes belong to the cluster, and whether they are healthy."""
