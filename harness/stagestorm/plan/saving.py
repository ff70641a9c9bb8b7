"""A plan as it is saved or quoted: with its variables unfilled, and its other secrets masked."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from stagestorm.errors import KeyPath, key_text
from stagestorm.masking import Secrets
from stagestorm.masking.names import is_secret, looks_random
from stagestorm.plan.document import Document
from stagestorm.plan.resolve import VARIABLE, has_variable, unfilled

# A case may well be about a `password` or a `token`, and its value is then no secret.
NOT_SETTINGS = ("cases", "expect", "description", "metrics")

_MAX_NAME = 10_000

# While a text is masked, `${0}` stands for its first variable, so a shell's `${1}` is set aside.
_VARIABLE_OR_LOOKALIKE = re.compile(rf"{VARIABLE.pattern}|\$\{{\d+\}}")


def masked(value: Any, key: KeyPath, secrets: Secrets) -> Any:
    """Of what is written at `key`. A `${VAR}` gives nothing away, and unlike a mask it works."""
    if isinstance(value, dict):
        return {
            masked_name(name, secrets): masked(item, (*key, name), secrets)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, (*key, index), secrets) for index, item in enumerate(value)]
    if has_variable(value):
        text = _masked_template(value, key, secrets)
        return value if text == value else type(value)(text)
    return _masked_literal(value, key, secrets)


def fingerprints(document: Document, secrets: Secrets) -> dict[str, str]:
    """For each value that is saved as a `${VAR}`, by its key. A secret has no part in them."""
    return {
        key_text(tuple(masked_name(name, secrets) for name in key)): fingerprint(
            _masked_literal(document.at(key), key, secrets), key
        )
        for key in _keys_with_variables(unfilled(document) if document.filled else None, ())
    }


def fingerprint(value: Any, key: KeyPath) -> str:
    """Enough to tell that two values differ. At 16 bits, it fits one wrong guess in 65,536."""
    return hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()[:4]


def _keys_with_variables(value: Any, key: KeyPath) -> Iterator[KeyPath]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys_with_variables(item, (*key, name))
    elif has_variable(value):
        yield key


def masked_name(name: Any, secrets: Secrets) -> Any:
    """A mapping's key may be a secret too, as in a table of tenants by their API keys."""
    return secrets.name(name, _MAX_NAME) if isinstance(name, str) else name


def _masked_literal(value: Any, key: KeyPath, secrets: Secrets) -> Any:
    return secrets.mask_setting(key[-1], value, by_name=key[0] not in NOT_SETTINGS)


def _masked_template(text: str, key: KeyPath, secrets: Secrets) -> str:
    """The text around the variables is masked, and a default that is a secret is left out."""
    with_defaults = VARIABLE.sub(lambda found: found["default"] or "-", text)
    shown = str(_masked_literal(with_defaults, key, secrets))
    variables: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        default = found["default"] or ""
        is_safe = default in shown and secrets.mask(default) == default
        variables.append(found[0] if is_safe else f"${found['escape']}{{{found['name']}}}")
        return f"${{{len(variables) - 1}}}"

    rest = _VARIABLE_OR_LOOKALIKE.sub(set_aside, text)
    if key[0] not in NOT_SETTINGS and is_secret(str(key[-1]), with_defaults):
        rest = Secrets(filter(looks_random, re.split(r"\$\{\d+\}|[\s;,]", rest))).mask(rest)
    parts = re.split(r"\$\{(\d+)\}", secrets.mask(rest))
    return "".join(variables[int(part)] if n % 2 else part for n, part in enumerate(parts))
