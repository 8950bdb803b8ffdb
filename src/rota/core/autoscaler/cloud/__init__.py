"""What only clouds add to scaling: instance types, money, bans, and sharing a full cloud."""
