"""Processes that outlive the client for a job's sake: to hold its SSH hosts, renew its credential or cancel it.

Only the client and the stand-ins import it.
"""
