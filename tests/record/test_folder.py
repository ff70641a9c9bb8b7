import json
from types import SimpleNamespace

import pandas as pd
import pytest

from recordings import record, request
from stagestorm.errors import SetupError
from stagestorm.judge.verdict import judge
from stagestorm.masking import Secrets, mask_logs
from stagestorm.record.folder import RunFolder
from stagestorm.record.manifest import NodeSummary
from stagestorm.record.reader import Recording


def test_runs_in_the_same_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {RunFolder.claim("../my plan", None).path for _ in range(5)}
    assert len(folders) == 5
    assert all(folder.parent.name == "runs" and "my-plan" in folder.name for folder in folders)


def test_out_may_be_empty_but_is_never_overwritten(tmp_path):
    assert RunFolder.claim("a", tmp_path).path == tmp_path
    with pytest.raises(SetupError, match="never overwrites"):
        RunFolder.claim("b", tmp_path)


def test_out_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "notes").write_text("keep")
    with pytest.raises(SetupError, match="never overwrites"):
        RunFolder.claim("a", tmp_path / "notes")
    with pytest.raises(SetupError, match="cannot be made"):
        RunFolder.claim("a", tmp_path / "notes" / "inside")


def test_giving_back_leaves_things_as_they_were(tmp_path):
    RunFolder.claim("a", tmp_path / "new").give_back()
    folder = RunFolder.claim("a", tmp_path)
    (tmp_path / "plan.yaml").touch()
    folder.give_back()
    assert list(tmp_path.iterdir()) == []


def test_logs_are_masked_and_otherwise_left_as_they_are(tmp_path):
    folder = RunFolder.claim("a", tmp_path)
    (folder.logs / "actor-0.log").write_bytes(b"key=hunter22\r\n\xff\xfe\n")
    mask_logs(folder.logs, Secrets(["hunter22"]))
    assert (folder.logs / "actor-0.log").read_bytes() == b"key=***\r\n\xff\xfe\n"


@pytest.mark.parametrize("mask", ["", "a mask that is longer"])
def test_a_long_log_is_masked_where_it_lies(tmp_path, mask):
    lines = "".join(f"{n} hunter22 {'x' * 1000}\n" for n in range(3000))
    (tmp_path / "actor-0.log").write_text(lines)
    mask_logs(tmp_path, SimpleNamespace(mask=lambda text: text.replace("hunter22", mask)))
    is_masked = (tmp_path / "actor-0.log").read_text() == lines.replace("hunter22", mask)
    assert is_masked


def test_pandas_opens_every_table_even_an_empty_one(tmp_path):
    record(tmp_path, [request()] * 3)
    sizes = {path.stem: len(pd.read_parquet(path)) for path in tmp_path.glob("*.parquet")}
    assert sizes == {"requests": 3, "stages": 0, "events": 0, "resources": 0, "calls": 0}


def test_the_nodes_reach_the_summary(tmp_path):
    record(tmp_path, [request()], nodes=(NodeSummary("b", (0, 2), 1, -3.5, 0.25),))
    judge(Recording.open(tmp_path)).save(tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["nodes"] == [
        {
            "name": "b",
            "actors": [0, 2],
            "workers": 1,
            "clock_offset_ms": -3.5,
            "clock_error_ms": 0.25,
        }
    ]


def edit_manifest(folder, change):
    manifest = json.loads((folder / "run.json").read_text())
    change(manifest)
    (folder / "run.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "run.json").unlink(), "not a run folder"),
        (lambda f: (f / "run.json").write_text("{"), "cannot be read"),
        (lambda f: (f / "stages.parquet").unlink(), "stages.parquet cannot be read"),
        (lambda f: (f / "requests.parquet").write_text("x"), "requests.parquet cannot be read"),
        (lambda f: edit_manifest(f, lambda m: m.update(format=3)), "Upgrade Stagestorm"),
        (lambda f: (f / "run.json").write_text('{"format": 3, "plan": 1}'), "has format 3"),
        (lambda f: edit_manifest(f, lambda m: m["plan"].update(expectations=["x < 1"])), "Upgrade"),
        (lambda f: edit_manifest(f, lambda m: m.update(complete=False)), "incomplete"),
        (lambda f: edit_manifest(f, lambda m: m["plan"].update(scheduled=4)), "4 requests were"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(tmp_path, damage, message):
    damage(record(tmp_path, [request()] * 3))
    with pytest.raises(SetupError, match=message):
        judge(Recording.open(tmp_path))
