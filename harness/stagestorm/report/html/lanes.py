"""Phases, faults and breaker states, as bars on the time axis."""

from collections import Counter
from dataclasses import dataclass

from stagestorm.record.manifest import Outline
from stagestorm.report.html.page import MAX_NAME, shown
from stagestorm.report.html.states import ON, Span, share_out
from stagestorm.report.html.tally import Tally

_MAX_CHANGES = 50_000
_MAX_FAULT_ROWS = 4
_MAX_BREAKER_ROWS = 16
_MERGED = " Changes that came too thick to draw apart are merged."


@dataclass(frozen=True)
class Lane:
    name: str
    about: str
    row: int
    spans: list[Span]


def phase_lanes(outline: Outline, end_s: float) -> list[Lane]:
    return [
        _lane(phase.name, phase.description, 0, [(phase.start_s, min(phase.end_s, end_s), ON)])
        for phase in outline.phases
        if phase.start_s < end_s
    ]


def fault_lanes(tally: Tally, outline: Outline, end_s: float) -> tuple[list[Lane], str]:
    """When each fault was really in force, and a remark. Faults that overlap get their own rows."""
    share_out(tally.faults.values(), _MAX_CHANGES)
    about = {fault.name: fault.description for fault in outline.faults}
    spans = {name: found for name, h in tally.faults.items() if (found := h.spans(end_s))}
    lanes, free_at_s = [], [0.0] * _MAX_FAULT_ROWS
    for name, own in sorted(spans.items(), key=lambda entry: entry[1][0]):
        free = (row for row, at_s in enumerate(free_at_s) if at_s <= own[0][0])
        row = next(free, free_at_s.index(min(free_at_s)))
        free_at_s[row] = max(free_at_s[row], own[-1][1])
        lanes.append(_lane(name, about.get(name, ""), row, own))
    return lanes, _MERGED * any(history.merged for history in tally.faults.values())


def breaker_lanes(tally: Tally, end_s: float) -> tuple[list[Lane], str]:
    """One for each actor's breaker, and a remark. Of too many, each breaker's worst come first."""
    breakers = tally.breakers
    open_s = {key: sum(b - a for a, b, _ in h.spans(end_s)) for key, h in breakers.items()}
    seen, places = Counter[str](), {}
    for key in sorted(breakers, key=lambda key: -open_s[key]):
        places[key] = seen[key[0]]
        seen[key[0]] += 1
    kept = sorted(places, key=places.__getitem__)[:_MAX_BREAKER_ROWS]
    kept.sort(key=lambda key: (key[0], key[1] or 0))
    share_out((breakers[key] for key in kept), _MAX_CHANGES)
    lanes = [
        _lane(_breaker_name(*key), "", row, breakers[key].spans(end_s))
        for row, key in enumerate(kept)
    ]
    remark = _MERGED * any(breakers[key].merged for key in kept)
    if len(kept) < len(breakers):
        of = f"{'over ' * tally.breakers_left_out}{len(breakers)}"
        remark += f" Of {of}, these {len(kept)} were open longest, taking each name in turn."
    return lanes, remark


def _breaker_name(breaker: str, actor: int | None) -> str:
    return breaker if actor is None else f"{breaker} in actor-{actor}"


def _lane(name: str, about: str, row: int, spans: list[Span]) -> Lane:
    return Lane(shown(name, MAX_NAME), shown(about, MAX_NAME), row, spans)
