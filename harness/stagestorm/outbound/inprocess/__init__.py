"""The part of the outbound guard that runs inside each of the user's Python processes.

A service may use its own Python, without Stagestorm installed. So this package uses only the
standard library of Python 3.9 and `hosts`, imports by relative names, and must import quickly.
"""
