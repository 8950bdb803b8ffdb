"""Converting Cloud Scheduler's configuration files.

Only the command line imports it.
"""
