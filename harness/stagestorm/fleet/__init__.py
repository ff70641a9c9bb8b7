"""The Ray actors that run the target."""
