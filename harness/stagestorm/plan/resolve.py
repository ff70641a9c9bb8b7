"""Fills a plan in from outside its file: `--set a.b=value` and `${VAR}`."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from stagestorm.errors import KeyPath, Problem, SetupError, suggest
from stagestorm.plan.document import Document, parse_yaml
from stagestorm.plan.options import Override

VARIABLE = re.compile(r"\$(?P<escape>\$?)\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")


def parse_override(text: str) -> Override:
    """`a.b=value`, with the value read as YAML."""
    path, equals, value = text.partition("=")
    if not equals or not path.strip():
        # Only the key is quoted back: what follows a mistyped `=` may be a secret.
        key = re.split(r"[^\w.\[\]-]", path.strip())[0]
        raise SetupError(Problem(f"{key!r} has no value. Write key.path=value.", file="--set"))
    place = tuple(int(name) if name.isdecimal() else name for name in _names(path.strip()))
    document = parse_yaml(value, f"--set {path}", place)
    if document.problems:
        raise SetupError(*document.problems)
    return Override(path.strip(), document.data if value else "")


def _names(path: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", path).split(".")


def override(document: Document, change: Override) -> list[Problem]:
    """Set one key. An item of a list is named by its position, from 0, or by its `name`."""
    names = _names(change.path)
    key: KeyPath = ()
    while names:
        holder = document.at(key)
        try:
            step, names = _step(holder, names)
        except ValueError as error:
            return [Problem(str(error), key, file=change.flag)]
        key = (*key, step)
        if not names:
            holder[step] = copy.deepcopy(change.value)
        elif isinstance(holder, dict) and holder.get(step) is None:
            holder[step] = {}
    document.overridden.pop(key, None)
    document.overridden[key] = change.flag
    return []


def _step(holder: Any, names: list[str]) -> tuple[str | int, list[str]]:
    """The key or index that `names` start with, which may itself hold dots, and the rest."""
    choices: dict[str, str | int]
    if isinstance(holder, dict):
        choices = {name: name for name in (*holder, names[0])}
    elif isinstance(holder, list):
        choices = {str(index): index for index in range(len(holder))}
        for index, item in enumerate(holder):
            if isinstance(item, dict) and "name" in item:
                choices.setdefault(str(item["name"]), index)
    else:
        raise ValueError(f"is a single value, so it has no '{names[0]}'.")
    for length in range(len(names), 0, -1):
        if (name := ".".join(names[:length])) in choices:
            return choices[name], names[length:]
    raise ValueError(f"has no item '{names[0]}'. {suggest(names[0], choices)}")


def fill_variables(
    document: Document, environment: Mapping[str, str], at: KeyPath = ()
) -> list[Problem]:
    """Replace `${VAR}` and `${VAR:-default}` in the values under `at`. `$${VAR}` stays `${VAR}`."""
    problems: list[Problem] = []

    def fill(value: Any, key: KeyPath) -> Any:
        if isinstance(value, dict):
            return {name: fill(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [fill(item, (*key, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or "${" not in value:
            return value
        text = VARIABLE.sub(lambda match: _value_of(match, environment, key, problems), value)
        is_quoted = key in document.quoted or isinstance(value, DoubleQuotedScalarString)
        filled = _typed(text) if VARIABLE.fullmatch(value) and not is_quoted else text
        if has_variable(value):
            document.filled[key] = DoubleQuotedScalarString(value) if is_quoted else value, filled
        return filled

    if at:
        document.at(at[:-1])[at[-1]] = fill(document.at(at), at)
    else:
        document.data = fill(document.data, ())
    return problems


def _value_of(
    match: re.Match[str], environment: Mapping[str, str], key: KeyPath, problems: list[Problem]
) -> str:
    name, default = match["name"], match["default"]
    if match["escape"]:
        return match[0][1:]
    if default is not None:
        if "${" in default:
            problems.append(Problem(f"the default of {name} cannot hold a variable.", key))
        return environment.get(name) or default
    if name not in environment:
        problems.append(
            Problem(
                f"the environment variable {name} is not set. Set it, give a default as in "
                f"${{{name}:-value}}, or write $${{{name}}} to keep the text.",
                key,
            )
        )
    return environment.get(name, "")


def has_variable(value: Any) -> bool:
    return isinstance(value, str) and any(not found["escape"] for found in VARIABLE.finditer(value))


def unfilled(document: Document, at: KeyPath = ()) -> Any:
    """The data under `at` with each `${VAR}` back in its place, so that filling it in gives it."""

    def restore(value: Any, key: KeyPath) -> Any:
        key = document.origins.get(key, key)
        if isinstance(value, dict):
            return {name: restore(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [restore(item, (*key, index)) for index, item in enumerate(value)]
        if key in document.filled and document.filled[key][1] == value:
            return document.filled[key][0]
        return VARIABLE.sub(r"$\g<0>", value) if isinstance(value, str) else value

    return restore(document.at(at), at)


def _typed(text: str) -> Any:
    """Unquoted, `top_k: ${K}` is a number or a boolean, if that loses nothing of the text."""
    with suppress(ValueError):
        if isinstance(value := json.loads(text), int | float) and json.dumps(value) == text:
            return value
    return text
