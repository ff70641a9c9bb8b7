import itertools
import json
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from stagestorm.cli.scheduler import Cron, call_on_failure, keep_schedule
from stagestorm.errors import SetupError


class FakeClock:
    def __init__(self, start):
        self.moment = datetime.fromisoformat(start)

    def now(self):
        return self.moment

    def sleep_until(self, moment):
        self.moment = moment.astimezone(self.moment.tzinfo)
        return True


def history(tmp_path, cron, start, runs):
    """`runs` is the exit code and the minutes of each."""
    clock, planned = FakeClock(start), iter(runs)

    def run(_):
        code, minutes = next(planned)
        clock.moment += timedelta(minutes=minutes)
        return code

    with closing(keep_schedule(cron, tmp_path, run, clock)) as entries:
        return list(itertools.islice(entries, len(runs)))


def test_it_goes_on_through_failures_and_never_overlaps(tmp_path):
    runs = [(0, 1), (1, 25), (2, 1), (139, 1)]
    entries = history(tmp_path, Cron.parse("*/10 * * * *", "UTC"), "2026-01-01T00:05Z", runs)
    assert [(e.due[11:16], e.verdict, e.skipped) for e in entries] == [
        ("00:10", "pass", 0),
        ("00:20", "fail", 2),
        ("00:50", "not_run", 0),
        ("01:00", "inconclusive", 0),
    ]
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert [json.loads(line)["exit_code"] for line in lines] == [0, 1, 2, 139]


@pytest.mark.parametrize(
    ("start", "dues"),
    [
        ("2026-03-28T12:00Z", ["2026-03-29T03:00:00+02:00", "2026-03-30T02:30:00+02:00"]),
        ("2026-10-24T12:00Z", ["2026-10-25T02:30:00+02:00", "2026-10-26T02:30:00+01:00"]),
    ],
)
def test_a_nightly_run_happens_once_when_the_clocks_change(tmp_path, start, dues):
    entries = history(tmp_path, Cron.parse("30 2 * * *", "Europe/Berlin"), start, [(0, 1)] * 2)
    assert [entry.due for entry in entries] == dues


def test_two_schedules_cannot_share_a_folder(tmp_path):
    cron, clock = Cron.parse("* * * * *", "UTC"), FakeClock("2026-01-01T00:00Z")
    with closing(keep_schedule(cron, tmp_path, lambda _: 0, clock)) as first:
        next(first)
        with pytest.raises(SetupError, match="Another schedule"):
            next(keep_schedule(cron, tmp_path, lambda _: 0, clock))


def test_the_failure_command_is_told_of_the_run(tmp_path):
    (entry,) = history(tmp_path, Cron.parse("* * * * *", "UTC"), "2026-01-01T00:00Z", [(1, 0)])
    command = f'echo "$STAGESTORM_VERDICT $STAGESTORM_RUN" > "{tmp_path}/told"; exit 7'
    assert call_on_failure(command, entry, lambda: False) == "exited with code 7"
    assert (tmp_path / "told").read_text() == f"fail {entry.folder}\n"
    assert "was ended" in call_on_failure("sleep 600", entry, interrupted=lambda: True)


def test_a_bad_expression_and_zone_are_reported_together():
    with pytest.raises(SetupError, match=r"(?s)Bad hour.*like Europe/Berlin"):
        Cron.parse("0 25 * * *", "Europe/Berln")
