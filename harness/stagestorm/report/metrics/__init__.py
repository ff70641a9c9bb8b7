"""A run's Prometheus metrics, computed from the rows that reach the coordinator."""
