"""Finding the cluster, starting a personal one, and talking to it.

The rest of the client, the command line and `rota.compat` import it.
"""
