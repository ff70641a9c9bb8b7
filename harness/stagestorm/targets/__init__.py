"""The kinds of target, one module each, and the code that they share."""
