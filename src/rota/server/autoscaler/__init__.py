"""Carrying out the autoscaler's decisions: one driver for each pool makes its engine agree with the records."""
