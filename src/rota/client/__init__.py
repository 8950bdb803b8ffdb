"""What a user's process runs: Client, Executor and the start of a personal cluster."""
