"""Reaching hosts through the system's ssh: for a user's --hosts, and for the pool kind of that name.

The client, the command line, pools, the server and the agent import it.
"""
