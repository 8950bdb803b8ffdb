"""Answers about a sweep: each task's values, the table of results, and the groups of failures."""
