"""Pools of machines on an OpenStack cloud."""
