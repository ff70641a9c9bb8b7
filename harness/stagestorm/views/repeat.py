"""The shell command that repeats a run. It is saved with the run, and shown in its report."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stagestorm.masking import Secrets
from stagestorm.options import Options
from stagestorm.plan.draft import NOT_SETTINGS
from stagestorm.plan.loader import PlanSource
from stagestorm.record.folder import slug

COMMAND = "command.txt"

_ONLY_A_VARIABLE = re.compile(r"((?i:bearer|basic|token) )?\$\{[A-Za-z_]\w*\}")


def save_command(folder: Path, source: PlanSource, options: Options, secrets: Secrets) -> None:
    """The command is for the working folder of this process."""
    flags = [word for host in options.allowed_hosts for word in ("--allow-host", host)]
    flags += ["--ray", secrets.mask(options.ray)] if options.ray else []
    if plan := _plan_words(source):
        settings = (_setting(change.path, change.value, secrets) for change in options.overrides)
        words = [*map(secrets.mask, plan), *(word for pair in settings for word in pair)]
        command = shlex.join(["stagestorm", "run", *words, *flags])
    else:
        command = from_saved_plan(folder, *flags)
    (folder / COMMAND).write_text(f"{command}\n", encoding="utf-8", errors="surrogateescape")


def saved_command(folder: Path) -> str | None:
    try:
        return (folder / COMMAND).read_text(encoding="utf-8", errors="replace").strip()
    except FileNotFoundError:
        return None


def from_saved_plan(folder: Path, *flags: str) -> str:
    """The plan is copied out first, because a run works in the folder that holds its plan."""
    copy = f"./again-{slug(folder.resolve().name)}.yaml"
    copying = shlex.join(["cp", _not_a_flag(folder / "plan.yaml"), copy])
    return f"{copying} && {shlex.join(['stagestorm', 'run', copy, *flags])}"


def _plan_words(source: PlanSource) -> list[str]:
    """Empty for a plan that no command line can name."""
    if not isinstance(source, Mapping):
        return [_not_a_flag(source)]
    target = source.get("target")
    for flag, value, stands_for in _target_flags(target if isinstance(target, Mapping) else {}):
        if source == {**stands_for, "load": "smoke"}:
            return [flag, value]
    return []


def _target_flags(target: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    for kind in ("pipeline", "function"):
        if isinstance(name := target.get(kind), str):
            yield f"--{kind}", name, {"name": name, "target": {kind: name}}
    if isinstance(http := target.get("http"), Mapping) and isinstance(url := http.get("url"), str):
        yield "--url", url, {"name": "http", "target": {"http": {"url": url}}}


def _setting(key: str, value: Any, secrets: Secrets) -> tuple[str, str]:
    """The value is written as JSON, which `--set` reads as it does any YAML."""
    names = key.split(".")
    plain = json.loads(json.dumps(value, default=_as_text))
    masked = secrets.mask_data({names[-1]: plain}, by_name=names[0] not in NOT_SETTINGS)
    shown = _with_variables(masked[names[-1]], plain)
    return "--set", f"{key}={json.dumps(shown, ensure_ascii=False)}"


def _with_variables(masked: Any, plain: Any) -> Any:
    """`${API_KEY}` gives nothing away, and unlike a mask it still works."""
    if isinstance(plain, dict):
        return {key: _with_variables(masked[key], item) for key, item in plain.items()}
    if isinstance(plain, list):
        return [_with_variables(*pair) for pair in zip(masked, plain, strict=True)]
    return plain if isinstance(plain, str) and _ONLY_A_VARIABLE.fullmatch(plain) else masked


def _as_text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _not_a_flag(path: str | Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
