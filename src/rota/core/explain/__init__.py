"""Why a job waits, when it may start, and what would start it sooner. None of this changes the state.

The server may import it, and nothing else in the core does.
"""
