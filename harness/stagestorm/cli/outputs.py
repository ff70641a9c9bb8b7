"""`--junit`, `--markdown` and `--json`: what a command leaves for CI."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.report.junit import junit_xml
from stagestorm.report.markdown import markdown
from stagestorm.report.results import PlanResult
from stagestorm.report.terminal import discard
from stagestorm.report.text import one_line, printable_json

# `run --junit plan.yaml` lacks the name of the JUnit file, and must not overwrite the plan.
_NEVER_REPLACED = (".yaml", ".yml", ".json", ".jsonl", ".csv", ".py", ".parquet", ".html")
_STDOUT = ("/dev/stdout", "/dev/fd/1")


@dataclass(frozen=True)
class _OutputFile:
    flag: str
    path: Path
    render: Callable[[Sequence[PlanResult]], str]

    @property
    def is_a_stream(self) -> bool:
        """A stream cannot be overwritten, so it is written only once, at the end."""
        by_name = str(self.path).startswith(("/dev/std", "/dev/fd/"))
        return by_name or (os.path.exists(self.path) and not os.path.isfile(self.path))  # noqa: PTH110, PTH113

    def why_unusable(self, out: Path | None) -> str | None:
        if str(self.path) == "-":
            return "name a file. For the standard output, that is /dev/stdout."
        if os.path.isdir(self.path) or (out and _is_within(out, self.path)):  # noqa: PTH112
            return "it is a folder. Name a file."
        if self.path.suffix.lower() in _NEVER_REPLACED:
            return f"a {self.path.suffix} file is never replaced. Put a file's name after the flag."
        if self.is_a_stream and not os.access(self.path, os.W_OK):
            return "it cannot be written."
        return None

    def write(self, entries: Sequence[PlanResult]) -> str | None:
        """Returns what went wrong."""
        text = self.render(entries)
        try:
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a" if self.is_a_stream else "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            return _unwritable(error)
        return None


class Outputs:
    """The files are written before any load, and again as each plan ends.

    So a command that is killed leaves "no verdict" in them, and never an earlier run's pass.
    """

    def __init__(self, junit: Path | None, markdown_file: Path | None, as_json: bool) -> None:
        asked = [("--junit", junit, junit_xml), ("--markdown", markdown_file, markdown)]
        self._files = [_OutputFile(flag, path, render) for flag, path, render in asked if path]
        self.as_json = as_json

    def begin(self, entries: Sequence[PlanResult], out: Path | None = None) -> None:
        """Raises SetupError for a file that cannot be used, and leaves that file alone."""
        problems, files, self._files = [], self._files, []
        for file in files:
            why = file.why_unusable(out)
            if not file.is_a_stream and any(_is_within(file.path, f.path) for f in self._files):
                why = "it is --junit's file too. Name another."
            if self.as_json and str(file.path) in _STDOUT:
                why = "--json has the standard output to itself. Name a file."
            # A run needs its folder empty, and checks for itself that it can write there.
            if not (why or file.is_a_stream or (out and _is_within(file.path, out))):
                why = file.write(entries)
            if why:
                problems.append(f"{file.flag} {file.path}: {why}")
            else:
                self._files.append(file)
        if problems:
            raise SetupError(*problems)

    def update(self, entries: Sequence[PlanResult]) -> None:
        for file in self._files:
            if not file.is_a_stream:
                file.write(entries)

    def end(self, entries: Sequence[PlanResult], several: bool) -> bool:
        """Returns whether everything was written."""
        failures = {f"{file.flag} {file.path}": file.write(entries) for file in self._files}
        if self.as_json:
            summaries = [entry.as_json() for entry in entries]
            # One plan has a second entry if Stagestorm failed after judging it.
            failures["--json"] = _print_json(summaries if several else summaries[-1])
        return _report_failures(failures)

    def end_with(self, text: str, data: object) -> bool:
        """As `end`, for a command that has its own Markdown and JSON, and no JUnit."""
        files = [replace(file, render=lambda _: text) for file in self._files]
        failures = {f"{file.flag} {file.path}": file.write([]) for file in files}
        if self.as_json:
            failures["--json"] = _print_json(data)
        return _report_failures(failures)


def _report_failures(failures: dict[str, str | None]) -> bool:
    """Returns whether there were none."""
    with suppress(OSError):
        for what, why in failures.items():
            if why:
                print(one_line(f"{what}: {why}"), file=sys.stderr)
    return not any(failures.values())


def _print_json(data: object) -> str | None:
    """Returns what went wrong. A reader that stops early, as `head` does, is no error."""
    try:
        print(printable_json(data), flush=True)
    except OSError as error:
        discard(sys.stdout)
        return None if isinstance(error, BrokenPipeError) else _unwritable(error)
    return None


def _unwritable(error: OSError) -> str:
    return f"it cannot be written: {error.strerror}."


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
