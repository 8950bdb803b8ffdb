"""What `runner/worker.py` loads, by path, in the user's Python. It imports nothing of rota but `inside`."""
