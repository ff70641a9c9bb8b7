"""Finds the highest rate at which a plan's expectations hold and no backlog grows."""
