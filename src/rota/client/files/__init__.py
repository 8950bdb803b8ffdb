"""The submitter's side of files: snapshots go out, and what tasks wrote comes back.

Only the client imports it.
"""
