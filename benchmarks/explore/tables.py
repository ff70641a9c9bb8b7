"""The figures, from the recorded results, as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.explore.planted import Flaw
from benchmarks.explore.replay import BUDGET_S, SEEDS, Replay, shows
from benchmarks.explore.store import FlawedRun, Live, Recorded, TwinRun
from benchmarks.results import Goal, Row, markdown
from stagestorm.search.explore.conclusion import SIZES

_VERDICTS = {0: "passes", 1: "fails", 2: "is refused", 3: "is inconclusive"}
_A_THIRD = Goal("at most", 0.333, "x")


@dataclass(frozen=True)
class Compared:
    """Trials with faults until the flaw first shows, for each seed."""

    flaw: Flaw
    candidates: int
    guided: list[float]
    at_random: list[float]
    with_hindsight: list[float]
    sample: list[Recorded]

    @classmethod
    def of(cls, flaw: Flaw, trials: Sequence[Recorded]) -> "Compared":
        replay = Replay(flaw, trials)
        guided, space = [replay.guided(seed) for seed in SEEDS], replay.space()
        randomly = replay.at_random(space), replay.at_random(replay.best_slice(space))
        return cls(flaw, len(space), guided, *randomly, [t for t in trials if t.why == "sample"])

    @property
    def ratio(self) -> float:
        return fmean(self.guided) / fmean(self.at_random)


def goals(flaws: Sequence[Flaw], live: Live, compared: Sequence[Compared]) -> list[Row]:
    finds = [(flaw, run.find) for flaw in flaws if (run := live.flawed.get(flaw.name))]
    found = [(flaw, find) for flaw, find in finds if find and find.symptom == flaw.symptom]
    twins = [live.twins[flaw.name] for flaw in flaws if flaw.name in live.twins]
    counts = {
        "Found in five minutes": [find.confirmed_after_s <= BUDGET_S for _, find in found],
        "Shrunk to the planted cause": [flaw.is_exactly(find.minimal) for flaw, find in found],
        "The plan fails, and passes on the twin": [
            (find.exit_code, find.twin_exit_code) == (1, 0) for _, find in found
        ],
        "Nothing reported on the twin": [not (run.exit_code or run.reported) for run in twins],
    }
    rows = [Row(what, Goal("at least", len(flaws), ""), sum(met)) for what, met in counts.items()]
    if pairs := [each for each in compared if len(each.flaw.cause) > 1]:
        ratio = sum(fmean(c.guided) for c in pairs) / sum(fmean(c.at_random) for c in pairs)
        rows.append(Row("Trials against random, two faults, in sum", _A_THIRD, ratio))
        met = sum(_A_THIRD.met_by(each.ratio) for each in pairs)
        rows.append(
            Row("Those flaws that each take a third or less", Goal("at least", len(pairs), ""), met)
        )
    return rows


def flawed_table(flaws: Iterable[Flaw], live: Live) -> str:
    def cells(flaw: Flaw, run: FlawedRun) -> list[str]:
        if not (find := run.find):
            return ["", f"not in {run.spent_s:.0f} s", "", "", "", "; ".join(run.others)]
        return [
            f"{find.first_trial}",
            f"{find.last_trial}, {find.confirmed_after_s:.0f} s",
            f"{find.minimal}, at {find.minimal.load:g}/s",
            "yes" if find.symptom == flaw.symptom and flaw.is_exactly(find.minimal) else "**no**",
            ", ".join(_VERDICTS[code] for code in (find.exit_code, find.twin_exit_code)),
            "; ".join(run.others) or "nothing",
        ]

    head = ["Flaw", "Seen in trial", "Confirmed by", "Minimal plan", "Exact", "Run, twin", "Also"]
    rows = [[f.name, *cells(f, live.flawed[f.name])] for f in flaws if f.name in live.flawed]
    return markdown(head, rows)


def twins_table(flaws: Iterable[Flaw], live: Live) -> str:
    def cells(run: TwinRun) -> list[str]:
        tried = (f"{run.covered[s]} of {run.covered[s] + run.untried[s]:,}" for s in SIZES)
        reported = "; ".join(run.reported) or "nothing"
        return [f"{run.budget_s:g} s", *tried, reported, str(run.exit_code)]

    head = ["Twin of", "Budget", "Singles", "Pairs", "Threes", "Reported", "Exit"]
    rows = [[f.name, *cells(live.twins[f.name])] for f in flaws if f.name in live.twins]
    return markdown(head, rows)


def replay_table(compared: Iterable[Compared]) -> str:
    def spread(trials: list[float]) -> str:
        return f"{fmean(trials):.1f} ({max(trials):g})"

    def agreed(each: Compared, within: bool) -> str:
        some = [t for t in each.sample if each.flaw.is_within(t.candidate) == within]
        return f"{sum(shows(each.flaw, t.seen) for t in some)} of {len(some)}" if some else ""

    head = ["Flaw", "Candidates", "Guided", "Random", "Ratio", "Random with hindsight"]
    rows = [
        [
            *(each.flaw.name, f"{each.candidates:,}", spread(each.guided), spread(each.at_random)),
            f"{each.ratio:.2f}",
            *(spread(each.with_hindsight), agreed(each, True), agreed(each, False)),
        ]
        for each in compared
    ]
    return markdown([*head, "Shown with the cause", "Shown without"], rows)
