"""Joining this process's terminal or standard input to a task's."""
