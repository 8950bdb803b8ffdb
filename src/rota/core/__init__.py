"""Scheduling decisions. No clock, I/O or randomness: state, an input and the time go in; events come out."""
