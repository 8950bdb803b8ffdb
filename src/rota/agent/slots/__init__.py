"""What the agent does for each slot: an account, directories, cgroups and a runner."""
