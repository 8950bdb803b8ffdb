"""`rota.Client`. Each group of its methods is a class in a module of its own, and client.py joins them.

The command line, the Executor and compat/ may import this.
"""
