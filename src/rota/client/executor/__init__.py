"""`rota.Executor`, its futures, and its link to its job. `session_state.py` explains how that link works.

`rota` exports it and `rota.compat` builds on it. The rest of the client does not import it.
"""
