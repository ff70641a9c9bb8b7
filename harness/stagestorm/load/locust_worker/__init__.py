"""A Locust process. Nothing else imports Locust, which monkey-patches on import."""

import locust  # noqa: F401  It must patch before anything else is imported.
