"""Reading the tables and lists behind --params and --each.

Only `client/submit` imports it.
"""
