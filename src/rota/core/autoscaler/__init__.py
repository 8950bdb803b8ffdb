"""Which machines to start and to stop. It changes only their records; the server acts on those."""
