"""Python environments on this machine: where they are kept, building one, and receiving a copy of one."""
