"""Validates a document into typed models, and rewrites pydantic's errors in a user's words.

A misspelt key or type is reported and then corrected in the document. That way one typo is one
problem, not also a missing key and an unknown window, and the values under it are checked too.
"""

from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from stagestorm.errors import KeyPath, Problem, nearest, suggest
from stagestorm.plan.checks import Check
from stagestorm.plan.document import Document
from stagestorm.plan.fault import DependencyFault, Fault, fault_class, fault_types
from stagestorm.plan.fields import InvalidValue, Model
from stagestorm.plan.model import Plan
from stagestorm.plan.plain_data import show
from stagestorm.plan.target import target_model

M = TypeVar("M", bound=Model)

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


def validate_plan(document: Document) -> tuple[Plan, list[Problem]]:
    """Validates each section by itself. The plan that is returned lacks the invalid values."""
    keys = _keys(Plan)
    problems = [_correct_key(document, (key,), Plan) for key in [*document.data] if key not in keys]
    sections: dict[str, Any] = {}
    for name, field in Plan.model_fields.items():
        key = str(field.alias)
        if key not in document.data:
            if field.is_required():
                problems.append(Problem(f"needs the key '{key}'."))
        elif key == "faults" and isinstance(faults := document.data[key], list):
            results = [validate_fault(document, index) for index in range(len(faults))]
            sections[name] = [fault for fault, _ in results]
            problems += (problem for _, found in results for problem in found)
        else:
            is_target = key == "target"
            annotation = (
                target_model(document.data[key]) if is_target else field.rebuild_annotation()
            )
            value, found = validate(annotation, document, (key,))
            problems += found
            with suppress(InvalidValue):
                sections[name] = _valid_part(annotation, document.data[key]) if found else value
    # The cases are checked and stored apart, as there may be a million.
    if "cases" in sections:
        sections["cases"] = None
    if problems:
        return _invalid_model(Plan, sections, document.data), problems
    return Plan.model_construct(**sections), []


def validate_fault(document: Document, index: int) -> tuple[Fault, list[Problem]]:
    """If there are problems, the fault lacks the invalid values."""
    key = ("faults", index)
    if not isinstance(data := document.at(key), dict):
        return _empty_model(Fault), validate(dict[str, Any], document, key)[1]
    model, problems = _class_of_fault(document, key)
    if model is None:
        return _partial_model(DependencyFault if "dependency" in data else Fault, data), problems
    fault, found = validate(model, document, key)
    return fault or _partial_model(model, data), problems + found


def validate(annotation: Any, document: Document, at: KeyPath = ()) -> tuple[Any, list[Problem]]:
    """The typed value at a key, and its problems. None if correcting typos does not mend it."""
    problems: list[Problem] = []
    while True:
        try:
            return _adapter(annotation).validate_python(document.at(at)), problems
        except ValidationError as failure:
            errors = [((*at, *_location(error)), error) for error in failure.errors()]
        if not (unknown := [key for key, error in errors if error["type"] == "extra_forbidden"]):
            return None, problems + [_problem(key, error) for key, error in errors]
        problems += (
            _correct_key(document, key, _model_at(annotation, key[len(at) : -1])) for key in unknown
        )


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


def _class_of_fault(document: Document, key: KeyPath) -> tuple[type[Fault] | None, list[Problem]]:
    data, problems = document.at(key), []
    if "type" not in data:
        if not (near := nearest("type", data)):
            return None, [Problem("needs the key 'type'.", key)]
        document.rename((*key, near), "type")
        problems.append(Problem("unknown key. Did you mean 'type'?", (*key, near)))
    name = str(data["type"])
    try:
        return fault_class(name), problems
    except ValueError as error:
        problems.append(Problem(str(error), (*key, "type")))
    if (near := nearest(name, fault_types())) and near != name:
        data["type"] = near
        with suppress(ValueError):
            return fault_class(near), problems
    return None, problems


def _valid_part(annotation: Any, data: Any) -> Any:
    """As much of a value as is valid. Raises InvalidValue if none of it is."""
    with suppress(ValidationError):
        return _adapter(annotation).validate_python(data)
    kind = _unwrapped(annotation)
    if _is_model(kind):
        return _partial_model(kind, data)
    if get_origin(kind) is list and isinstance(data, list):
        return [_valid_item(get_args(kind)[0], item) for item in data]
    if get_origin(kind) is dict and isinstance(data, dict):
        return {name: _valid_item(get_args(kind)[1], item) for name, item in data.items()}
    raise InvalidValue


def _valid_item(annotation: Any, data: Any) -> Any:
    """An invalid item keeps its place, and so its index or name. Unless a model, it is None."""
    with suppress(InvalidValue):
        return _valid_part(annotation, data)
    return _empty_model(kind) if _is_model(kind := _unwrapped(annotation)) else None


def _partial_model(model: type[M], data: Any) -> M:
    """The valid fields of data that fails validation as a whole. Raises InvalidValue."""
    for validator in model.__pydantic_decorators__.model_validators.values():
        if validator.info.mode == "before":  # These expand shorthands.
            with suppress(ValueError):
                data = getattr(model, validator.cls_var_name)(data)
    if not isinstance(data, dict):
        raise InvalidValue
    values = {}
    for name, field in model.model_fields.items():
        if field.alias in data:
            with suppress(InvalidValue):
                values[name] = _valid_part(field.rebuild_annotation(), data[field.alias])
    return _invalid_model(model, values, data)


def _empty_model(model: type[M]) -> M:
    return cast(M, model.model_construct()).without(*model.model_fields)


def _invalid_model(model: type[M], values: dict[str, Any], data: dict[str, Any]) -> M:
    """A field that is in `data` or required, but not in `values`, is invalid."""
    given = {name for name, field in model.model_fields.items() if field.alias in data}
    return cast(M, model.model_construct(given, **values)).without(*(given - values.keys()))


def _correct_key(document: Document, key: KeyPath, owner: type[BaseModel]) -> Problem:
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
    if found is None:
        return Problem("has no value. Give it one, or leave the key out.", key)
    if kind == "value_error":
        return Problem(str(context["error"]), key)
    if kind == "literal_error":
        hint = suggest(str(found), context["expected"].split("'")[1::2])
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


def _keys(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _location(error: ErrorDetails) -> KeyPath:
    """Pydantic marks a bad key with a last step of "[key]", which a plan may hold as a key too."""
    loc = error["loc"]
    marked = loc[-2:] == (error["input"], "[key]") and error["type"] != "extra_forbidden"
    return loc[:-1] if marked else loc


def _model_at(annotation: Any, key: KeyPath) -> Any:
    """The model that validates the mapping at `key`."""
    kind = _unwrapped(annotation)
    for step in key:
        kind = _unwrapped(_keys(kind)[str(step)] if _is_model(kind) else get_args(kind)[-1])
    return kind


def _unwrapped(annotation: Any) -> Any:
    """The type without its validators, and without `| None`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _unwrapped(next(part for part in get_args(annotation) if part is not NoneType))
    return annotation


def _is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
