"""A case: one input or a conversation, and what a right answer to it looks like."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stagestorm.plan.as_typed import is_mapping, text_of
from stagestorm.plan.checks import Check
from stagestorm.plan.fields import Model, Name, Number, Text


def _whole_value_by_default(expect: Any) -> Any:
    if not is_mapping(expect):
        return expect if expect is None else {"$": expect}
    for key in ("equals", "contains", "not_contains", "regex", "one_of", "not_empty"):
        if key in expect:
            raise ValueError(
                f"has the check '{key}' where a path belongs. For the whole answer, write "
                f"{{$: {{{key}: …}}}}. For a key of that name, write $.{key}."
            )
    return expect


Checks = Annotated[dict[str, Check], BeforeValidator(_whole_value_by_default)]


class Message(Model):
    """Something that was said before the case begins."""

    role: Text = Field(min_length=1)
    content: Annotated[Text, BeforeValidator(text_of)]


class Turn(Model):
    input: Annotated[Any, BeforeValidator(text_of)]
    outcome: Literal["ok", "blocked", "any"] = "ok"
    expect: Checks = {}
    expect_degraded: Checks | None = None

    @model_validator(mode="before")
    @classmethod
    def _input_alone(cls, data: Any) -> Any:
        if data is None:
            raise ValueError("has no value.")
        items = data if isinstance(data, list) else ()
        if any(isinstance(item, dict) and item.keys() & {"input", "turns"} for item in items):
            raise ValueError(
                "is a list of cases inside the list of cases, so their checks would go unread. "
                "Make them one list. To send a list, put it under input."
            )
        return cls._completed(data) if is_mapping(data) else {"input": data}

    @classmethod
    def _completed(cls, data: dict[str, Any]) -> dict[str, Any]:
        return data


class Case(Turn):
    """With `turns`, its own input, outcome and checks are those of the last turn."""

    turns: list[Turn] = Field(default_factory=list, min_length=1)
    messages: list[Message] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    extensions: dict[str, Any] | None = None
    tags: Annotated[list[Name], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    weight: Number = Field(1.0, gt=0, le=10**12)
    consistent: bool | None = None
    """If None, the plan's own `consistent` applies."""

    @classmethod
    def _completed(cls, data: dict[str, Any]) -> dict[str, Any]:
        if "turns" not in data:
            return data
        if "input" in data:
            raise ValueError("has both input and turns. Make the input the last of the turns.")
        turns = data["turns"]
        last = turns[-1] if isinstance(turns, list) and turns else None
        return {**data, "input": last.get("input") if is_mapping(last) else last}

    @model_validator(mode="after")
    def _agrees_with_its_last_turn(self) -> Self:
        if self.turns:
            last = self.turns[-1]
            twice = [
                *(self.expect.keys() & last.expect.keys()),
                *((self.expect_degraded or {}).keys() & (last.expect_degraded or {}).keys()),
                *(self.model_fields_set & last.model_fields_set & {"outcome"}),
            ]
            if twice:
                raise ValueError(f"and its last turn both give '{twice[0]}'. Keep one.")
        return self

    @property
    def script(self) -> Sequence[Turn]:
        """The turns to send, in order: one, unless it is a conversation."""
        return self._conversation if self.turns else (self,)

    @cached_property
    def _conversation(self) -> list[Turn]:
        *earlier, last = self.turns
        own: dict[str, Any] = {"expect": last.expect | self.expect}
        if "outcome" in self.model_fields_set:
            own["outcome"] = self.outcome
        if self.expect_degraded is not None:
            own["expect_degraded"] = (last.expect_degraded or {}) | self.expect_degraded
        return [*earlier, last.model_copy(update=own)]

    @property
    def expects_answer(self) -> bool:
        """False only if no turn is meant to be answered."""
        return any(turn.outcome != "blocked" for turn in self.script)

    def is_consistent(self, by_default: bool) -> bool:
        """Whether its whole answer must match its baseline."""
        return by_default if self.consistent is None else self.consistent

    def needs_baseline(self, by_default: bool) -> bool:
        return self.is_consistent(by_default) or any(
            check.consistent
            for turn in self.script
            for check in (*turn.expect.values(), *(turn.expect_degraded or {}).values())
        )
