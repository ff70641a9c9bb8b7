"""How plans are to be run, as opposed to what they say."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Override:
    """A value for one key of a plan, from outside its file."""

    path: str
    value: Any
    flag: str = "--set"
    """The flag that an error message names if the value is wrong."""


def overrides_of(values: Mapping[str, Any]) -> list[Override]:
    return [Override(path, value) for path, value in values.items()]


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    overrides: Sequence[Override] = ()
    allowed_hosts: Collection[str] = ()
    metrics_port: int | None = None
    prometheus: bool = False
    watch: bool = False
    ray: str | None = None
