"""`scontrol`, which shows and changes jobs, nodes and partitions."""
