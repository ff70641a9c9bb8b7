"""Finding, starting and stopping outside programs."""
