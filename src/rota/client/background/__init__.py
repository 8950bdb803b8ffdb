"""Keepers: processes that outlive the client for a job's sake, to hold its SSH hosts or renew its credential.

Only the client imports it.
"""
