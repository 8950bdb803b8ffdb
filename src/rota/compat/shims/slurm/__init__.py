"""Slurm's commands."""
