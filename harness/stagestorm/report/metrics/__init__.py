"""The whole fleet's Prometheus metrics, worked out from the rows that the coordinator gets."""
