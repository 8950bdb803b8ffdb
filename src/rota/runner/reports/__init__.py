"""What passes between a runner and its agent: orders come by a socket, and reports leave by a journal.

Only the runner may import it.
"""
