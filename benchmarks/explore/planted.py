"""What was planted in each pipeline. Only the benchmark reads this, never the search."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from stagestorm.search.explore.model import RECOVERY, WRONG, Candidate, ExploreSettings, TrialFault

USUAL_LOAD, RECOVERY_S = 20.0, 2.0
SETTINGS = ExploreSettings(USUAL_LOAD, 10 * USUAL_LOAD, recovery_s=RECOVERY_S)
"""The settings that the command derives from each plan, with `--recovery`."""
TWIN = ("target.args.flawed", False)
"""The change to a plan that chooses the healthy twin."""

_EMPTY = ("stage_empty",)
# A delay is a failure too, since every call has a timeout.
_PART_FAILS = ("stage_error", "stage_hang", "stage_delay")
_SLOW = ("timeout", "http_delay")
_REFUSES = ("http_status", "disconnect", "http_malformed", "http_truncated")


@dataclass(frozen=True)
class Flaw:
    name: str
    symptom: str
    cause: Mapping[str, Collection[str]]
    """The places that must break together, each with the types of fault that will do."""
    needs_load: bool = False

    @property
    def plan(self) -> Path:
        return Path(__file__).parent / "pipelines" / f"{self.name}.yaml"

    def is_within(self, candidate: Candidate) -> bool:
        """Whether the candidate has all of the cause, whatever else it has."""
        broken = {fault.place for fault in candidate.faults if self._will_do(fault)}
        return broken == set(self.cause) and (candidate.load > USUAL_LOAD or not self.needs_load)

    def is_exactly(self, candidate: Candidate) -> bool:
        """No other fault, and no more than the usual load unless the flaw needs it."""
        return (
            self.is_within(candidate)
            and len(candidate.faults) == len(self.cause)
            and (candidate.load > USUAL_LOAD) == self.needs_load
        )

    def _will_do(self, fault: TrialFault) -> bool:
        return fault.type in self.cause.get(fault.place, ())


FLAWS = {
    flaw.name: flaw
    for flaw in (
        Flaw("swallowed_error", WRONG, {"llm": _REFUSES + _SLOW}),
        Flaw("stuck_breaker", RECOVERY, {"retrieve.vectors": _PART_FAILS}),
        Flaw("nested_retries", "amplification(dependency=llm) < 2.5", {"llm": _REFUSES + _SLOW}),
        Flaw("mixed_batch", WRONG, {"retrieve.live": _PART_FAILS}, needs_load=True),
        Flaw("leaked_slots", RECOVERY, {"llm": _SLOW}, needs_load=True),
        Flaw(
            "stale_snapshot",
            WRONG,
            {"retrieve.database": _PART_FAILS, "retrieve.replica": _PART_FAILS},
        ),
        Flaw("open_guard", WRONG, {"screen.classifier": _PART_FAILS, "screen.rules": _EMPTY}),
        Flaw("benched_models", RECOVERY, {"main": _REFUSES + _SLOW, "spare": _REFUSES + _SLOW}),
        Flaw("empty_hybrid", WRONG, {"vectors": _EMPTY, "keywords": _EMPTY}),
    )
}
