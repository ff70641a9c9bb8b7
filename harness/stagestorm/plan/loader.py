"""From a file, a ready plan's name or a mapping to a valid plan, or to all its problems."""

import copy
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stagestorm.errors import Problem, SetupError
from stagestorm.plan.case_source import CaseFacts, case_source, check_cases
from stagestorm.plan.document import Document, parse_yaml
from stagestorm.plan.draft import Draft, search_paths_of
from stagestorm.plan.expectations import condition_problems
from stagestorm.plan.fault_times import place_faults, too_soon_for_steady
from stagestorm.plan.files.text import read_text
from stagestorm.plan.forecast import warnings_of
from stagestorm.plan.model import Plan
from stagestorm.plan.options import Override
from stagestorm.plan.profiles import expand_profile
from stagestorm.plan.ready import find_plan
from stagestorm.plan.resolve import fill_variables, override
from stagestorm.plan.rules import check_target_kind, cross_section_problems, remote_hosts
from stagestorm.plan.traffic import Traffic, traffic_of
from stagestorm.plan.validation import validate_plan
from stagestorm.record.manifest import Outline

PlanSource = str | Path | Mapping[str, Any]

MAX_BYTES = 16 * 2**20


@dataclass(frozen=True)
class LoadedPlan:
    draft: Draft
    plan: Plan
    traffic: Traffic
    cases: CaseFacts

    @cached_property
    def outline(self) -> Outline:
        plan, schedule = self.plan, self.traffic.schedule
        faults = (fault.window() for fault in plan.faults)
        return Outline(
            name=plan.name,
            scheduled=schedule.total if schedule else 0,
            timeout_s=plan.target.timeout_s,
            windows=(*self.traffic.phases, *faults),
            expectations=tuple(clause.text for clause in plan.expectations),
            tags=self.cases.tags,
            custom_metrics=tuple(plan.metrics),
            answers_expected=self.cases.answers_expected,
            seed=plan.seed,
            cases=0 if self.cases.in_turn else len(self.cases.weights),
            warmup_s=self.traffic.warmup_s,
            closed_loop=schedule is None,
            remote=plan.endpoint is not None,
            routes=self.cases.routes,
        )

    @property
    def warnings(self) -> list[Problem]:
        schedule = self.traffic.schedule
        found = warnings_of(self.outline, schedule, self.cases.order) if schedule else ()
        return self.draft.explain(found)

    @property
    def notes_on_cases(self) -> list[str]:
        return [*map(self.draft.secrets.mask, self.draft.cases.notes if self.draft.cases else ())]

    @property
    def remarks(self) -> list[str]:
        """What the user should hear before any load."""
        notes = [*self.notes_on_cases, *map(self.draft.secrets.mask, self.traffic.notes)]
        return [*notes, *(f"Warning: {w}" for w in self.warnings)]


class InvalidPlan(SetupError):
    """`draft` is there if it is safe to go on and look at the plan's code for more problems."""

    def __init__(self, problems: Iterable[Problem], draft: Draft | None) -> None:
        super().__init__(*problems)
        self.draft = draft


def load_plan(
    source: PlanSource,
    overrides: Sequence[Override] = (),
    allowed_hosts: Collection[str] = (),
) -> LoadedPlan:
    """The cases of a generator are not known yet: that takes running it."""
    document, folder = _read(source)
    overrides = _in_force(overrides)
    folder, working = _folders(document, overrides, folder)
    search_paths = search_paths_of(folder, working)
    unset, problems = _resolve(document, overrides, search_paths)
    plan, found = validate_plan(document)
    plan, in_target = check_target_kind(plan)
    found += in_target
    kind = plan.target.kind if plan.if_valid("target") else None
    cases, facts, traffic = None, None, None
    with _collected(found):
        cases = case_source(document, search_paths)
        facts, in_cases = check_cases(cases, None if plan.has_locustfile else kind)
        found += in_cases
    with _collected(found):
        if (load := plan.if_valid("load")) and load.is_valid and load.is_complete:
            traffic = traffic_of(load, search_paths)
    plan, in_times = place_faults(plan, traffic, document)
    found += in_times
    if traffic and not found:
        found += too_soon_for_steady(plan, traffic)
    if cases and not found:
        found += plan.target.kind.problems_with_cases(cases.raw, cases.generator)
    remote = [
        replace(p, key=document.written_key(p.key)) for p in remote_hosts(plan, allowed_hosts)
    ]
    tags = facts.tags if facts and not facts.in_turn else None
    peak_per_s = traffic.schedule.peak_per_s if traffic and traffic.schedule else None
    found += [*remote, *cross_section_problems(plan), *condition_problems(plan, tags, peak_per_s)]
    # A value that lacks one of its variables is bound to look wrong in other ways too.
    problems += [*unset, *(p for p in found if p.key not in {u.key for u in unset})]
    draft = Draft(plan, document, folder, cases, allowed_hosts, working)
    if problems or not (traffic and facts):
        raise InvalidPlan(draft.explain(map(draft.locate, problems)), None if remote else draft)
    return LoadedPlan(draft, plan, traffic, facts)


@contextmanager
def _collected(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        problems += error.problems


def as_written(source: PlanSource, overrides: Sequence[Override]) -> Document:
    """A valid plan with its overrides, but for those of its load, and with `${VAR}` unfilled."""
    document, _ = _read(source)
    for change in overrides:
        if change.path.partition(".")[0] != "load":
            override(document, change)
    return document


def _in_force(overrides: Sequence[Override]) -> list[Override]:
    """A whole new load leaves nothing of earlier changes to the old one."""
    last = max((index for index, o in enumerate(overrides) if o.path == "load"), default=0)
    return [*(o for o in overrides[:last] if not o.path.startswith("load.")), *overrides[last:]]


def _folders(document: Document, overrides: Sequence[Override], own: Path) -> tuple[Path, Path]:
    """The plan's folder and the working folder. They are needed before the rest is resolved."""
    early = Document({"folders": copy.deepcopy(document.data.get("folders"))})
    for change in overrides:
        if change.path.partition(".")[0] == "folders":
            override(early, change)
    unset = fill_variables(early, os.environ)
    named = early.data["folders"] if isinstance(early.data["folders"], dict) and not unset else {}

    def folder(key: str, default: Path) -> Path:
        path = default if named.get(key) is None else (own / str(named[key])).resolve()
        if not path.is_dir():
            raise SetupError(document.locate(Problem(f"{path} is not a folder.", ("folders", key))))
        return path

    return folder("plan", own), folder("working", Path.cwd())


def _resolve(
    document: Document, overrides: Sequence[Override], search_paths: Sequence[str]
) -> tuple[list[Problem], list[Problem]]:
    """Apply all that comes from outside the file. Returns unset variables, and other problems."""
    problems = list(document.problems)

    def apply(chosen: Iterable[Override]) -> None:
        for change in chosen:
            _spell_out_profile(document)
            if change.path == "cases.encoding" and isinstance(document.data.get("cases"), str):
                document.data["cases"] = {"file": document.data["cases"]}
            problems.extend(override(document, change))
        _spell_out_profile(document)

    # A profile's phases can be changed too, but only once they are there.
    late = _has(document, "load", "profile") or isinstance(document.data.get("load"), str)
    late |= any(change.path in ("load", "load.profile") for change in overrides)
    is_late = [late and change.path.startswith("load.phases") for change in overrides]
    apply(entry for entry, later in zip(overrides, is_late, strict=True) if not later)
    unset = fill_variables(document, os.environ)
    problems += expand_profile(document, search_paths)
    for change in itertools.compress(overrides, is_late):
        problems += (refused := override(document, change))
        if not refused:
            unset += fill_variables(document, os.environ, next(reversed(document.overridden)))
    return unset, problems


def _spell_out_profile(document: Document) -> None:
    if isinstance(name := document.data.get("load"), str):
        document.data["load"] = {"profile": name}


def _has(document: Document, section: str, key: str) -> bool:
    return isinstance(found := document.data.get(section), dict) and key in found


def _read(source: PlanSource) -> tuple[Document, Path]:
    if isinstance(source, Mapping):
        try:
            data = json.loads(json.dumps(dict(source), default=os.fspath))
        except (TypeError, ValueError, RecursionError) as error:
            raise SetupError(f"A plan holds only what JSON can: {error}.") from None
        return Document({"name": "plan", **data}), Path.cwd()
    path = find_plan(source)
    document = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(document.data, dict):
        what = "is empty" if document.data is None else "is not a plan"
        message = f"{what}. A plan is a YAML mapping with at least the keys target and load."
        raise SetupError(Problem(message, file=str(path), line=1))
    document.data = {"name": path.stem, **document.data}
    return document, path.absolute().parent
