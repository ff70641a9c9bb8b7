"""Runs a plan's generator of cases once, before any load, and fills the case store.

So making a large payload never counts as the target's time, and request k gets the same case
however many actors there are, even if the generator is random.
"""

import asyncio
import itertools
import json
import random
import sys
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagestorm.errors import Problem, SetupError
from stagestorm.plan.case_source import CaseFacts, check_case
from stagestorm.plan.target import TargetKind
from stagestorm.processes.call import NoAnswer, call_in_subprocess
from stagestorm.processes.supervisor import Supervisor
from stagestorm.targets.calling import takes
from stagestorm.targets.references import BadCode, describe, resolve
from stagestorm.worker.case_store import write_case_store

MAX_GENERATED_BYTES = 8 * 2**30
_TIMEOUT_S = 600.0
_KEY = ("cases",)


@dataclass(frozen=True)
class CaseGenerator:
    reference: str
    search_paths: Sequence[str]
    seed: int
    max_cases: int
    target_kind: TargetKind
    store: str
    """The file to write."""


async def generate_cases(
    supervisor: Supervisor, generator: CaseGenerator, env: Mapping[str, str]
) -> CaseFacts:
    """Runs it in a subprocess, with `env` added to the environment. Raises SetupError."""
    generator = replace(generator, search_paths=[*generator.search_paths, *filter(None, sys.path)])
    try:
        return await call_in_subprocess(
            supervisor, "cases", write_generated, generator, timeout_s=_TIMEOUT_S, env=env
        )
    except NoAnswer as error:
        raise SetupError(Problem(f"the generator {error}", _KEY)) from None


def write_generated(generator: CaseGenerator) -> CaseFacts:
    """Raises SetupError."""
    facts = CaseFacts(in_turn=True)
    try:
        write_case_store(Path(generator.store), _checked(generator, facts))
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


def _checked(generator: CaseGenerator, facts: CaseFacts) -> Iterator[Any]:
    size = 0
    for index, item in enumerate(itertools.islice(_items(generator), generator.max_cases)):
        try:
            text = json.dumps(item)
        except (TypeError, ValueError) as error:
            raise BadCode(
                f"a case holds only what JSON can, but in case {index}: {error}."
            ) from None
        if (size := size + len(text)) > MAX_GENERATED_BYTES:
            raise BadCode(
                f"the generator's cases pass the limit of {MAX_GENERATED_BYTES // 2**30} GiB at "
                f"case {index:,}. Let it end sooner: its cases are then used again in turn."
            )
        case, problems = check_case(raw := json.loads(text), generator.target_kind)
        if problems or case is None:
            raise SetupError(*(replace(p, key=(*_KEY, index, *p.key)) for p in problems))
        if case.weight != 1:
            raise BadCode("a generator's cases are sent in turn, so they cannot have a weight.")
        facts.add(case)
        yield raw


def _items(generator: CaseGenerator) -> Iterator[Any]:
    random.seed(generator.seed)
    made = resolve(generator.reference, generator.search_paths)
    if callable(made):
        made = made(seed=generator.seed) if takes(made, "seed") else made()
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
