"""The errors that stop a run from starting."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches

KeyPath = tuple[str | int, ...]
"""Where a value is in a plan: `("faults", 0, "start")`."""

_MAX_CHOICES_LISTED = 24


def key_text(key: KeyPath) -> str:
    """As in `faults[0].start`."""
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in key).removeprefix(".")


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a plan or with the machine, and what would work."""

    message: str
    key: KeyPath = ()
    file: str | None = None
    line: int | None = None
    outbound: bool = False
    """The outbound guard found it, so trying again might send more calls to other machines."""

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return ": ".join(part for part in (place, key_text(self.key), self.message) if part)


class SetupError(Exception):
    """A bad plan or set-up, found before any load. It carries every problem that was found."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = tuple(p if isinstance(p, Problem) else Problem(p) for p in problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    @property
    def outbound(self) -> bool:
        return any(problem.outbound for problem in self.problems)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a typo for, if any."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(word.lower(), by_lower, n=3, cutoff=0.65)

    def likeness(choice: str) -> float:
        # A typo seldom changes a word's length by much: `sead` is `seed`, not `steady`.
        return (
            SequenceMatcher(None, choice, word.lower()).ratio() - abs(len(choice) - len(word)) / 30
        )

    return by_lower[max(near, key=likeness)] if near else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them if none is near."""
    listed = list(dict.fromkeys(choices))
    if near := nearest(word, listed):
        return f"Did you mean '{near}'?"
    if not listed:
        return "There are none."
    more = ", …" if len(listed) > _MAX_CHOICES_LISTED else "."
    return f"Choose from: {', '.join(listed[:_MAX_CHOICES_LISTED])}{more}"


def unknown(kind: str, name: str, choices: Iterable[str]) -> str:
    """As in: unknown phase 'paek'. Did you mean 'peak'?"""
    return f"unknown {kind} '{name}'. {suggest(name, choices)}"
