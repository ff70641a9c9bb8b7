"""Runs a user's locustfile, unmodified, and turns what its users do into request rows."""

import locust  # noqa: F401  It must monkey-patch before anything else is imported.
