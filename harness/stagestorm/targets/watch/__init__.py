"""Evidence of how the target's code treats its process: a held event loop, work left running."""
