"""Stage faults: what they do to a call, and how they reach a stage, a part or a function."""
