"""Keeps the original text of a value that YAML or JSON would respell, such as 19.90 or True.

A plan's data stays JSON, since it is saved and sent to actors. In it, such a value is the pair
`{"$typed": [TEXT, VALUE]}`. The models turn each pair into a `Typed`.
"""

import json
from typing import Any, Self, TypeGuard

KEY = "$typed"


class Typed(str):
    """The text as it was typed. `value` is what YAML or JSON read it as."""

    value: Any

    @classmethod
    def of(cls, text: str, value: Any) -> Self:
        typed = cls(text)
        typed.value = value
        return typed


def pair(text: str, value: Any) -> dict[str, list[Any]]:
    return {KEY: [text, value]}


def is_respelt(text: str, value: Any) -> bool:
    return json.dumps(value, ensure_ascii=False) != text


def is_pair(data: Any) -> bool:
    held = data.get(KEY) if isinstance(data, dict) and len(data) == 1 else None
    return isinstance(held, list) and len(held) == 2 and isinstance(held[0], str)


def is_mapping(data: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(data, dict) and not is_pair(data)


def unpacked(data: Any) -> Any:
    """The data with a `Typed` for each pair."""
    if isinstance(data, list):
        return [unpacked(item) for item in data]
    if not isinstance(data, dict):
        return data
    if is_pair(data):
        return Typed.of(data[KEY][0], unpacked(data[KEY][1]))
    return {key: unpacked(item) for key, item in data.items()}


def text_of(data: Any) -> Any:
    return data[KEY][0] if is_pair(data) else data


def value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Typed) else operand
