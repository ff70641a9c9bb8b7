"""Where a plan's cases come from: the plan itself, a file, or a Python generator."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.judge.grammar import Observable
from stagestorm.plan.as_typed import KEY, is_mapping, is_pair, value_of
from stagestorm.plan.cases import Case, Turn
from stagestorm.plan.document import Document
from stagestorm.plan.fields import Encoding, Model, Text
from stagestorm.plan.files.cases import is_named_like_cases, read_cases
from stagestorm.plan.files.records import Respelt
from stagestorm.plan.plain_data import path_parts
from stagestorm.plan.ready import find_file, require_file
from stagestorm.plan.schedule import CaseOrder
from stagestorm.plan.target import TargetKind
from stagestorm.plan.validation import validate

MAX_PROBLEMS = 20
# A pipeline would get the last two in another spelling: True for true, and 19.9 for 19.90.
_NOT_TEXT = (dict, list, bool, Respelt)


@dataclass
class CaseFacts:
    """What the coordinator knows about the cases. It does not keep the cases themselves."""

    weights: list[float] = field(default_factory=list)
    tags: dict[str, list[int]] = field(default_factory=dict)
    routes: dict[str, list[int]] = field(default_factory=dict)
    answers_expected: bool = False
    in_turn: bool = False

    def add(self, case: Case) -> None:
        for tag in dict.fromkeys(case.tags):
            self.tags.setdefault(tag, []).append(len(self.weights))
        if (route := _expected_route(case)) is not None:
            self.routes.setdefault(route, []).append(len(self.weights))
        self.weights.append(case.weight)
        self.answers_expected |= case.expects_answer

    @property
    def order(self) -> CaseOrder:
        return CaseOrder(len(self.weights), () if self.in_turn else tuple(self.weights))


def _expected_route(case: Case) -> str | None:
    """The value that the case expects at a key named `route`, if it expects exactly one."""
    for path, check in case.script[-1].expect.items():
        options = check.one_of or [check.equals]
        if (
            path.rpartition(".")[2] == "route"
            and options[0] is not None
            and len({*map(str, options)}) == 1
        ):
            return str(value_of(options[0]))
    return None


class CasesInFile(Model):
    """The long form of `cases: FILE`."""

    file: Text
    encoding: Encoding | None = None


@dataclass(frozen=True)
class CaseSource:
    """`document` holds `{"cases": [...]}`, and knows the lines of whichever file they are in."""

    document: Document
    generator: str | None = None
    notes: Sequence[str] = ()

    @property
    def raw(self) -> Any:
        return self.document.data["cases"]


def case_source(plan: Document, search_paths: Sequence[str]) -> CaseSource:
    """Raises SetupError."""
    named = plan.data.get("cases", ["Hello"])
    if isinstance(named, dict) and named.keys() & CasesInFile.model_fields:
        given, problems = validate(CasesInFile, Document(dict(named)))
        if problems or not given:
            raise SetupError(*(replace(p, key=("cases", *p.key)) for p in problems))
        return _from_file(given.file, given.encoding, search_paths)
    if not isinstance(named, str):
        problems = list(_files_among(named, search_paths))
        return CaseSource(replace(plan, data={"cases": named}, problems=problems))
    module, _, name = named.rpartition(":")
    if module and name.isidentifier() and not find_file(named, search_paths):
        return CaseSource(Document({"cases": []}), generator=named)
    return _from_file(named, None, search_paths)


def _from_file(name: str, encoding: str | None, search_paths: Sequence[str]) -> CaseSource:
    path = require_file(name, search_paths, ("cases",))
    read = read_cases(path, encoding)
    lines = {("cases", *key): line for key, line in read.lines.items()}
    return CaseSource(Document({"cases": read.data}, str(path), lines), notes=read.notes)


def _files_among(cases: Any, search_paths: Sequence[str]) -> Iterator[Problem]:
    for index, case in enumerate(cases if isinstance(cases, list) else ()):
        if isinstance(case, str) and is_named_like_cases(case) and find_file(case, search_paths):
            message = (
                f"names a file, but in a list it would be sent as text. Write cases: {case} "
                f"to read it, or {{input: {case}}} to send its name."
            )
            yield Problem(message, ("cases", index))


def check_cases(source: CaseSource, kind: TargetKind | None, problems: list[Problem]) -> CaseFacts:
    """Returns the facts of the valid cases, and adds the problems of the others to `problems`."""
    facts, limit = CaseFacts(in_turn=bool(source.generator)), len(problems) + MAX_PROBLEMS
    problems += source.document.problems
    if source.generator:
        return facts
    if not isinstance(source.raw, list) or not source.raw:
        message = "must be a list of one or more cases, the path of a file, or module:generator."
        problems.append(Problem(message, ("cases",)))
        return facts
    for index, raw in enumerate(source.raw):
        case, found = check_case(raw, kind)
        problems += (replace(problem, key=("cases", index, *problem.key)) for problem in found)
        if case:
            facts.add(case)
        if len(problems) >= limit and (left := len(source.raw) - index - 1):
            message = f"the {left:,} cases after this one were not checked."
            problems.append(Problem(message, ("cases", index)))
            break
    return facts


def check_case(raw: Any, kind: TargetKind | None) -> tuple[Case | None, list[Problem]]:
    """`kind` is None if the plan's target is invalid."""
    case, problems = validate(Case, Document(raw))
    if case and kind:
        problems += _problems_for_kind(case, raw, kind)
    return case, problems


def _problems_for_kind(case: Case, raw: Any, kind: TargetKind) -> Iterator[Problem]:
    turns = case.script
    if kind.inputs == "text" and any(isinstance(turn.input, _NOT_TEXT) for turn in turns):
        yield Problem(
            f"a {kind.plan_key}'s input is text. "
            "Put it in quotes, or put the structure in metadata.",
            ("input",),
        )
    if kind.inputs == "any":
        yield from _inputs_with_two_readings(raw, ())
    never_blocks = kind.unobservable.get(Observable.BLOCKS)
    if never_blocks and any(turn.outcome == "blocked" for turn in turns):
        yield Problem(never_blocks.replace("{metric}", "blocked"), ("outcome",))
    if kind.text_path and any(map(_sizes_the_whole, turns)):
        yield Problem(
            "checks the size of $, which is here always a full mapping. "
            f"Give a path, such as {kind.text_path}.",
            ("expect",),
        )


def _inputs_with_two_readings(raw: Any, key: KeyPath) -> Iterator[Problem]:
    if is_pair(raw):
        text, value = raw[KEY]
        message = (
            f"{text} could be text or a value, and this target takes either. "
            f"Write '{text}' in quotes to send the text, or {json.dumps(value)} to send the value."
        )
        yield Problem(message, key)
    elif is_mapping(raw):
        if is_pair(raw.get("input")):
            yield from _inputs_with_two_readings(raw["input"], (*key, "input"))
        for index, turn in enumerate(raw.get("turns", ())):
            yield from _inputs_with_two_readings(turn, (*key, "turns", index))


def _sizes_the_whole(turn: Turn) -> bool:
    checks = (*turn.expect.items(), *(turn.expect_degraded or {}).items())
    whole = (check for path, check in checks if not path_parts(path))
    return any(check.model_fields_set & {"not_empty", "length"} for check in whole)
