"""Stops the user's code from calling other machines, unless `--allow-host` names them."""
