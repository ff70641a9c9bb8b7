"""`target.stream`: where a stream of an unusual layout has its text, its error and its end."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from stagestorm.plan.fields import Model, Text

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
