"""Turns a plan's `load.options` into the command line that a locustfile's own parser reads."""

import argparse
import os
from collections.abc import Mapping
from typing import NoReturn

from locust.argument_parser import get_empty_argument_parser, get_parser, setup_parser_arguments

from stagestorm.errors import Problem, SetupError, suggest

_KEY = ("load", "options")
# Locust's other options are the plan's own keys, or are for what a run here does not have.
_TASK_FILTERS = {"--tags", "--exclude-tags"}


def parse_options(given: Mapping[str, str | list[str]]) -> argparse.Namespace:
    """Call it once the file is imported. Raises SetupError."""
    # No locust.conf: it could name another host, or a master to join.
    parser = get_parser(default_config_files=[])
    parser.error = _refuse  # type: ignore[method-assign]
    setup_parser_arguments(plain := get_empty_argument_parser(default_config_files=[]))
    reserved = plain._option_string_actions.keys() - _TASK_FILTERS
    actions = parser._option_string_actions
    flags = {_name(flag): flag for flag in actions if flag not in reserved}

    named = {actions[flag] for key in given if (flag := flags.get(_name(key)))}
    required = [action for action in parser._actions if action.required]
    problems = [_missing(a) for a in required if a not in named and not _is_in_environment(a)]
    # Each option is parsed alone first, to tell all the bad ones and the key of each.
    for action in required:
        action.required = False
    groups, parser._mutually_exclusive_groups = parser._mutually_exclusive_groups, []
    arguments = ["--headless"]
    for key, value in given.items():
        try:
            if (flag := flags.get(_name(key))) is None:
                if _name(key) in map(_name, reserved):
                    _refuse("it is an option of Locust's, and only the file's own can be given")
                raise ValueError(f"the locustfile has no such option. {suggest(key, flags)}")
            words = _arguments(flag, actions[flag], value)
            parser.parse_args(words)
            arguments += words
        except Exception as error:  # An option's `type` is the file's own code.
            problems.append(Problem(str(error), (*_KEY, key)))
    if problems:
        raise SetupError(*problems)
    parser._mutually_exclusive_groups = groups
    try:
        options: argparse.Namespace = parser.parse_args(arguments)
    except ValueError as error:
        raise SetupError(Problem(str(error), _KEY)) from None
    return options


def _arguments(flag: str, action: argparse.Action, value: str | list[str]) -> list[str]:
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false"):
            _refuse(f"{flag} takes no value, so write true or false, not {value!r}")
        if str(value).lower() == "true":
            return [flag]
        opposite = f"--no-{flag[2:]}"
        return [opposite] if opposite in action.option_strings else []
    values = [value] if isinstance(value, str) else value
    if action.nargs not in (None, argparse.OPTIONAL):
        return [flag, *values]
    if len(values) != 1 and isinstance(action, argparse._StoreAction):
        _refuse(f"{flag} takes one value, not a list")
    # With `=`, a value may start with a dash.
    return [word for each in values for word in ([f"{flag}={each}"] if each else [flag, ""])]


def _missing(action: argparse.Action) -> Problem:
    flag = max(action.option_strings, key=len, default=action.dest)
    return Problem(
        f"the locustfile requires {flag}. Set load.options: {{{_name(flag)}: VALUE}}.", _KEY
    )


def _is_in_environment(action: argparse.Action) -> bool:
    return (getattr(action, "env_var", None) or "") in os.environ


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"{message}.")
