"""Which faults end with a load whose length only a locustfile's shape decides."""

import pytest

from stagestorm.record.manifest import Window

PLANNED = Window("locust", "phase", 0, 600)


def flapping(start_s, until_s=600):
    spans = tuple((at_s, at_s + 1) for at_s in range(start_s, until_s, 10))
    return Window("flaps", "fault", start_s, spans[-1][1] - start_s, spans=spans)


@pytest.mark.parametrize(
    ("fault", "ends_with_it"),
    [
        (Window("throughout", "fault", 0, 600), True),
        (Window("for a set time", "fault", 0, 90), False),
        (Window("late", "fault", 30, 570), False),
        (flapping(0), True),
        (flapping(5), True),
        (flapping(5, until_s=300), False),
        (flapping(60), False),
    ],
)
def test_a_load_that_ends_at_a_minute(fault, ends_with_it):
    assert fault.ends_with(PLANNED, 60) == ends_with_it
