"""Scheduling decisions. No clock, I/O or randomness: state, an input and the time go in; events come out.

Only the server and the simulator import this. They change the state through `apply` and its `inputs` alone.
They may read `state`, and ask `queries`, `fit` and `explain` about it.
"""
