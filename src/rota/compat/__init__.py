"""Other tools' interfaces, on top of the client.

Only the command line, `rota` and `rota.dispy` import it.
"""
