"""Booting cloud machines for the jobs of an HTCondor pool."""
