"""The jobs that wait, indexed by queue, scheduling class and family. The rest of the core may import it."""
