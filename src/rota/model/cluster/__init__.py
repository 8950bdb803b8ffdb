"""Nodes, queues, users, pools and clouds."""
