"""Commands that work over many runs: `capacity`, `explore` and `compare`."""
