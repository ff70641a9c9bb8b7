"""The events of `target.record_parts`. The subject of each is a part's path."""

PART_KNOWN = "part.known"
"""Once for each actor. Its data has `stage`, `kind`, `inner` and `last`."""
PART_RAN = "part.ran"
"""For each call that was not skipped. Its data has `ms` and `found`."""
