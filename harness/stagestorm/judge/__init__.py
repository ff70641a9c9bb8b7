"""Turns a recording into a verdict and a summary. Start at `verdict.judge`."""
