"""Case files and traces, read as people and their programs save them."""
