"""All that is particular to jobs whose calls are forked from one setup process on each node, as dispy's are.

The slot in the setup role runs no task and takes no capacity. It holds the process that has run the job's setup.
The job's other slots are workers, and each gets a fork of that process (`runner/in_worker/forking.py`). So calls
share the setup's memory, and are still limited and stopped slot by slot.

Only `runner/main.py` may import it, and does so only for such a job.
"""
