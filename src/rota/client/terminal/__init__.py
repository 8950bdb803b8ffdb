"""Joining this process's terminal or standard input to a task's.

The command line and `rota.compat` import it.
"""
