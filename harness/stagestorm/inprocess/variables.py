"""Notes the variables that the user's code loads for itself, so that their secrets are masked.

Each goes to the run's private file of learned secrets. Its readers decide what is a secret.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress
from functools import wraps
from typing import Any

from .imports import after_import

_VARIABLE = "STAGESTORM_SECRETS"
# Code may set a variable anew for each request, or start a process that does.
_MAX_VALUES_PER_NAME = 32
_MAX_FILE_BYTES = 2**21
_MAX_VALUE_CHARACTERS = 2**16


def install() -> None:
    path = os.environ.get(_VARIABLE)
    if not path or hasattr(os.putenv, "__wrapped__"):
        return
    putenv = os.putenv
    noted: set[bytes] = set()
    counts: Counter[str] = Counter()

    def note(name: str, value: str) -> None:
        if len(value) <= _MAX_VALUE_CHARACTERS and counts[name] < _MAX_VALUES_PER_NAME:
            line = f"{json.dumps([name, value])}\n".encode()
            if line not in noted:
                _append(path, line)
                noted.add(line)
                counts[name] += 1

    @wraps(putenv)
    def noting_putenv(name: Any, value: Any) -> None:
        putenv(name, value)
        note(os.fsdecode(name), os.fsdecode(value))

    def patch_dotenv(module: Any) -> None:
        """`dotenv_values` and pydantic-settings read a file without setting any variable."""
        parse = module.DotEnv.parse

        def noting_parse(self: Any) -> Any:
            for name, value in parse(self):
                note(name, value or "")
                yield name, value

        module.DotEnv.parse = noting_parse

    # `os.environ` looks this function up each time that it is assigned to.
    os.putenv = noting_putenv
    after_import("dotenv.main", patch_dotenv)


def _append(path: str, line: bytes) -> None:
    """A process that has become another user, or has outlived the run, cannot write there."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", 0) as file:
        if os.fstat(file.fileno()).st_size < _MAX_FILE_BYTES and line not in file.read():
            file.write(line)
