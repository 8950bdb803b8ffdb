"""The user's side: `Client`, `Executor`, and all that they need to submit a job and follow it.

The command line and `rota.compat` stand on it. No daemon imports it.
"""
