"""Validates a document against a model, and puts pydantic's errors into a user's words."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stagestorm.errors import KeyPath, Problem, nearest, suggest
from stagestorm.plan.checks import Check, show
from stagestorm.plan.document import Document

M = TypeVar("M", bound=BaseModel)

_WANTED = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "list": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}


def validate(model: type[M], document: Document) -> tuple[M | None, list[Problem]]:
    """The model, if there is one, and every problem.

    A misspelt key is reported and then mended in the document. That way one slip is one problem,
    not also a missing key and an unknown window, and what lies under the key is checked too.
    """
    problems: list[Problem] = []
    while True:
        try:
            return model.model_validate(document.data), problems
        except ValidationError as failure:
            errors = [(*_follow(model, _place(error)), error) for error in failure.errors()]
        unknown = [(key, owner) for key, owner, e in errors if e["type"] == "extra_forbidden"]
        mended = [_mend(document, key, owner) for key, owner in unknown]
        mended += [p for key, _, error in errors for p in _mend_type(document, key, error)]
        if not mended:
            return None, problems + [_problem(key, error) for key, _, error in errors]
        problems += mended


def _mend_type(document: Document, key: KeyPath, error: ErrorDetails) -> Iterator[Problem]:
    """Until its `type` is known, nothing else in a fault is checked."""
    if error["type"] == "union_tag_not_found":
        if near := nearest("type", document.at(key)):
            document.rename((*key, near), "type")
            yield Problem("unknown key. Did you mean 'type'?", (*key, near))
    elif error["type"] == "union_tag_invalid":
        context, holder = error["ctx"], document.at(key)
        if near := nearest(context["tag"], _quoted(context["expected_tags"])):
            holder["type"] = near
            yield _problem(key, error)


def _mend(document: Document, key: KeyPath, owner: type[BaseModel]) -> Problem:
    holder, name = document.at(key[:-1]), str(key[-1])
    hint = suggest(name, _keys(owner))
    near = nearest(name, _keys(owner))
    if near and near not in holder:
        document.rename(key, near)
    elif near:
        del holder[key[-1]]
        hint = f"The nearest is '{near}', which is given already."
    elif owner is Check:
        del holder[key[-1]]
        holder.setdefault("equals", None)
        hint += " To compare with a mapping, put it under equals, or use a longer path."
    elif holder.pop(key[-1]) is None:
        hint += " If it is part of a value that holds a comma, put that value in quotes."
    return Problem(f"unknown key. {hint}", key)


def _problem(key: KeyPath, error: ErrorDetails) -> Problem:
    kind, context, found = error["type"], error.get("ctx", {}), error["input"]
    if kind == "missing":
        return Problem(f"needs the key '{key[-1]}'.", key[:-1])
    if kind == "union_tag_not_found":
        return Problem("needs the key 'type'.", key)
    if kind == "union_tag_invalid":
        hint = suggest(context["tag"], _quoted(context["expected_tags"]))
        return Problem(f"unknown type '{context['tag']}'. {hint}", (*key, "type"))
    if found is None:
        return Problem("has no value. Give it one, or leave the key out.", key)
    if kind == "value_error":
        return Problem(str(context["error"]), key)
    if kind == "literal_error":
        hint = suggest(str(found), _quoted(context["expected"]))
        return Problem(f"unknown value {_brief(found)}. {hint}", key)
    if kind == "list_type" and isinstance(found, str):
        return Problem(f"must be a list, not {_brief(found)}. Start each item with '- '.", key)
    if kind.endswith("too_short"):
        return Problem("is empty." if found == "" else "is empty. It needs at least one item.", key)
    if wanted := _WANTED.get(kind.partition("_")[0]):
        return Problem(f"must be {wanted}, not {_brief(found)}.", key)
    return Problem(f"{error['msg'].replace('Input should', 'must')}, not {_brief(found)}.", key)


def _brief(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "a long text" if len(text := show(value)) > 60 else text


def _quoted(text: str) -> list[str]:
    return text.split("'")[1::2]


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _place(error: ErrorDetails) -> KeyPath:
    """Pydantic marks a bad key with a last step of "[key]", which a plan may hold as a key too."""
    loc = error["loc"]
    marked = loc[-2:] == (error["input"], "[key]") and error["type"] != "extra_forbidden"
    return loc[:-1] if marked else loc


def _follow(model: type[BaseModel], loc: KeyPath) -> tuple[KeyPath, type[BaseModel]]:
    """An error's place in the document, without pydantic's own steps, and the model it is in."""
    key: list[str | int] = []
    here: Any = model
    for step in loc:
        options = list(_options(here))
        if len(options) > 1:
            here = next(o for o in options if step in get_args(_keys(o)["type"]))
            continue
        key.append(step)
        if isinstance(options[0], type) and issubclass(options[0], BaseModel):
            model = options[0]
            here = _keys(model).get(str(step), Any)
        else:
            here = (Any, *get_args(options[0]))[-1]
    return tuple(key), model


def _options(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _options(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for option in get_args(annotation):
            if option is not type(None):
                yield from _options(option)
    else:
        yield annotation
