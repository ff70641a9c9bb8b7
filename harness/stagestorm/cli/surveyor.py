"""Imports a target and looks at it, as a process of its own. It sends the target no request."""

import asyncio
import json
import os
import re
import sys
from contextlib import AsyncExitStack, suppress
from typing import Any

from stageflow import Pipeline
from stageflow.pipeline.builder import PipelineBuilder

from stagestorm.cli import reading
from stagestorm.cli.survey import Survey
from stagestorm.masking import Secrets
from stagestorm.processes.call import reply
from stagestorm.targets.build import cannot_serve
from stagestorm.targets.factories import Factories
from stagestorm.targets.function import PIPELINE_TYPES, extras_for
from stagestorm.targets.references import BadCode, describe, resolve

_BUILD_TIMEOUT_S = 30.0


async def _look_at(named: Any) -> Survey:
    if isinstance(named, PIPELINE_TYPES):
        return Survey("pipeline", _stages(named))
    if not callable(named):
        raise BadCode(f"it is a {type(named).__name__}, not a pipeline, a factory or a function.")
    if isinstance(named, type) and hasattr(named, "execute"):
        raise BadCode("it is a single stage. Name the pipeline that it is part of.")
    if reading.makes_a_pipeline(named):
        return await _look_at_factory(named, Survey("pipeline", reading.stages_in_source(named)))
    if reading.is_a_factory(named):
        return await _look_at_factory(named, Survey("pipeline"))
    extras = extras_for(named, ())
    others = [p for p in reading.parameters(named)[1:] if p.name not in extras]
    if reason := cannot_serve(named, {parameter.name: None for parameter in others}):
        raise BadCode(f"it must take the case's input as its first argument, but: {reason}.")
    return Survey("function", arguments=list(map(reading.argument, others)))


async def _look_at_factory(factory: Any, found: Survey) -> Survey:
    """Builds it if that takes no value from the user."""
    parameters = reading.parameters(factory)
    found.arguments = list(map(reading.argument, parameters))
    if found.missing:
        return found
    stack, limit = AsyncExitStack(), asyncio.timeout(_BUILD_TIMEOUT_S)
    try:
        async with limit:
            factories = Factories({}, stack)
            required = [p for p in parameters if p.default is p.empty]
            args = {p.name: await factories.call(p.annotation, {}) for p in required}
            made = await factories.call(factory, args)
    except (Exception, SystemExit) as error:
        late = f"it took over {_BUILD_TIMEOUT_S:g}s"
        found.trouble = late if limit.expired() else describe(error)
        return found
    finally:
        with suppress(Exception):
            await stack.aclose()
    if isinstance(made, PIPELINE_TYPES):
        found.stages = _stages(made)
    elif callable(made) and not cannot_serve(made, {}):
        found.kind, found.stages = "function", {}
    else:
        raise BadCode(
            f"called as a factory, it gives a {type(made).__name__}, not a pipeline or a function "
            "that takes an input."
        )
    return found


def _stages(built: Any) -> dict[str, str]:
    graph: Any = built.build() if isinstance(built, Pipeline | PipelineBuilder) else built
    return {spec.name: str(getattr(spec, "kind", "") or "") for spec in graph.stage_specs}


def _survey(reference: str, search_paths: list[str]) -> Survey:
    loop, before = asyncio.new_event_loop(), set(sys.modules)
    # As in an actor: a module may ask for the loop, or run its own.
    asyncio.set_event_loop(loop)
    named = resolve(reference, search_paths)
    found = loop.run_until_complete(_look_at(named))
    added = {name: module for name, module in list(sys.modules.items()) if name not in before}
    found.variables = reading.address_variables(added, re.split(r"[.:]", reference)[0])
    found.uses_openai = "openai" in added
    return found


def main(reference: str, paths: str, answered: str) -> None:
    search_paths, python_path = json.loads(paths)
    sys.path += [path for path in python_path if path not in sys.path]
    secrets = Secrets.find({}, os.environ, search_paths)
    found: Survey | str
    try:
        found = _survey(reference, search_paths)
        found.trouble = found.trouble and secrets.excerpt(found.trouble)
    except BadCode as error:
        found = secrets.excerpt(str(error), 2000)
    except Exception as error:
        found = secrets.excerpt(f"it does not build: {describe(error)}", 2000)
    reply(answered, found)


if __name__ == "__main__":
    main(*sys.argv[1:])
