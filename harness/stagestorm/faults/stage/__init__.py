"""Faults inside the target's own process."""
