"""The shell command that repeats a run. It is saved with the run, and shown in its report."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stagestorm.masking import Secrets
from stagestorm.plan.draft import masked
from stagestorm.plan.loader import PlanSource
from stagestorm.plan.options import Options
from stagestorm.record.folder import slug

COMMAND = "command.txt"


class PlanFromFlag(dict[str, Any]):
    """A plan that one flag stands for. It keeps the flag, so that the command can repeat it."""

    def __init__(self, plan: Mapping[str, Any], flag: str, value: str) -> None:
        super().__init__(plan)
        self.words = [flag, value]


def save_command(folder: Path, source: PlanSource, options: Options, secrets: Secrets) -> None:
    """The saved command must be run from this process's working folder."""
    flags = [word for host in options.allowed_hosts for word in ("--allow-host", host)]
    flags += ["--ray", secrets.mask(options.ray)] if options.ray else []
    if plan := _plan_words(source):
        settings = (_setting(change.path, change.value, secrets) for change in options.overrides)
        words = [
            *masked(plan, ("command",), secrets),
            *(word for pair in settings for word in pair),
        ]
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
    """The command copies the plan out first, because a run works in its plan's folder."""
    copy = f"./again-{slug(folder.resolve().name)}.yaml"
    copying = shlex.join(["cp", _not_a_flag(folder / "plan.yaml"), copy])
    return f"{copying} && {shlex.join(['stagestorm', 'run', copy, *flags])}"


def _plan_words(source: PlanSource) -> list[str]:
    """The arguments that name the plan. Empty if no command line can name it."""
    if isinstance(source, PlanFromFlag):
        return source.words
    return [] if isinstance(source, Mapping) else [_not_a_flag(source)]


def _setting(key: str, value: Any, secrets: Secrets) -> tuple[str, str]:
    """The value is written as JSON, which `--set` reads as it does any YAML."""
    shown = masked(json.loads(json.dumps(value, default=_as_text)), tuple(key.split(".")), secrets)
    return "--set", f"{key}={json.dumps(shown, ensure_ascii=False)}"


def _as_text(value: object) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _not_a_flag(path: str | Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)
