"""What a task starts with: its directory, variables, script and credential.

Only the runner may import it.
"""
