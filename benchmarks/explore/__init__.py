"""Measures `stagestorm explore` on planted flaws. Run it as `python -m benchmarks.explore`."""
