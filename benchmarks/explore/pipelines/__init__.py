"""Small pipelines with one flaw each. `build(flawed=False)` makes the healthy twin."""
