"""Loads a user's locustfile as `locust --headless` would, and refuses one that cannot be run."""

import argparse
import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import locust
from locust.argument_parser import get_empty_argument_parser, get_parser, setup_parser_arguments
from locust.env import Environment
from locust.util.load_locustfile import load_locustfile

from stagestorm.errors import Problem, SetupError, suggest
from stagestorm.load.control import LocustfileJob
from stagestorm.outbound.inprocess.install import install
from stagestorm.plan.address import Address, refusal_of
from stagestorm.plan.schedule import DEFAULT_DURATION_S
from stagestorm.processes.limits import allow_many_open_files
from stagestorm.targets.references import ASSERTS_ARE_OFF, describe
from stagestorm.units import format_s

HTTP_USERS = (locust.HttpUser, locust.FastHttpUser)
_KEY = ("load", "locustfile")
_OPTIONS_KEY = ("load", "options")
# Locust's other options are either keys of the plan, or for features that a run does not use.
_TASK_FILTERS = {"--tags", "--exclude-tags"}


def load_environment(job: LocustfileJob) -> Environment:
    """Returns the file's environment, with a local runner. Raises SetupError."""
    if sys.flags.optimize:
        raise SetupError(Problem(ASSERTS_ARE_OFF, _KEY))
    os.environ.update(job.env)
    install()
    random.seed(job.seed)
    logging.basicConfig(level=logging.INFO)
    allow_many_open_files()
    try:
        user_classes, shapes = load_locustfile(job.file.path)
        options = _parse_options(job.file.options)
        options.num_users = job.file.users or 1
        options.spawn_rate = job.file.spawn_rate or options.num_users
        options.run_time = job.file.duration_s
        options.host = job.host
        environment = Environment(
            user_classes=list(user_classes.values()),
            shape_class=shapes[0] if shapes else None,
            locustfile=Path(job.file.path).name,
            events=locust.events,
            host=job.host,
            parsed_options=options,
        )
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(Problem(f"it does not load: {describe(error)}", _KEY)) from None
    _check(job, environment)
    runner = environment.create_local_runner()
    if not job.dry_run:
        environment.events.init.fire(environment=environment, runner=runner, web_ui=None)
        _check(job, environment)
    return environment


def _check(job: LocustfileJob, environment: Environment) -> None:
    if problems := [*_duration_problems(job, environment), *_user_problems(job, environment)]:
        raise SetupError(*(Problem(problem, _KEY) for problem in problems))


def _duration_problems(job: LocustfileJob, environment: Environment) -> Iterator[str]:
    if environment.shape_class:
        return
    if not job.file.users:
        yield "it has no shape class, so the plan needs load.users."
    if job.file.duration_s is None and job.needed_s > DEFAULT_DURATION_S:
        yield (
            f"it has no shape class, so it runs for {format_s(DEFAULT_DURATION_S)}, and the plan's "
            "faults or warm-up go on longer. Set load.duration."
        )


def _user_problems(job: LocustfileJob, environment: Environment) -> Iterator[str]:
    if not environment.user_classes:
        yield "it has no User class."
    for user in environment.user_classes:
        host = environment.host or user.host or ""
        if not user.tasks:
            yield f"{user.__name__} has no task."
        if issubclass(user, HTTP_USERS) and not host.lower().startswith(("http://", "https://")):
            yield f"{user.__name__} has no host, or one with no http:// in it. Set load.host."
        name = urlsplit(host if "//" in host else f"//{host}").hostname
        if name and not Address(name, 0).is_allowed(job.allowed_hosts):
            yield f"{user.__name__}'s host {refusal_of(name)}"


def _parse_options(given: Mapping[str, str | list[str]]) -> argparse.Namespace:
    """Parses `load.options` with the imported locustfile's own parser. Raises SetupError."""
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
    # Each option is parsed alone first, so that every bad one is reported with its key.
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
            problems.append(Problem(str(error), (*_OPTIONS_KEY, key)))
    if problems:
        raise SetupError(*problems)
    parser._mutually_exclusive_groups = groups
    try:
        options: argparse.Namespace = parser.parse_args(arguments)
    except ValueError as error:
        raise SetupError(Problem(str(error), _OPTIONS_KEY)) from None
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
        f"the locustfile requires {flag}. Set load.options: {{{_name(flag)}: VALUE}}.", _OPTIONS_KEY
    )


def _is_in_environment(action: argparse.Action) -> bool:
    return (getattr(action, "env_var", None) or "") in os.environ


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"{message}.")
