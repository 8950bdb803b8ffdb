"""Grid Engine's commands, and PBS's `qsub`."""
