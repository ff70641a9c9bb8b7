"""The pipelines of the reliability missions, each in a hardened and a fragile variant."""
