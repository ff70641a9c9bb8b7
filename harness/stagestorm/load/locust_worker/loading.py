"""Loads a user's locustfile as `locust --headless` would, and refuses one that cannot be run."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import locust
from locust.env import Environment
from locust.util.load_locustfile import load_locustfile

from stagestorm.errors import Problem, SetupError
from stagestorm.inprocess.install import install
from stagestorm.load.locust_worker.options import parse_options
from stagestorm.load.orders import Script
from stagestorm.plan.address import Address
from stagestorm.plan.crosschecks import refusal_of
from stagestorm.plan.traffic import DEFAULT_DURATION_S
from stagestorm.processes.limits import allow_many_open_files
from stagestorm.targets.references import ASSERTS_ARE_OFF, describe
from stagestorm.units import format_s

HTTP_USERS = (locust.HttpUser, locust.FastHttpUser)
_KEY = ("load", "locustfile")


def load(script: Script) -> Environment:
    """With its runner made. Raises SetupError."""
    if sys.flags.optimize:
        raise SetupError(Problem(ASSERTS_ARE_OFF, _KEY))
    os.environ.update(script.env)
    install()
    random.seed(script.seed)
    logging.basicConfig(level=logging.INFO)
    allow_many_open_files()
    try:
        user_classes, shapes = load_locustfile(script.file.path)
        options = parse_options(script.file.options)
        options.num_users = script.file.users or 1
        options.spawn_rate = script.file.spawn_rate or options.num_users
        options.run_time = script.file.duration_s
        options.host = script.host
        environment = Environment(
            user_classes=list(user_classes.values()),
            shape_class=shapes[0] if shapes else None,
            locustfile=Path(script.file.path).name,
            events=locust.events,
            host=script.host,
            parsed_options=options,
        )
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(Problem(f"it does not load: {describe(error)}", _KEY)) from None
    _check(script, environment)
    runner = environment.create_local_runner()
    if not script.rehearsal:
        environment.events.init.fire(environment=environment, runner=runner, web_ui=None)
        _check(script, environment)
    return environment


def _check(script: Script, environment: Environment) -> None:
    if problems := [*_about_length(script, environment), *_about_users(script, environment)]:
        raise SetupError(*(Problem(problem, _KEY) for problem in problems))


def _about_length(script: Script, environment: Environment) -> Iterator[str]:
    if environment.shape_class:
        return
    if not script.file.users:
        yield "it has no shape class, so the plan needs load.users."
    if script.file.duration_s is None and script.needed_s > DEFAULT_DURATION_S:
        yield (
            f"it has no shape class, so it runs for {format_s(DEFAULT_DURATION_S)}, and the plan's "
            "faults or warm-up go on longer. Set load.duration."
        )


def _about_users(script: Script, environment: Environment) -> Iterator[str]:
    if not environment.user_classes:
        yield "it has no User class."
    for user in environment.user_classes:
        host = environment.host or user.host or ""
        if not user.tasks:
            yield f"{user.__name__} has no task."
        if issubclass(user, HTTP_USERS) and not host.lower().startswith(("http://", "https://")):
            yield f"{user.__name__} has no host, or one with no http:// in it. Set load.host."
        name = urlsplit(host if "//" in host else f"//{host}").hostname
        if name and not Address(name, 0).is_allowed(script.allowed_hosts):
            yield f"{user.__name__}'s host {refusal_of(name)}"
