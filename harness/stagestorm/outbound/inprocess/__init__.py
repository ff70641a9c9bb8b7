"""The part of the outbound guard that runs inside each Python process of the user's.

A service may have a Python of its own, with no Stagestorm in it. So this package uses only the
standard library of Python 3.9, imports itself by relative names, and is quick to import.
"""
