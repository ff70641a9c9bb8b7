"""Finds the faults that break a target, and shrinks each to its cause."""
