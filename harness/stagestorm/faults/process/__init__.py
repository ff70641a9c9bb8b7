"""Faults on the processes that a run started."""
