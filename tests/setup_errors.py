"""Reads a SetupError that `pytest.raises` has caught."""


def keys_of(refusal):
    """The plan's keys that it has problems with."""
    return [problem.key for problem in refusal.value.problems]
