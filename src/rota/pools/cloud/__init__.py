"""What every cloud shares: its settings, and the script that boots a machine."""
