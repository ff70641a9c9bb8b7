"""The plan: its models, how it is read, and the messages for bad input.

Start at `loader.load_plan`. It reads a `document`, fills it in (`resolve`), validates it into the
models (`validation`), and then checks the `rules` that span sections.
"""
