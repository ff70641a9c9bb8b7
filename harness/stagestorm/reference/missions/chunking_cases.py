"""The generated cases of transform-005, its check and its metrics."""

import base64
import itertools
import json
import sys
from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING, Any

from stagestorm.reference.missions.chunking import CHUNK_SIZE, STRATEGIES, decoded
from stagestorm.reference.missions.prose import prose, word

if TYPE_CHECKING:
    import pandas as pd

_MB = 1_000_000
_MIN_MB_PER_S = 10
_MAX_ALLOCATED = 3
_FORMATS = ("text", "json", "json-value", "binary")
"""`json` reaches the chunker as text, and `json-value` as a list of dicts."""
_EDGES = {"empty": 0, "exact-size": CHUNK_SIZE, "one-over": CHUNK_SIZE + 1}


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """Rounds of 432, shuffled. Each has every strategy with every format, size and damage."""
    random = Random(seed)
    stock = prose(random, 2 * _MB)
    while True:
        kinds = list(_round())
        random.shuffle(kinds)
        for size, tags, metadata in kinds:
            text = _payload(random, stock, metadata["format"], size, is_plain=size == _MB)
            case = {"input": text, "metadata": {**metadata, "seed": random.getrandbits(32)}}
            yield {**case, "tags": tags, "expect": _counts(size, metadata)}


def _round() -> Iterator[tuple[int, list[str], dict[str, Any]]]:
    for strategy, format in itertools.product(STRATEGIES, _FORMATS):
        how = {"strategy": strategy, "format": format}
        for size in (1000, 2000, 5000, 10_000, 20_000, 100_000) * 2:
            yield size, ["whole", "intact", strategy], how
        for tag, size in _EDGES.items():
            yield size, ["whole", "intact", "edge", tag], how
        yield _MB, ["whole", "intact", "speed"], {**how, "meter": "cpu"}
        yield _MB, ["whole", "intact", "memory"], {**how, "meter": "memory"}
        for size in (10_000, 100_000):
            yield size, ["whole", "reordered"], {**how, "damage": "reordered"}
            for damage in ("dropped", "corrupted"):
                yield size, ["broken", damage], {**how, "damage": damage}
                yield size, ["partial"], {**how, "damage": damage, "partial": True}


def _payload(random: Random, stock: str, format: str, size: int, is_plain: bool) -> str:
    start = random.randrange(len(stock) - size)
    text = stock[start : start + size]
    if format == "binary":
        return base64.b64encode(random.randbytes(size)).decode()
    if format == "text":
        return text if is_plain else text.replace("zu", "é漢").replace("zo", "🙂ß")
    if size == 0:
        return "[]" if format == "json-value" else ""
    records: list[dict[str, object]] = []
    room = size - len('[""]')
    while True:
        note = text[(at := len(records) * 150) : at + 150]
        record = {"id": len(records), "name": word(random), "tags": [1.5, None], "note": note}
        if (length := len(_compact(record)) + 1) > room:
            return _compact([*records, "x" * room])
        records.append(record)
        room -= length


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _counts(size: int, metadata: dict[str, Any]) -> dict[str, Any]:
    if size == 0 and metadata["format"] == "json-value":
        size = len("[]")
    fewest = -(-size // CHUNK_SIZE)
    if metadata["strategy"] == "fixed" or size <= CHUNK_SIZE:
        return {"chunk.chunks": {"length": fewest}}
    return {}


async def check(input: str, output: dict[str, Any], metadata: dict[str, Any]) -> str | bool:
    """Holds the output to the case's own input. It is async to keep out of the meter's readings."""
    format, chunks = metadata["format"], output["chunk"]["chunks"]
    sent, assembled = decoded(input, format), output["assemble"]
    if metadata.get("partial"):
        complaint = _against_partial(sent if format == "binary" else input, assembled)
    else:
        complaint = "the payload came back changed" if assembled["payload"] != sent else None
    longest = max((len(chunk.data) for chunk in chunks), default=0)
    oversized = f"oversized: a chunk of {longest:,}" if longest > CHUNK_SIZE else None
    complaint = complaint or oversized or _against_cuts(output["chunk"], metadata)
    return complaint or _against_readings(sent, output, metadata) or True


def _against_cuts(cut: dict[str, Any], metadata: dict[str, Any]) -> str | None:
    """No sentence of the generated text is too long for a chunk, so none may be cut."""
    if metadata["format"] == "text" and metadata["strategy"] != "fixed":
        for chunk in cut["chunks"][:-1]:
            if not chunk.data.rstrip().endswith((".", "?")):
                return f"chunk {chunk.index} ends inside a sentence"
    for chunk in cut["chunks"] if metadata["strategy"] == "hierarchical" else ():
        start, end = (0, 0) if chunk.parent is None else cut["parents"][chunk.parent]
        if not start <= chunk.start < chunk.start + len(chunk.data) <= end:
            return f"chunk {chunk.index} is not inside a parent"
    return None


def _against_partial(sent: Any, assembled: dict[str, Any]) -> str | None:
    """A caller that opted in gets all but one chunk, and is told just where the hole is."""
    if assembled["complete"] or len(assembled["gaps"]) != 1:
        return "a partial payload does not name its one gap"
    [(start, end)] = assembled["gaps"]
    if end - start > CHUNK_SIZE or assembled["payload"] != sent[:start] + sent[end:]:
        return "a partial payload is not what was sent, less the one chunk"
    return None


def _against_readings(sent: Any, output: dict[str, Any], metadata: dict[str, Any]) -> str | None:
    if not (meter := metadata.get("meter")):
        return None
    cut, joined = output["chunk"]["reading"], output["assemble"]["reading"]
    if meter == "cpu":
        figure, unit = 1 / (cut["cpu_s"] + joined["cpu_s"]), "MB/s"
        holds = figure > _MIN_MB_PER_S
    else:
        peak_bytes = max(cut["peak_bytes"], cut["kept_bytes"] + joined["peak_bytes"])
        size = _held_bytes(sent) if metadata["format"] == "json-value" else _MB
        figure, unit = peak_bytes / size, f"times a payload of {size / _MB:.1f} MB"
        holds = figure < _MAX_ALLOCATED
    said = f"{meter} {metadata['format']} {metadata['strategy']}: {figure:.2f} {unit}"
    print("measured", said, flush=True)
    return None if holds else said


def _held_bytes(value: Any) -> int:
    """What parsed JSON takes in memory. Its keys and its nulls are shared, and are left out."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 0 if value is None else sys.getsizeof(value) + sum(map(_held_bytes, inner))


def most_at_once(rows: "pd.DataFrame") -> int:
    """The most requests that were inside the pipeline at one moment."""
    served = rows.dropna(subset=["service_ms"])
    starts_s = served["due_s"] + (served["send_lag_ms"] + served["queue_ms"]) / 1000
    ends_s = starts_s + served["service_ms"] / 1000
    steps = sorted([*((at_s, 1) for at_s in starts_s), *((at_s, -1) for at_s in ends_s)])
    return max(itertools.accumulate((step for _, step in steps), initial=0))


def oversized(rows: "pd.DataFrame") -> int:
    return int(rows["expected"].str.contains("oversized", na=False).sum())
