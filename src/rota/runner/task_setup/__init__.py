"""What a task starts with: its directory, variables, script and credential."""
