"""Replaying a workload through the core, on a clock of its own."""
