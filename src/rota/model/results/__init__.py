"""What a sweep came to: its table of results, its failures in groups, and what its tasks used."""
