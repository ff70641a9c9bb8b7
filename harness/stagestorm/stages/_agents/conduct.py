"""Judges the tool calls of one run of an agent. Nothing here waits."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stageflow import StageOutput

from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import describe, require

Step = str | tuple[str, Mapping[str, Any]]
"""A tool's name, alone or with arguments that its call must have."""

_HINTS = {
    "plan_lost": "Resume at the next step, or undo the steps that are done.",
    "plan_unfinished": "Do not trust the answer. Resume at the next step, or undo those done.",
    "goal_drift": "Run it again with the goal restated, or give it fewer tools.",
    "goal_unknown": "Make on_goal cope with whatever arguments the model gives.",
    "tool_recursion": "Look for a tool that leads back to itself, or raise max_depth.",
    "tool_loop": "Make the tool's result say what to do instead, or raise max_repeats.",
    "too_many_calls": "Split the task, or raise max_calls.",
    "tool_hung": "The call may have taken effect. Check before repeating it.",
    "agent_timeout": "Check the model's latency, split the task, or raise timeout_s.",
    "tools_unwatched": "Give the Agent a WatchedToolRegistry as its tool_registry.",
}


class ToolCallRecord(NamedTuple):
    tool: str
    arguments: Mapping[str, Any]

    def performs(self, step: "ToolCallRecord") -> bool:
        return self.tool == step.tool and step.arguments.items() <= self.arguments.items()


@dataclass(frozen=True)
class Breach:
    code: str
    error: str
    detail: dict[str, object] = field(default_factory=dict)
    forgiven: bool = False
    """The call is refused and the model is told why, but the run goes on."""


@dataclass(frozen=True)
class Limits:
    reminders: int
    max_depth: int
    max_repeats: int
    max_calls: int


class Conduct:
    """What one run has done. It holds at most `max_calls` entries."""

    def __init__(
        self, limits: Limits, plan: Sequence[Step], on_goal: Callable[[ToolCallRecord], bool] | None
    ) -> None:
        is_list = isinstance(plan, Sequence) and not isinstance(plan, str)
        require(is_list, "plan", plan, "a function that returns a list of steps")
        self.calls = 0
        self._limits = limits
        self._steps = [
            ToolCallRecord(step, {}) if isinstance(step, str) else ToolCallRecord(*step)
            for step in plan
        ]
        self._planned = {step.tool for step in self._steps}
        self._done = 0
        self._underway = False
        """Whether the next step is being made, so that a parallel call would make it twice."""
        self._on_goal = on_goal
        self._strays = 0
        self._last: dict[str, tuple[int, int]] = {}
        """For each distinct call, a hash of its last result and how often in a row it gave that."""

    def before(self, call: ToolCallRecord, within: Sequence[str]) -> Breach | None:
        """`within` is the tools whose calls this one is inside, outermost first."""
        self.calls += 1
        limits, tool = self._limits, call.tool
        if len(within) >= limits.max_depth:
            error = f"Tool calls nested more than {limits.max_depth} deep."
            return Breach("tool_recursion", error, {"chain": [*within, tool]})
        if self.calls > limits.max_calls:
            return Breach("too_many_calls", f"The agent made over {limits.max_calls} tool calls.")
        if self._last.get(_text(call), (0, 0))[1] >= limits.max_repeats:
            error = f"The same call of {tool} gave the same result {limits.max_repeats} times."
            return Breach("tool_loop", error, {"tool": tool})
        try:
            serves_goal = self._on_goal is None or self._on_goal(call)
        except Exception as crash:
            return Breach("goal_unknown", f"on_goal raised {describe(crash)}", {"tool": tool})
        if not serves_goal:
            return self._stray("goal_drift", f"This call of {tool} does not serve the goal.", tool)
        if not within and tool in self._planned and (self._underway or not self._is_next(call)):
            return self._stray("plan_lost", f"This call of {tool} is out of turn.", tool)
        return None

    @contextmanager
    def during(self, call: ToolCallRecord, within: Sequence[str]) -> Iterator[None]:
        is_step = not within and self._is_next(call)
        self._underway |= is_step
        try:
            yield
        finally:
            self._underway &= not is_step

    def after(
        self, call: ToolCallRecord, within: Sequence[str], succeeded: bool, result: object
    ) -> None:
        key, seen = _text(call), hash(_text(result))
        last, times = self._last.get(key, (seen, 0))
        self._last[key] = seen, times + 1 if seen == last else 1
        if succeeded and not within and self._is_next(call):
            self._done += 1
            self._last.clear()  # Whatever came again on the way here was no loop.

    def at_answer(self) -> Breach | None:
        if self._done == len(self._steps):
            return None
        error = f"The agent answered after {self._done} of {len(self._steps)} steps."
        return Breach("plan_unfinished", error)

    def report(self, breach: Breach, **more: object) -> StageOutput:
        progress = {"calls": self.calls, "steps_done": self._done, "steps": len(self._steps)}
        detail = {**progress, **breach.detail, **more}
        return failure(breach.error, code=breach.code, hint=_HINTS[breach.code], **detail)

    def _is_next(self, call: ToolCallRecord) -> bool:
        return self._done < len(self._steps) and call.performs(self._steps[self._done])

    def _stray(self, code: str, error: str, tool: str) -> Breach:
        self._strays += 1
        if self._strays > self._limits.reminders:
            return Breach(code, error, {"tool": tool})
        reminder = f"{error} It was not made."
        if (index := self._done + self._underway) < len(self._steps):
            step = self._steps[index]
            given = f" with {_text(dict(step.arguments))}" if step.arguments else ""
            reminder += f" The next step is {step.tool}{given}."
        return Breach(code, reminder, forgiven=True)


def _text(value: object) -> str:
    """The same for equal values, whatever the order of their keys."""
    try:
        return json.dumps(value, sort_keys=True, default=repr)
    except (TypeError, ValueError):
        return repr(value)
