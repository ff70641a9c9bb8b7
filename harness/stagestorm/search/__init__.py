"""Finds what nobody wrote a plan for: the highest load that holds, and the faults that break it."""
