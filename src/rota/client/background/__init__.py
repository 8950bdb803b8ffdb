"""Processes that outlive the client for a job's sake: they keep its SSH hosts and renew its credential."""
