"""The run folder: what it holds, how a run saves it, and how it is read and recovered."""
