"""Keeps the user's code from calling other machines unasked."""
