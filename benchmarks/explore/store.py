"""The recorded results: a file of trials for each flaw, and one of what the live runs found."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from stagestorm.record.folder import write_whole
from stagestorm.search.explore.model import Candidate, Observation

FOLDER = Path(__file__).parent / "recorded"


class Recorded(Struct, frozen=True):
    """A real trial. `replay` was asked for by some seed, and `sample` was drawn at random."""

    why: Literal["live", "replay", "sample"]
    candidate: Candidate
    seen: Observation


class Find(Struct, frozen=True):
    """The first discovery of a live run."""

    symptom: str
    minimal: Candidate
    first_trial: int
    last_trial: int
    confirmed_after_s: float
    exit_code: int
    """Of `stagestorm run` on the minimal plan."""
    twin_exit_code: int


class FlawedRun(Struct, frozen=True):
    budget_s: float
    spent_s: float
    find: Find | None
    others: list[str]
    """Further discoveries, and suspects."""


class TwinRun(Struct, frozen=True):
    budget_s: float
    exit_code: int
    reported: list[str]
    covered: dict[str, int]
    untried: dict[str, int]


class Live(Struct):
    flawed: dict[str, FlawedRun] = {}
    twins: dict[str, TwinRun] = {}


def read_trials(name: str) -> list[Recorded]:
    path = FOLDER / f"{name}.jsonl"
    return msgspec.json.Decoder(Recorded).decode_lines(path.read_bytes()) if path.exists() else []


def write_trials(name: str, trials: Iterable[Recorded]) -> None:
    write_whole(FOLDER / f"{name}.jsonl", msgspec.json.Encoder().encode_lines(trials))


def read_live() -> Live:
    path = FOLDER / "live.json"
    return msgspec.json.decode(path.read_bytes(), type=Live) if path.exists() else Live()


def write_run(name: str, run: FlawedRun | TwinRun) -> None:
    live = read_live()
    if isinstance(run, FlawedRun):
        live.flawed[name] = run
    else:
        live.twins[name] = run
    text = msgspec.json.format(msgspec.json.encode(live, order="deterministic"))
    write_whole(FOLDER / "live.json", text + b"\n")
