"""Imports a target and inspects it for `init`. It runs in a subprocess, and sends no request."""

import ast
import asyncio
import inspect
import json
import os
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec
from stageflow import Pipeline
from stageflow.pipeline.builder import PipelineBuilder

from stagestorm.errors import SetupError
from stagestorm.masking import Secrets, is_secret_name
from stagestorm.plan.target import KINDS, TargetKind
from stagestorm.record.outbound import Contact
from stagestorm.targets.calling import Factories, mismatch
from stagestorm.targets.function_runner import PIPELINE_TYPES, cannot_serve, extras_for
from stagestorm.targets.references import BadCode, describe, resolve

_BUILD_TIMEOUT_S = 30.0
_MAKERS = re.compile(r"(?i)^(build|create|make|new|init|setup|assemble)(_|$)|factory$")
_PIPELINES = re.compile(r"(?i)(pipeline|graph)(builder)?\b")
_INPUTS = re.compile(r"(^|_)(input|text|query|question|prompt|messages?|request|payload|q)$")
_RUNS = {"run", "invoke", "run_stage"}
_ADDRESSES = re.compile(r"(^|_)(URL|URI|DSN|HOST|ENDPOINT|ADDR|ADDRESS|API_BASE)$", re.IGNORECASE)
_READS = re.compile(r"\b(environ\.get|environ\.setdefault|getenv|environ)$")
_DATA = re.compile(r"\b(str|int|float|bool|list|dict|tuple|Literal)\b")


class Argument(msgspec.Struct):
    name: str
    required: bool
    value: str | None = None
    """As YAML: its default, or for a required one, a named factory that will do."""
    needs_object: bool = False


class TargetSurvey(msgspec.Struct):
    plan_key: str
    """The key under `target` in the starter plan."""
    stages: dict[str, str] = {}
    """The kind of each stage, where it is known."""
    arguments: list[Argument] = []
    variables: dict[str, str | None] = {}
    """Environment variables that seem to hold an address, and their defaults."""
    uses_openai: bool = False
    calls: list[Contact] = []
    """The calls to other machines that it made while it was imported or built."""
    build_error: str | None = None
    """Why it did not build, though it may with its dependencies up."""

    @property
    def kind(self) -> type[TargetKind]:
        return KINDS.load(self.plan_key)

    @property
    def is_server(self) -> bool:
        return not self.kind.runs_in_actors

    @property
    def missing(self) -> list[str]:
        return [a.name for a in self.arguments if a.required and a.value is None]


def survey(reference: str, search_paths: list[str], python_path: list[str]) -> TargetSurvey:
    """Raises SetupError."""
    sys.path += [path for path in python_path if path not in sys.path]
    secrets = Secrets.find({}, os.environ, search_paths)
    loop, before = asyncio.new_event_loop(), set(sys.modules)
    # As in an actor: a module may ask for the loop, or run its own.
    asyncio.set_event_loop(loop)
    try:
        found = loop.run_until_complete(_inspect(resolve(reference, search_paths)))
    except BadCode as error:
        raise SetupError(secrets.excerpt(str(error), 2000)) from None
    except Exception as error:
        raise SetupError(secrets.excerpt(f"it does not build: {describe(error)}", 2000)) from None
    added = {name: module for name, module in list(sys.modules.items()) if name not in before}
    found.variables = _address_variables(added, re.split(r"[.:]", reference)[0])
    found.uses_openai = "openai" in added
    found.build_error = found.build_error and secrets.excerpt(found.build_error)
    return found


async def _inspect(named: Any) -> TargetSurvey:
    if isinstance(named, PIPELINE_TYPES):
        return TargetSurvey("pipeline", _stages(named))
    if not callable(named):
        raise BadCode(f"it is a {type(named).__name__}, not a pipeline, a factory or a function.")
    if isinstance(named, type) and hasattr(named, "execute"):
        raise BadCode("it is a single stage. Name the pipeline that it is part of.")
    if _makes_a_pipeline(named):
        return await _inspect_factory(named, TargetSurvey("pipeline", _stages_in_source(named)))
    if _is_a_factory(named):
        return await _inspect_factory(named, TargetSurvey("pipeline"))
    extras = extras_for(named, ())
    others = [p for p in _parameters(named)[1:] if p.name not in extras]
    if reason := cannot_serve(named, {parameter.name: None for parameter in others}):
        raise BadCode(f"it must take the case's input as its first argument, but: {reason}.")
    return TargetSurvey("function", arguments=list(map(_argument, others)))


async def _inspect_factory(factory: Any, found: TargetSurvey) -> TargetSurvey:
    """Calls the factory, unless it needs an argument that only the user can give."""
    parameters = _parameters(factory)
    found.arguments = list(map(_argument, parameters))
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
        found.build_error = late if limit.expired() else describe(error)
        return found
    finally:
        with suppress(Exception):
            await stack.aclose()
    if isinstance(made, PIPELINE_TYPES):
        found.stages = _stages(made)
    elif callable(made) and not cannot_serve(made, {}):
        found.plan_key, found.stages = "function", {}
    else:
        raise BadCode(
            f"called as a factory, it gives a {type(made).__name__}, not a pipeline or a function "
            "that takes an input."
        )
    return found


def _stages(built: Any) -> dict[str, str]:
    graph: Any = built.build() if isinstance(built, Pipeline | PipelineBuilder) else built
    return {spec.name: str(getattr(spec, "kind", "") or "") for spec in graph.stage_specs}


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    with suppress(Exception):
        return _named(inspect.signature(function, eval_str=True))
    with suppress(TypeError, ValueError):
        return _named(inspect.signature(function))
    return []


def _named(signature: inspect.Signature) -> list[inspect.Parameter]:
    listed = signature.parameters.values()
    return [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _calls(function: Callable[..., Any]) -> list[tuple[str, ast.Call]]:
    """The calls in its source, in order, each with the last part of what is called."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return []
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: (call.end_lineno, call.end_col_offset))
    return [(getattr(call.func, "attr", getattr(call.func, "id", "")), call) for call in calls]


def _makes_a_pipeline(function: Callable[..., Any]) -> bool:
    returns = getattr(function, "__annotations__", {}).get("return", "")
    if _PIPELINES.search(re.sub(r"[\w.]+\.", "", str(returns))):
        return True
    called = {name for name, _ in _calls(function)}
    if called & _RUNS:
        return False
    name = getattr(function, "__name__", "")
    return "with_stage" in called or bool(_MAKERS.search(name) and _PIPELINES.search(name))


def _is_a_factory(function: Callable[..., Any]) -> bool:
    """False when unsure, because calling a function that answers requests would send it one."""
    if mismatch(function, "input") and not mismatch(function):
        return True
    first = next(iter(_parameters(function)), None)
    if first is not None and _INPUTS.search(first.name):
        return False
    return bool(_MAKERS.search(getattr(function, "__name__", "")))


def _stages_in_source(function: Callable[..., Any]) -> dict[str, str]:
    stages = {}
    for name, call in _calls(function):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name == "with_stage" and given and isinstance(given[0], ast.Constant):
            kinds = (re.fullmatch(r"\w*Kind\.(\w+)", ast.unparse(node)) for node in given)
            stages[str(given[0].value)] = next((kind[1].lower() for kind in kinds if kind), "")
    return stages


def _argument(parameter: inspect.Parameter) -> Argument:
    name, default, wanted = parameter.name, parameter.default, parameter.annotation
    needs_object = not _DATA.search(str(wanted))
    if default is parameter.empty:
        return Argument(name, True, _named_factory(wanted), needs_object)
    shown = isinstance(default, str | int | float) and not is_secret_name(name)
    return Argument(name, False, json.dumps(default) if shown and "@" not in str(default) else None)


def _named_factory(wanted: Any) -> str | None:
    """A class of the user's that takes no arguments, such as a mock, can be its own factory."""
    if not isinstance(wanted, type) or not _is_own(sys.modules.get(wanted.__module__)):
        return None
    is_abstract = inspect.isabstract(wanted) or getattr(wanted, "_is_protocol", False)
    if is_abstract or mismatch(wanted) or wanted.__module__.startswith("stagestorm_user_"):
        return None
    return f'{{factory: "{wanted.__module__}:{wanted.__qualname__}"}}'


def _is_own(module: Any) -> bool:
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and not file.startswith(libraries)


def _address_variables(modules: Mapping[str, Any], package: str) -> dict[str, str | None]:
    """The address variables that the user's modules read. `package` counts as the user's too."""
    found: dict[str, str | None] = {}
    for name, module in modules.items():
        if _is_own(module) or name.partition(".")[0] == package:
            with suppress(OSError, SyntaxError, ValueError, AttributeError, TypeError):
                found |= _variables_read(ast.parse(Path(module.__file__).read_bytes()))
    return {name: default for name, default in found.items() if _ADDRESSES.search(name)}


def _variables_read(tree: ast.AST) -> Iterator[tuple[str, str | None]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            reader, given = node.func, node.args
        elif isinstance(node, ast.Subscript):
            reader, given = node.value, [node.slice]
        else:
            continue
        name, default, *_ = (*(getattr(item, "value", None) for item in given), None, None)
        if isinstance(name, str) and name.isidentifier() and _READS.search(ast.unparse(reader)):
            yield name, default if isinstance(default, str) else None
