"""A run that is killed, or whose disk fills, is recovered whole and never passes."""

import asyncio
import errno
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

from recordings import judged, request
from stagestorm.engine.storage import open_run, saving
from stagestorm.errors import SetupError
from stagestorm.judge.verdict import judge
from stagestorm.plan.schedule import CaseOrder, Schedule, Segment
from stagestorm.record import folder as run_folder
from stagestorm.record import journal as journal_module
from stagestorm.record import saver, tables
from stagestorm.record.journal import Journal
from stagestorm.record.manifest import Manifest, Outline, Window
from stagestorm.record.problems import CoordinatorDied
from stagestorm.record.reader import Recording
from stagestorm.record.rows import EventRow, StageRow, StageStatus

SCHEDULE, DECK = Schedule((Segment(0.0, 60.0, 10.0, 10.0),)), CaseOrder(3, (1.0, 2.0, 3.0))
(ARRIVALS,) = SCHEDULE.chunks(DECK, 7)
OUTLINE = Outline("test", 600, 5.0, (Window("all", "phase", 0.0, 60.0),), ("p50 < 1s",))
LOADED = SimpleNamespace(
    traffic=SimpleNamespace(schedule=SCHEDULE),
    cases=SimpleNamespace(order=DECK),
    plan=SimpleNamespace(seed=7),
)
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
TABLES = {f"{table}.parquet" for table in ("requests", "stages", "events", "resources", "calls")}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(saver, "RESERVE_BYTES", 10)


def full(*_):
    raise FULL


def started(folder, outline=OUTLINE):
    return saving(folder, Manifest(plan=outline), LOADED, folder)


def rows(ids):
    return [request(case=ARRIVALS.case[n])._replace(id=n, due_s=ARRIVALS.due_s[n]) for n in ids]


def killed_after(folder, *batches):
    with started(folder) as run:
        for batch in batches:
            run.requests(rows(batch))
    return folder


def cut_short_by(folder, summary):
    """The saved reason, which must also be the verdict's first."""
    reason = Manifest.load(folder).cut_short
    assert summary.reasons[0] == str(reason)
    return reason


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_finished_run_is_plain_parquet(tmp_path):
    with started(tmp_path) as run:
        run.requests(rows(range(600)))
        run.finish(Manifest(plan=OUTLINE))
    assert names(tmp_path) == {"run.json", *TABLES}
    assert judge(open_run(tmp_path)).verdict == "pass"


def test_a_killed_run_gets_back_its_rows_and_the_rest_of_its_schedule(tmp_path):
    origin_at = time.monotonic() - 10
    with started(tmp_path) as run:
        run.begin(origin_at)
        run.requests(rows(range(1, 80)))
        run.stages([StageRow(1, "rank", origin_at + 2, 3.0, StageStatus.OK)])
        run.events([EventRow(origin_at + 4, "route.decided", request=1)])
    summary = judge(open_run(tmp_path))
    assert (summary.verdict, summary.exit_code) == ("inconclusive", 3)
    assert isinstance(cut_short_by(tmp_path, summary), CoordinatorDied)
    assert names(tmp_path) == {"run.json", *TABLES}
    saved = pd.read_parquet(tmp_path / "requests.parquet").sort_values("id", ignore_index=True)
    assert np.array_equal(saved["due_s"], ARRIVALS.due_s)
    assert np.array_equal(saved["case"], ARRIVALS.case)
    assert list(saved["outcome"][:81]) == ["lost", *["ok"] * 79, "lost"]
    assert set(saved.loc[saved["due_s"] > 30, "outcome"]) == {"unsent"}
    assert list(pd.read_parquet(tmp_path / "stages.parquet")["at_s"].round(6)) == [2]
    assert list(pd.read_parquet(tmp_path / "events.parquet")["at_s"].round(6)) == [4]
    assert judge(open_run(tmp_path)) == summary


def test_a_run_killed_after_its_last_request_still_does_not_pass(tmp_path):
    summary = judge(open_run(killed_after(tmp_path, range(600))))
    assert (summary.outcomes["ok"], summary.verdict) == (600, "inconclusive")


@pytest.mark.parametrize(
    ("tear", "kept"),
    [
        (lambda data: data[:-1], 10),
        (lambda data: data[:-100], 10),
        (lambda data: data[:-50] + bytes(50), 10),
        (lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], 10),
        (lambda data: data + bytes(4096), 30),
        (lambda data: data + b"\xff" * 5, 30),
        (lambda data: data + b"\xff" * 50, 30),
    ],
)
def test_a_torn_tail_is_dropped(tmp_path, tear, kept):
    journal = killed_after(tmp_path, range(10), range(10, 30)) / "journal"
    journal.write_bytes(tear(journal.read_bytes()))
    outcomes = list(open_run(tmp_path).labels("outcome"))
    assert (len(outcomes), outcomes.count("ok")) == (600, kept)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(Path.unlink, "no journal"), (lambda path: path.write_bytes(b""), "beginning is damaged")],
)
def test_without_its_journal_a_killed_run_is_refused(tmp_path, damage, message):
    damage(killed_after(tmp_path, range(10)) / "journal")
    with pytest.raises(SetupError, match=message):
        open_run(tmp_path)


def test_a_run_that_is_still_going_is_left_alone(tmp_path):
    with started(tmp_path) as run:
        with pytest.raises(SetupError, match="still going"):
            open_run(tmp_path)
        run.requests(rows(range(600)))
        run.finish(Manifest(plan=OUTLINE))
    assert len(Recording.open(tmp_path).column("due_s")) == 600


def test_a_killed_closed_loop_has_the_requests_that_it_had_sent(tmp_path):
    planned = replace(OUTLINE, scheduled=0, closed_loop=True)

    async def watch_for_a_moment(run):
        grown = replace(planned, scheduled=25, tags={"/home": [0, 1, 2]})
        watching = asyncio.create_task(run.watch(lambda: grown, asyncio.Event()))
        await asyncio.sleep(0)
        watching.cancel()

    with started(tmp_path, planned) as run:
        run.requests(rows(range(1, 21)))
        asyncio.run(watch_for_a_moment(run))
    summary = judge(open_run(tmp_path))
    assert (summary.scheduled, summary.outcomes["ok"], summary.outcomes["lost"]) == (25, 20, 5)
    assert summary.tags["/home"].scheduled == 25
    assert summary.duration_s == pytest.approx(ARRIVALS.due_s[20], abs=0.01)


@pytest.mark.parametrize(
    ("owner", "name", "kept"),
    [
        (Journal, "append", 300),
        (tables._TableWriter, "add", 600),
        (tables._TableWriter, "close", 600),
        (saver, "sync", 600),
        (Manifest, "save", 600),
    ],
)
def test_a_full_disk_at_any_write_is_told_and_loses_nothing_saved(tmp_path, owner, name, kept):
    with started(tmp_path) as run, pytest.MonkeyPatch.context() as patch:
        run.requests(rows(range(300)))
        patch.setattr(owner, name, full)
        run.requests(rows(range(300, 600)))
        run.finish(Manifest(plan=OUTLINE, complete=True))
    summary = judge(open_run(tmp_path))
    assert (summary.verdict, summary.outcomes["ok"]) == ("inconclusive", kept)
    assert cut_short_by(tmp_path, summary).errno == errno.ENOSPC


def test_a_full_scratch_folder_stops_the_run(tmp_path, monkeypatch):
    scratch, stop = Path("/elsewhere/storm-1"), asyncio.Event()
    monkeypatch.setattr(saver, "fullness", lambda folder: FULL if folder == scratch else None)
    with saving(tmp_path, Manifest(plan=OUTLINE), LOADED, scratch) as run:
        asyncio.run(run.watch(lambda: OUTLINE, stop))
    assert stop.is_set()
    reason = cut_short_by(tmp_path, judge(open_run(tmp_path)))
    assert (reason.folder, reason.errno) == ("/elsewhere", errno.ENOSPC)


def test_with_no_room_to_recover_it_is_judged_from_memory_and_saved_later(tmp_path):
    killed_after(tmp_path, range(100))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal_module, "sync", full)
        from_memory = judge(open_run(tmp_path))
    assert names(tmp_path) == {"run.json", "journal"}
    assert from_memory == judge(open_run(tmp_path))
    assert names(tmp_path) == {"run.json", *TABLES}


def test_a_run_whose_reports_are_missing_does_not_pass(tmp_path):
    passed = judged(tmp_path, [request()] * 10)
    summary = passed.unsaved(FULL)
    assert (passed.exit_code, summary.exit_code, summary.verdict) == (0, 3, "inconclusive")
    assert "was full" in summary.reasons[0]


def test_a_file_that_does_not_fit_leaves_the_old_one(tmp_path, monkeypatch):
    def half(path, content):
        path.write_text(content[:2].decode())
        raise FULL

    (path := tmp_path / "summary.json").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(OSError, match=r"summary\.json"):
        run_folder.write_whole(path, b"newer")
    assert (names(tmp_path), path.read_text()) == ({"summary.json"}, "old")


def test_set_up_names_a_full_disk_and_only_that(tmp_path, monkeypatch):
    with (
        pytest.raises(SetupError, match=r"was full.*did not start"),
        run_folder.needing_room(tmp_path),
    ):
        full()
    with pytest.raises(PermissionError), run_folder.needing_room(tmp_path):
        raise PermissionError
    monkeypatch.setattr(run_folder, "fullness", lambda _: FULL)
    with (
        pytest.raises(SetupError) as raised,
        run_folder.needing_room(),
        run_folder.needing_room(tmp_path),
    ):
        raise SetupError("Ray exited with code 1.")
    assert ["was full" in str(problem) for problem in raised.value.problems] == [False, True]


def test_a_disk_that_only_claims_to_be_full_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert run_folder.fullness(tmp_path) is None
