"""Sends the load: a plan's own schedule, or a user's locustfile.

Only `worker` and `locustfile` import Locust, which monkey-patches the process that imports it.
"""
