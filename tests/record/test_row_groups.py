"""However the tables are split into row groups, they read the same, and in little memory."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordings import record, request
from stagestorm.errors import SetupError
from stagestorm.judge import breakdown
from stagestorm.judge.verdict import judge
from stagestorm.record.manifest import Manifest
from stagestorm.record.reader import Recording
from stagestorm.record.rows import ResourceRow
from stagestorm.record.tables import Writer

REAL_RUN = Path(__file__).parent / "format-1"


def test_the_summary_depends_on_neither_the_order_of_rows_nor_their_groups(tmp_path, monkeypatch):
    whole = judge(Recording.open(REAL_RUN))
    shutil.copy(REAL_RUN / "run.json", tmp_path)
    for path in REAL_RUN.glob("*.parquet"):
        table = pq.read_table(path)
        shuffled = table.take(np.random.default_rng(1).permutation(len(table)))
        pq.write_table(shuffled, tmp_path / path.name, row_group_size=len(table) // 4)
    monkeypatch.setattr(breakdown, "_MAX_DURATIONS_HELD", 300)
    assert judge(Recording.open(tmp_path)) == whole


def test_filtered_reads_give_what_pandas_would():
    recording = Recording.open(REAL_RUN)
    every, some = recording.read("events"), ["fault.ended", "route.decided", "never.seen"]
    found = recording.read("events", ["at_s"], {"type": some})
    assert list(found["at_s"]) == list(every.loc[every["type"].isin(some), "at_s"])
    assert recording.counts("events", "type") == every["type"].value_counts().to_dict()
    assert list(recording.read("events", ["at_s"], {"type": ["never.seen"]})) == ["at_s"]


def test_a_column_that_is_newer_than_the_run_is_null(tmp_path):
    record(tmp_path, [request()] * 3, resources=[ResourceRow(0.0, "actor-0", "actor", 1, 1.0, 2.0)])
    for table, column in (("requests", "status"), ("resources", "loop_lag_ms")):
        path = tmp_path / f"{table}.parquet"
        pq.write_table(pq.read_table(path).drop_columns(column), path)
    recording = Recording.open(tmp_path)
    assert list(recording.resources["loop_lag_ms"].isna()) == [True]
    assert list(np.isnan(recording.column("status"))) == [True] * 3


def test_a_changed_byte_is_not_misread(tmp_path):
    path = record(tmp_path, [request(latency_ms=n**0.5) for n in range(99)]) / "requests.parquet"
    chunk = (
        pq.read_metadata(path).row_group(0).column(pq.read_schema(path).names.index("latency_ms"))
    )
    content = bytearray(path.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size - 30] ^= 1
    path.write_bytes(content)
    with pytest.raises(SetupError, match="cannot be read"):
        judge(Recording.open(tmp_path))


def test_a_trickle_of_rows_does_not_pile_up_in_memory(tmp_path):
    before = pa.total_allocated_bytes()
    with Writer(tmp_path, Manifest.load(REAL_RUN).plan) as writer:
        for n in range(1000):
            writer.resources([ResourceRow(n / 4, "actor-0", "actor", 1, 1.0)])
        assert pa.total_allocated_bytes() - before < 200_000
    assert pq.read_table(tmp_path / "resources.parquet")["at_s"].to_pylist() == [
        n / 4 for n in range(1000)
    ]
