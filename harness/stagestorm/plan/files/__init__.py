"""Reads case files and traces, in the forms that people and their programs save."""
