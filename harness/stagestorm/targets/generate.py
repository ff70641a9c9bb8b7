"""Runs a plan's generator of cases once, before any load, and writes what it yields.

So making a large payload is never counted as the target's time, and request k gets the same case
however many actors there are, even if the generator is random.
"""

import asyncio
import itertools
import json
import random
import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from stagestorm.errors import Problem, SetupError
from stagestorm.plan.case_source import CaseFacts, check_case
from stagestorm.processes.call import NoAnswer, errand, reply
from stagestorm.processes.supervisor import Supervisor
from stagestorm.targets.calling import takes
from stagestorm.targets.casebook import write_casebook
from stagestorm.targets.references import BadCode, describe, resolve

MAX_BYTES = 8 * 2**30
_TIMEOUT_S = 600.0
_KEY = ("cases",)


@dataclass(frozen=True)
class Order:
    generator: str
    search_paths: list[str]
    seed: int
    most: int
    target_kind: str | None
    casebook: str


@dataclass(frozen=True)
class _Outcome:
    facts: CaseFacts = field(default_factory=CaseFacts)
    problems: list[Problem] = field(default_factory=list)


async def generate_cases(
    supervisor: Supervisor, order: Order, env: Mapping[str, str] | None = None
) -> CaseFacts:
    """`env` is added to its environment. Raises SetupError."""
    order = replace(order, search_paths=[*order.search_paths, *filter(None, sys.path)])
    asked = msgspec.json.encode(order).decode()
    try:
        outcome: _Outcome = await errand(
            supervisor, "cases", __name__, asked, answer=_Outcome, timeout_s=_TIMEOUT_S, env=env
        )
    except NoAnswer as error:
        raise SetupError(Problem(f"the generator {error}", _KEY)) from None
    if outcome.problems:
        raise SetupError(*outcome.problems)
    return outcome.facts


def write_generated(order: Order) -> CaseFacts:
    """Raises SetupError."""
    facts = CaseFacts(in_turn=True)
    try:
        write_casebook(Path(order.casebook), _checked(order, facts))
    except SetupError:
        raise
    except BadCode as error:
        raise SetupError(Problem(str(error), _KEY)) from error
    except (Exception, SystemExit) as error:
        message = f"the generator failed at case {len(facts.weights):,}: {describe(error)}"
        raise SetupError(Problem(message, _KEY)) from error
    if not facts.weights:
        raise SetupError(Problem("the generator yields no case.", _KEY))
    return facts


def _checked(order: Order, facts: CaseFacts) -> Iterator[Any]:
    size = 0
    for index, item in enumerate(itertools.islice(_items(order), order.most)):
        try:
            text = json.dumps(item)
        except (TypeError, ValueError) as error:
            raise BadCode(
                f"a case holds only what JSON can, but in case {index}: {error}."
            ) from None
        if (size := size + len(text)) > MAX_BYTES:
            raise BadCode(
                f"the generator's cases pass the limit of {MAX_BYTES // 2**30} GiB at case "
                f"{index:,}. Let it end sooner: its cases are then used again in turn."
            )
        case, problems = check_case(raw := json.loads(text), order.target_kind)
        if problems or case is None:
            raise SetupError(*(replace(p, key=(*_KEY, index, *p.key)) for p in problems))
        if case.weight != 1:
            raise BadCode("a generator's cases are sent in turn, so they cannot have a weight.")
        facts.add(case)
        yield raw


def _items(order: Order) -> Iterator[Any]:
    random.seed(order.seed)
    made = resolve(order.generator, order.search_paths)
    if callable(made):
        made = made(seed=order.seed) if takes(made, "seed") else made()
    if isinstance(made, AsyncIterable):
        end, items = object(), aiter(made)

        async def take() -> Any:
            return await anext(items, end)

        with asyncio.Runner() as runner:
            while (item := runner.run(take())) is not end:
                yield item
    elif isinstance(made, Iterable) and not isinstance(made, str | bytes | dict):
        yield from made
    else:
        raise BadCode(f"it gives a {type(made).__name__}, not a generator or a list of cases.")


def main(order: str, answered: str) -> None:
    try:
        outcome = _Outcome(write_generated(msgspec.json.decode(order, type=Order)))
    except SetupError as error:
        outcome = _Outcome(problems=list(error.problems))
    reply(answered, outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
