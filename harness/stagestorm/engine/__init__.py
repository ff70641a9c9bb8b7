"""The coordinator: one run from start to end, on one node or several."""
