"""A plan's `target` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stagestorm.plan.cases import Checks
from stagestorm.plan.fault import MemoryBytes
from stagestorm.plan.fields import Model, PositiveSeconds, Reference, Text, Whole
from stagestorm.plan.remote import Http, OpenAI

TARGET_KINDS = ("pipeline", "function", "http", "openai")

_MARKER_FORMS = (
    "must be an event's name, its whole data or a path into it, as in `finished`, or a mapping of "
    "paths to plain values, as in {state: over}."
)


def _marker(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        raise ValueError(f'is a list to YAML. Write "[{value[0]}]", in quotes.')
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        raise ValueError(_MARKER_FORMS)
    if not (value and isinstance(value, str | dict)):
        raise ValueError(_MARKER_FORMS)
    return value


def _marker_or_false(value: Any) -> Any:
    return value if value is False else _marker(value)


class StreamKeys(Model):
    text: Text | None = Field(None, min_length=1)
    """The path to the text in an event."""
    event: Text | None = Field(None, min_length=1)
    """The name of the events that hold the text."""
    error: Annotated[Any, AfterValidator(_marker)] = None
    end: Annotated[Any, AfterValidator(_marker_or_false)] = None
    """False if a whole stream has no end marker."""
    join: bool = True

    @model_validator(mode="after")
    def _is_read_if_described(self) -> Self:
        if not self.join and (others := sorted(self.model_fields_set - {"join"})):
            raise ValueError(f"has `join: false`, so its `{others[0]}` would have no effect.")
        return self


class Target(Model):
    pipeline: Reference | None = None
    function: Reference | None = None
    http: Http | None = None
    openai: OpenAI | None = None
    args: dict[str, Any] = {}
    interceptors: Reference | None = None
    actors: Whole = Field(2, ge=1, le=256)
    timeout_s: PositiveSeconds = 30.0
    memory_limit: MemoryBytes | None = None
    on_timeout: Literal["cancel", "abandon"] = "cancel"
    event_loop: Literal["uvloop", "asyncio"] = "uvloop"
    degraded_when: Checks = {}
    stream: StreamKeys = StreamKeys()
    reply: Text | None = None
    record_parts: bool = False

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if [self.pipeline, self.function, self.http, self.openai].count(None) < 3:
            raise ValueError(f"needs exactly one of {', '.join(TARGET_KINDS)}.")
        if self.args and (self.http or self.openai):
            raise ValueError("has args, which only a pipeline or a function can take.")
        if self.interceptors and not self.pipeline:
            raise ValueError("has interceptors, which only a pipeline can take.")
        if self.openai and self.stream.model_fields_set:
            raise ValueError("has stream, but an openai target's layout is known. Leave it out.")
        return self
