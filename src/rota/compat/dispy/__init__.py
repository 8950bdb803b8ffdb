"""What is behind `rota.dispy`. Nodes import `remote`, so this file imports nothing.

`rota.dispy` and the command line import it. Stored pickles name `remote`, `namespace` and `allocations`.
"""
