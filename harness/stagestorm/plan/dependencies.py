"""The `services` and `dependencies` sections of a plan."""

import shlex
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagestorm.plan.address import Address
from stagestorm.plan.fields import Model, Name, PositiveSeconds, Seconds, Text, Whole


def _words(command: Any) -> Any:
    try:
        return shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}.") from None


def _http_path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an HTTP path. Write one like /health.")
    return text


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not the name of an environment variable.")
    return name


Variable = Annotated[str, AfterValidator(_variable)]


class Service(Model):
    """A program that is started before the run and stopped after it."""

    command: Annotated[list[Text], BeforeValidator(_words)] = Field(min_length=1)
    ready: Annotated[str, AfterValidator(_http_path)] | None = None
    env: dict[Variable, Text] = {}
    port: Whole | None = Field(None, ge=1, le=65535)
    timeout_s: PositiveSeconds = 60.0

    @property
    def listens(self) -> bool:
        return self.port is not None or any(
            "{port}" in text for text in (*self.command, *self.env.values())
        )

    @model_validator(mode="after")
    def _ready_needs_a_port(self) -> Self:
        if self.ready and not self.listens:
            raise ValueError("has `ready` but no port. Put {port} in its command, or set `port`.")
        return self


class Simulator(Model):
    api: Literal["openai"]
    latency_s: Seconds = 0.05
    token_delay_s: Seconds = 0.0
    concurrency: Whole = Field(256, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"api": data} if isinstance(data, str) else data


def _address(text: str) -> str:
    Address.parse(text)
    return text


def _templates(env: Any) -> Any:
    return {env: "{url}"} if isinstance(env, str) else env


def _listed(addresses: Any) -> Any:
    return addresses if isinstance(addresses, list) else [addresses]


Location = Annotated[Text, AfterValidator(_address)]


class Dependency(Model):
    """Something that the target calls, reached through a proxy.

    The target finds it through the variables in `env`, or at an address that it `replaces`.
    An upstream with no `env` is found at its own address.
    """

    service: Name | None = None
    simulate: Simulator | None = None
    upstream: Location | None = None
    env: Annotated[dict[Variable, Text], BeforeValidator(_templates)] = {}
    replaces: Annotated[list[Location], BeforeValidator(_listed)] = []

    @property
    def address(self) -> Address | None:
        """None if the run starts the server."""
        return Address.parse(self.upstream) if self.upstream else None

    @property
    def claims(self) -> list[Address]:
        """The addresses in the app's code that must lead to it."""
        own = [self.upstream] if self.upstream and not (self.env or self.replaces) else []
        return [Address.parse(text) for text in (*own, *self.replaces)]

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if [self.service, self.simulate, self.upstream].count(None) != 2:
            raise ValueError("needs exactly one of service, simulate and upstream.")
        return self

    @model_validator(mode="after")
    def _can_be_found(self) -> Self:
        if not (self.env or self.claims):
            raise ValueError(
                "needs `env`, the variable from which the app reads its address, or `replaces`, "
                "the address that is written in the app's code."
            )
        return self


class Direct(TypedDict):
    """The way to the dependencies that meets no fault and is not counted, for a Python check."""

    origins: dict[str, str]
    """By each `host:port` that leads to a proxy, the `scheme://host:port` to call in its place."""
    env: dict[str, str]


def no_dependencies() -> Direct:
    return Direct(origins={}, env={})
