"""What the reader of one file has to tell its user."""

from dataclasses import dataclass, field

from stagestorm.errors import Problem, SetupError
from stagestorm.units import count_of

MAX_PROBLEMS = 20
_MAX_QUOTE = 60


@dataclass
class Remarks:
    """Problems stop the run and are raised together. Notes say what was assumed or left out."""

    file: str
    notes: list[str] = field(default_factory=list)
    _problems: list[Problem] = field(default_factory=list)
    _unlisted: int = 0

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def note_lines(self, sentence: str, lines: list[int]) -> None:
        """One note for all the lines that it is about, if there are any."""
        if lines:
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            self.note(f"{sentence}: line {lines[0]}{more}.")

    def problem(self, message: str, line: int | None = None) -> None:
        if len(self._problems) < MAX_PROBLEMS:
            self._problems.append(Problem(message, file=self.file, line=line))
        else:
            self._unlisted += 1

    def refusal(self, message: str, line: int | None = None) -> SetupError:
        """The error for a problem that nothing can be read past, with those found before it."""
        self._problems.append(Problem(message, file=self.file, line=line))
        return self._error()

    def raise_problems(self) -> None:
        if self._problems:
            raise self._error()

    def _error(self) -> SetupError:
        problems = sorted(self._problems, key=lambda problem: problem.line or 0)
        if self._unlisted:
            rest = count_of(self._unlisted, "more problem")
            problems.append(Problem(f"has {rest}.", file=self.file))
        return SetupError(*problems)


def quote(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTE else f"{text[:_MAX_QUOTE]}…")
