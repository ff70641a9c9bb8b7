"""Measures Stagestorm and its peers in turn. Run it as `python -m benchmarks`."""
