"""The plan: its models, how it is read, and the messages for bad input."""
