"""Finding the cluster, starting a personal one, and talking to it."""
