"""Starting child processes, talking to them, and ending them."""
