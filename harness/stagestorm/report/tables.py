"""A summary's tables and sentences as plain text, so that every view says the same."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

from stagestorm.judge.calls import CallSummary
from stagestorm.judge.exchanges import ExchangeSummary, Spread
from stagestorm.judge.summary import Example, Percentiles, Summary, WindowSummary
from stagestorm.outcomes import ANSWERED, GOOD, Kind, Outcome
from stagestorm.report.text import one_line, printable
from stagestorm.units import (
    count_of,
    format_bytes,
    format_ms,
    format_number,
    format_s,
    format_share,
)

PROSE_COLUMNS = ("statuses", "expectation", "observed", "what", "why")


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]

    def holds_figures(self, column: str) -> bool:
        return column != self.columns[0] and column not in (*PROSE_COLUMNS, "window", "plan")


def windows_table(summary: Summary) -> Table:
    """It has a column for each outcome that occurred."""
    outcomes = _outcomes_seen(summary)

    def row(name: str, window: WindowSummary | Summary) -> list[str]:
        memory = window.peak_memory_bytes
        return [
            name,
            f"{window.scheduled:,}",
            format_number(window.qps),
            *percentile_cells(window.latency_ms),
            *(f"{window.outcomes[outcome]:,}" for outcome in outcomes),
            "-" if memory is None else format_bytes(memory),
        ]

    rows = [row(_window_label(name, window), window) for name, window in summary.windows.items()]
    columns = ["window", "requests", "QPS", "P50", "P95", "P99", *outcomes, "memory"]
    return Table(columns, [*rows, row("whole run", summary)])


def tags_table(summary: Summary, most: int | None = None) -> Table:
    """With `most`, the tags that went worst."""
    outcomes = _outcomes_seen(summary)
    worst = sorted(
        summary.tags.items(),
        key=lambda entry: sum(entry[1].outcomes[o] for o in GOOD) - entry[1].scheduled,
    )
    rows = [
        [
            printable(name),
            f"{tag.scheduled:,}",
            *percentile_cells(tag.latency_ms),
            *(f"{tag.outcomes[o]:,}" for o in outcomes),
        ]
        for name, tag in worst[:most]
    ]
    return Table(["tag", "requests", "P50", "P95", "P99", *outcomes], rows)


def tokens_table(summary: Summary) -> Table:
    """It has no rows unless the target streams tokens."""
    http = summary.http or ExchangeSummary({})
    figures: dict[str, tuple[Spread | None, Callable[[float], str]]] = {
        "time to first token": (http.ttft_ms, _brief_ms),
        "time between tokens": (http.token_gap_ms, _brief_ms),
        "longest gap": (http.longest_token_gap_ms, _brief_ms),
        "tokens a second": (http.tokens_per_s, format_number),
    }
    rows = [
        [name, *map(shown, astuple(spread))] for name, (spread, shown) in figures.items() if spread
    ]
    return Table(["for each answer", "P5", "P50", "P95", "P99"], rows)


def calls_table(summary: Summary, brief: bool = False) -> Table:
    """With `brief`, it leaves out the windows in which a dependency's calls were as ever."""
    rows = []
    for name, whole in summary.dependencies.items():
        usual = next(iter(summary.windows.values())).dependencies[name]
        shown = [
            (_window_label(label, window, brief=True), window.dependencies[name])
            for label, window in summary.windows.items()
            if not brief or _stands_out(window, window.dependencies[name], usual)
        ]
        for label, calls in [*shown, ("whole run", whole)]:
            mark, each = "≥" if calls.at_least else "", calls.amplification
            rows.append(
                [
                    printable(name),
                    label,
                    f"{mark}{calls.calls:,}",
                    "-" if each is None else f"{mark}{each:.2f}",
                    ", ".join(f"{count:,} × {code}" for code, count in calls.statuses.items()),
                ]
            )
    return Table(["dependency", "window", "calls", "per request", "statuses"], rows)


def coping_table(summary: Summary, brief: bool = False) -> Table:
    """With `brief`, only the faults, and only the columns that have something to tell."""
    windows = {n: w for n, w in summary.windows.items() if w.kind == "fault" or not brief}
    cells = [_coping(window) for window in windows.values()]
    dull = {"-", "0%"} if brief else {"-"}
    columns = [name for name in (cells[0] if cells else ()) if {c[name] for c in cells} - dull]
    if brief:
        columns = [name for name in columns if name not in ("routed right", "memory growth")]
    rows = [
        [_window_label(name, window), *(row[column] for column in columns)]
        for (name, window), row in zip(windows.items(), cells, strict=True)
    ]
    return Table(["window", *columns], rows if columns else [])


def stages_table(summary: Summary) -> Table:
    return Table(
        ["stage", "runs", "P50", "P95", "P99", "statuses"],
        [
            [
                printable(name),
                f"{stage.runs:,}",
                *percentile_cells(stage.latency_ms),
                ", ".join(f"{count:,} {status}" for status, count in stage.statuses.items()),
            ]
            for name, stage in summary.stages.items()
        ],
    )


def expectations_table(summary: Summary) -> Table:
    return Table(
        ["verdict", "expectation", "observed"],
        [
            [
                str(judged.verdict),
                judged.text + (" (implied)" if judged.implied else ""),
                judged.shown,
            ]
            for judged in summary.expectations
        ],
    )


def verdict_caveat(summary: Summary) -> str:
    """What must be read with the verdict, for the same line."""
    loop = " (closed loop)" if summary.loop == "closed" else ""
    return loop if summary.checked else f"{loop} (no answer was checked)"


def wrong_answers_line(summary: Summary) -> str:
    """A refusal is wrong too, where its case expects an answer, but it did not look fine."""
    refused = sum(e.count for e in summary.wrong_examples if e.kind == Kind.BLOCKED_WRONGLY)
    silent = summary.outcomes[Outcome.WRONG] - refused
    sentences = {
        f"{count_of(silent, 'wrong answer')} looked fine to the caller.": silent,
        f"A guard refused {count_of(refused, 'request')} that should be answered.": refused,
    }
    return " ".join(sentence for sentence, count in sentences.items() if count)


def example_fields(example: Example) -> Iterator[tuple[str, str]]:
    where = f" in stage {example.stage}" if example.stage else ""
    fields = {
        "input": example.input,
        "expected": example.expected,
        "got": example.got or f"{example.kind}{where}: {example.message}",
        "fault": ", ".join(example.faults) or "none was active",
        "request": f"#{example.request}, due at {format_s(example.due_s)}",
    }
    return ((label, printable(text)) for label, text in fields.items() if text is not None)


def error_line(example: Example) -> str:
    where = f" in stage {example.stage}" if example.stage else ""
    message = f": {example.message}" if example.message else ""
    return one_line(f"{example.count:,} × {example.outcome} ({example.kind}{where}){message}")


def notes(summary: Summary) -> Iterator[str]:
    answers = sum(summary.outcomes[outcome] for outcome in ANSWERED)
    hint = "" if summary.checked or not answers else " A wrong one would have gone unseen."
    yield f"{summary.checked:,} of {count_of(answers, 'answer')} were checked.{hint}"
    if summary.route_accuracy is not None:
        yield f"Routing was right for {format_share(summary.route_accuracy)} of those routed."
    for name, window in summary.windows.items():
        if window.recovery == "never":
            yield f"It did not recover after {name}."
    if summary.http and summary.http.statuses:
        counts = (f"{count:,} × {code}" for code, count in summary.http.statuses.items())
        yield f"HTTP statuses: {', '.join(counts)}."
    if summary.events:
        yield f"Events: {', '.join(f'{count:,} {name}' for name, count in summary.events.items())}."
    yield from (printable(finding.text) for finding in summary.findings)
    if summary.own_delay_ms.p99:
        yield f"The harness's own delay was {format_ms(summary.own_delay_ms.p99)} at P99."


def _outcomes_seen(summary: Summary) -> list[str]:
    return [name for name, count in summary.outcomes.items() if count or name == Outcome.OK]


def _stands_out(window: WindowSummary, calls: CallSummary, usual: CallSummary) -> bool:
    """A phase with a fault in it would only repeat the fault's row."""
    each, usual_each = calls.amplification or 0.0, usual.amplification or 0.0
    differs = abs(each - usual_each) > 0.25 * max(1.0, usual_each)
    if window.kind != "fault":
        return differs
    return differs or calls.at_least or not all(code < "400" for code in calls.statuses)


def _coping(window: WindowSummary) -> dict[str, str]:
    def shown(value: float | None, format_it: Callable[[float], str], otherwise: str = "-") -> str:
        return otherwise if value is None else format_it(round(value, 3))

    still_open = "not seen" if window.breaker == "open" else "-"
    return {
        "fallback": shown(window.fallback_rate, format_share),
        "routed right": shown(window.route_accuracy, format_share),
        "breaker opens": shown(window.breaker_open_time_s, format_s),
        "closes": shown(window.breaker_close_time_s, format_s, still_open),
        "recovery": shown(window.recovery_s, format_s, window.recovery or "-"),
        "memory growth": shown(window.memory_growth_bytes, format_bytes),
    }


def _window_label(name: str, window: WindowSummary, brief: bool = False) -> str:
    if window.kind == "fault":
        return f"⚡{name}"
    return name if brief or window.description in ("", name) else f"{name} ({window.description})"


def percentile_cells(latency_ms: Percentiles) -> list[str]:
    values = (latency_ms.p50, latency_ms.p95, latency_ms.p99)
    return ["-" if value is None else _brief_ms(value) for value in values]


def _brief_ms(value_ms: float) -> str:
    return format_ms(round(value_ms, 0 if value_ms >= 10 else 1 if value_ms >= 1 else 2))
