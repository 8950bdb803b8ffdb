"""From a user's options to a job on the server: drafts.py makes and checks it, and sending.py sends it.

The rest of the client, the command line and compat/ may import this.
"""
