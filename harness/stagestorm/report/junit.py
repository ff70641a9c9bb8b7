"""JUnit XML: a suite for each plan, with a test for its verdict and one for each expectation.

CI servers show `skipped` as green, so what is inconclusive or was never judged is an `error`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from stagestorm.outcomes import Verdict
from stagestorm.report.results import PlanResult
from stagestorm.report.terminal import summary_text
from stagestorm.report.text import one_line


def junit_xml(results: Sequence[PlanResult]) -> str:
    root = Element("testsuites", name="stagestorm")
    names = _made_unique(one_line(result.name) for result in results)
    root.extend([_suite(name, result) for name, result in zip(names, results, strict=True)])
    _add_totals(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(name: str, result: PlanResult) -> Element:
    suite, summary = Element("testsuite", name=name), result.summary
    if summary:
        if summary.started_at:
            suite.set("timestamp", one_line(summary.started_at))
        properties = SubElement(suite, "properties")
        facts = {"folder": result.folder, "scheduled": summary.scheduled, **summary.outcomes}
        for key, value in facts.items():
            SubElement(properties, "property", name=key, value=one_line(str(value)))
    # A run can be inconclusive or aborted though every expectation held. This test shows that.
    whole = _test(suite, "verdict", result.verdict, result.reasons)
    if summary:
        whole.set("time", f"{summary.duration_s:.3f}")
        SubElement(whole, "system-out").text = summary_text(summary)
        texts = _made_unique(one_line(judged.text) for judged in summary.expectations)
        for text, judged in zip(texts, summary.expectations, strict=True):
            seen = [] if judged.observed is None else [f"observed {judged.shown}"]
            _test(suite, text, judged.verdict, [": ".join(filter(None, [*seen, judged.note]))])
    _add_totals(suite)
    return suite


def _test(suite: Element, name: str, verdict: str, reasons: Sequence[str]) -> Element:
    test = SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")
    if verdict != Verdict.PASS:
        lines = [one_line(reason) for reason in reasons if reason] or [verdict]
        tag = "failure" if verdict == Verdict.FAIL else "error"
        SubElement(test, tag, type=str(verdict), message=lines[0]).text = "\n".join(lines)
    return test


def _add_totals(element: Element) -> None:
    for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
        element.set(total, str(len(element.findall(f".//{tag}"))))
    element.set("time", f"{sum(float(t.attrib['time']) for t in element.iter('testcase')):.3f}")


def _made_unique(names: Iterable[str]) -> Iterator[str]:
    """Some servers keep only one of two tests with the same name, and it may be the green one."""
    seen: Counter[str] = Counter()
    for name in names:
        while seen[name]:
            seen[name] += 1
            name = f"{name} ({seen[name]})"
        seen[name] += 1
        yield name
