"""The Parquet files of a run folder. Columns may be added; none is renamed or removed."""

import pyarrow as pa

_LABEL = pa.dictionary(pa.int32(), pa.string())

REQUESTS = pa.schema(
    {
        "id": pa.int64(),
        "case": pa.int32(),
        "due_s": pa.float64(),
        "outcome": _LABEL,
        "actor": pa.int32(),
        "latency_ms": pa.float64(),
        "send_lag_ms": pa.float64(),
        "queue_ms": pa.float64(),
        "service_ms": pa.float64(),
        "check_delay_ms": pa.float64(),
        "checked": pa.bool_(),
        "kind": _LABEL,
        "stage": _LABEL,
        "message": pa.string(),
        "input": pa.string(),
        "expected": pa.string(),
        "got": pa.string(),
        "status": pa.int16(),
        "first_token_ms": pa.float64(),
        "token_gap_ms": pa.float64(),
        "longest_token_gap_ms": pa.float64(),
        "output_tokens": pa.int64(),
        "tokens_per_s": pa.float64(),
        "phase": _LABEL,
    }
)
STAGES = pa.schema(
    {
        "request": pa.int64(),
        "stage": _LABEL,
        "at_s": pa.float64(),
        "duration_ms": pa.float64(),
        "status": _LABEL,
        "left_running": pa.bool_(),
    }
)
EVENTS = pa.schema(
    {
        "at_s": pa.float64(),
        "type": _LABEL,
        "subject": _LABEL,
        "value": _LABEL,
        "actor": pa.int32(),
        "request": pa.int64(),
        "data": pa.string(),
    }
)
RESOURCES = pa.schema(
    {
        "at_s": pa.float64(),
        "process": _LABEL,
        "role": _LABEL,
        "rss_bytes": pa.int64(),
        "cpu_percent": pa.float64(),
        "loop_lag_ms": pa.float64(),
    }
)

CALLS = pa.schema(
    {
        "at_s": pa.float64(),
        "dependency": _LABEL,
        "method": _LABEL,
        "path": pa.string(),
        "fingerprint": pa.int64(),
        "status": pa.int16(),
        "duration_ms": pa.float64(),
        "retry_after_s": pa.float64(),
        "fault": _LABEL,
    }
)

TABLES = {
    "requests": REQUESTS,
    "stages": STAGES,
    "events": EVENTS,
    "resources": RESOURCES,
    "calls": CALLS,
}
