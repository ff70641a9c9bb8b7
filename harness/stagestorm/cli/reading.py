"""What can be told of a user's code from its signature and source, without calling it."""

import ast
import inspect
import json
import re
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stagestorm.cli.survey import Argument
from stagestorm.masking import is_secret_name
from stagestorm.targets.calling import mismatch

_MAKERS = re.compile(r"(?i)^(build|create|make|new|init|setup|assemble)(_|$)|factory$")
_PIPELINES = re.compile(r"(?i)(pipeline|graph)(builder)?\b")
_INPUTS = re.compile(r"(^|_)(input|text|query|question|prompt|messages?|request|payload|q)$")
_RUNS = {"run", "invoke", "run_stage"}
_ADDRESSES = re.compile(r"(^|_)(URL|URI|DSN|HOST|ENDPOINT|ADDR|ADDRESS|API_BASE)$", re.IGNORECASE)
_READS = re.compile(r"\b(environ\.get|environ\.setdefault|getenv|environ)$")
_DATA = re.compile(r"\b(str|int|float|bool|list|dict|tuple|Literal)\b")


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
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


def makes_a_pipeline(function: Callable[..., Any]) -> bool:
    returns = getattr(function, "__annotations__", {}).get("return", "")
    if _PIPELINES.search(re.sub(r"[\w.]+\.", "", str(returns))):
        return True
    called = {name for name, _ in _calls(function)}
    if called & _RUNS:
        return False
    name = getattr(function, "__name__", "")
    return "with_stage" in called or bool(_MAKERS.search(name) and _PIPELINES.search(name))


def is_a_factory(function: Callable[..., Any]) -> bool:
    """In doubt it is not: to call what answers requests would be to send it one."""
    if mismatch(function, "input") and not mismatch(function):
        return True
    first = next(iter(parameters(function)), None)
    if first is not None and _INPUTS.search(first.name):
        return False
    return bool(_MAKERS.search(getattr(function, "__name__", "")))


def stages_in_source(function: Callable[..., Any]) -> dict[str, str]:
    stages = {}
    for name, call in _calls(function):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name == "with_stage" and given and isinstance(given[0], ast.Constant):
            kinds = (re.fullmatch(r"\w*Kind\.(\w+)", ast.unparse(node)) for node in given)
            stages[str(given[0].value)] = next((kind[1].lower() for kind in kinds if kind), "")
    return stages


def argument(parameter: inspect.Parameter) -> Argument:
    name, default, wanted = parameter.name, parameter.default, parameter.annotation
    needs_object = not _DATA.search(str(wanted))
    if default is parameter.empty:
        return Argument(name, True, _named_factory(wanted), needs_object)
    shown = isinstance(default, str | int | float) and not is_secret_name(name)
    return Argument(name, False, json.dumps(default) if shown and "@" not in str(default) else None)


def _named_factory(wanted: Any) -> str | None:
    """A class of the user's own that takes no arguments, as most mocks are, can make itself."""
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


def address_variables(modules: Mapping[str, Any], package: str) -> dict[str, str | None]:
    """Those that the user's modules read, at import or later. `package` is theirs, if installed."""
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
