"""Carrying out the autoscaler's decisions: one driver for each pool makes its engine agree with the records.

The event loop runs this, and the routes for pools import it.
"""
