"""The `rota` command. main.py lists the commands; those about jobs are in jobs/, and the rest in cluster/.

It reaches the cluster through the client, and nothing imports it.
"""
