"""From a recording to a verdict, in pure functions."""
