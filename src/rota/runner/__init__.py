"""The runner: owns one slot's processes, and outlives its agent."""
