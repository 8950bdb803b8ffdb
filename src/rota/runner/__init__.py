"""The runner: owns one slot's processes, and outlives its agent.

`main.py` starts it, and `slot/state.py` has its rules. Only the agent may import it.
"""
