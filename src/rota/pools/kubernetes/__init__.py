"""Pools whose machines are Pods."""
