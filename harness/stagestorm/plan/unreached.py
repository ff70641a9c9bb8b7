"""Cases that an `http` target would not be sent, as its request has no place for them."""

from collections.abc import Iterator
from typing import Any

from stagestorm.errors import Problem
from stagestorm.plan.case_source import CaseSource
from stagestorm.plan.cases import Case
from stagestorm.plan.checks import show
from stagestorm.plan.plain_data import lookup
from stagestorm.plan.remote import Http

_KEY = ("target", "http")
_FIX = 'Put {input} in its url, headers or body, as in body: {question: "{input}"}.'


def unreached_cases(http: Http, source: CaseSource) -> Iterator[Problem]:
    """Only for cases that are valid. One input may be no more than a name for a fixed request."""
    paths = [placeholder.path for placeholder in http.placeholders]
    roots = {path[0] for path in paths}
    if "messages" in roots:
        return
    if source.generator and not roots & {"input", "metadata"}:
        yield Problem(f"sends the same request for every case of {source.generator}. {_FIX}", _KEY)
    if any(isinstance(raw, dict) and raw.get("messages") for raw in source.raw):
        yield Problem(
            "does not send the earlier `messages` that a case has. Put {messages} in its body, or "
            "make them the case's first turns.",
            _KEY,
        )
    if "input" in roots:
        return
    first_inputs: dict[str, Any] = {}
    for case in map(Case.model_validate, source.raw):
        sent = show([lookup(case.metadata, p[1:]) for p in paths if p[0] == "metadata"])
        for turn in case.script:
            if (first := first_inputs.setdefault(sent, turn.input)) != turn.input:
                inputs = " and ".join(show(one)[:60] for one in (first, turn.input))
                yield Problem(f"sends the same request for the inputs {inputs}. {_FIX}", _KEY)
                return
