"""Stops an agent that has gone astray or got stuck, and leaves nothing of it running."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from stageflow import StageContext, StageOutput, StageStatus
from stageflow.tools.base import ToolOutput
from stageflow.tools.registry import ActionProtocol, ToolRegistry

from stagestorm.stages._agents.conduct import Breach, Conduct, Limits, Step, ToolCallRecord
from stagestorm.stages._wrapper import Runner, Wrapper, describe, require

_CANCEL_ROUNDS = 5


class AgentWatchdog(Wrapper):
    """Runs an agent's stage, and fails it if it strays, recurses, loops or hangs.

        tools = WatchedToolRegistry()
        tools.register(Refund())
        agent = AgentStage(Agent(llm_client=model, tool_registry=tools))
        stage = AgentWatchdog(agent, plan=lambda ctx: ["refund"], tool_timeout_s=5)
        pipeline = Pipeline().with_stage("agent", stage)

    A call is judged before it is made. However the run ends, the agent and its tool calls are
    cancelled and waited for.

    Args:
        stage: An `AgentStage`, or any stage that calls its tools through a `WatchedToolRegistry`.
        plan: Gives the steps that must each succeed once, in order, before the agent answers.
            A step is a tool's name, or a name and the arguments that its call must have. Tools
            that are in no step can be called at any time.
        on_goal: Says from the context, a tool's name and its arguments whether the call serves
            the request.
        reminders: How many calls off the plan or the goal are only refused, with the reason.
        max_depth: How deep tool calls may nest, as they do when a tool runs an agent.
        max_repeats: How often one call may give the same result with no step done in between.
        max_calls: The most tool calls in a run, at any depth.
        tool_timeout_s: How long one tool call may take.
        timeout_s: How long the run may take. Keep it below Stageflow's limit for a stage, 30 s.
        grace_s: How long to wait for cancelled work to end.
    """

    def __init__(
        self,
        stage: Runner,
        *,
        plan: Callable[[StageContext], Sequence[Step]] | None = None,
        on_goal: Callable[[StageContext, str, Mapping[str, Any]], bool] | None = None,
        reminders: int = 1,
        max_depth: int = 3,
        max_repeats: int = 3,
        max_calls: int = 100,
        tool_timeout_s: float = 10.0,
        timeout_s: float = 25.0,
        grace_s: float = 1.0,
    ) -> None:
        super().__init__({"agent": stage})
        require(plan is None or callable(plan), "plan", plan, "a function of the context")
        require(on_goal is None or callable(on_goal), "on_goal", on_goal, "a function")
        require(reminders >= 0, "reminders", reminders, "0 or more")
        require(max_depth >= 1, "max_depth", max_depth, "at least 1")
        require(max_repeats >= 1, "max_repeats", max_repeats, "at least 1")
        require(max_calls >= 1, "max_calls", max_calls, "at least 1")
        require(tool_timeout_s > 0, "tool_timeout_s", tool_timeout_s, "above 0")
        require(timeout_s > 0, "timeout_s", timeout_s, "above 0")
        require(grace_s > 0, "grace_s", grace_s, "above 0")
        self._plan = plan
        self._on_goal = on_goal
        self._limits = Limits(reminders, max_depth, max_repeats, max_calls)
        self._tool_timeout_s = tool_timeout_s
        self._timeout_s = timeout_s
        self._grace_s = grace_s

    async def execute(self, ctx: StageContext) -> StageOutput:
        on_goal = self._on_goal
        conduct = Conduct(
            self._limits,
            self._plan(ctx) if self._plan else (),
            (lambda call: on_goal(ctx, *call)) if on_goal else None,
        )
        watch = _Watch(ctx, conduct, self._tool_timeout_s)
        agent = watch.start(self._run("agent", ctx))
        try:
            await asyncio.wait([watch.over], timeout=self._timeout_s)
        finally:
            watch.stop(Breach("agent_timeout", f"No answer in {self._timeout_s:g}s."))
            left_running = await watch.clear(self._grace_s)
        ctx.raise_if_cancelled()
        if (breach := watch.over.result()) is None:
            output = agent.result()
            if output.status is not StageStatus.OK:
                return output
            breach = conduct.at_answer()
            if output.data.get("tool_results") and not conduct.calls:
                breach = Breach("tools_unwatched", "The agent called tools out of sight.")
            if breach is None:
                return output
        ctx.try_emit_event("agent.stopped", {"stage": ctx.stage_name, "code": breach.code})
        return conduct.report(breach, left_running=left_running)


class WatchedToolRegistry(ToolRegistry):
    """A Stageflow `ToolRegistry` whose calls are seen by the `AgentWatchdog` around them.

    It keeps nothing of a run, so agents can share one. Outside a watchdog it is a plain registry.
    """

    async def execute(self, action: ActionProtocol, ctx: dict[str, Any]) -> ToolOutput | None:
        call, watches = ToolCallRecord(action.type, dict(action.payload)), _WATCHES.get()
        # Innermost first, so that a call which a sub-agent's own rules refuse costs no more.
        for watch, within in reversed(watches):
            if reminder := watch.admit(call, within):
                return ToolOutput(success=False, error=reminder)
        with ExitStack() as stack:
            for watch, within in watches:
                stack.enter_context(watch.making(call, within))
            stack.callback(_WATCHES.set, watches)
            _WATCHES.set(tuple((watch, (*within, call.tool)) for watch, within in watches))
            try:
                output = await super().execute(action, ctx)
            except Exception as error:
                for watch, within in watches:
                    watch.returned(call, within, False, describe(error))
                raise
        succeeded, result = (output.success, (output.data, output.error)) if output else (False, ())
        for watch, within in watches:
            watch.returned(call, within, succeeded, result)
        return output


class _Watch:
    """One run: its tasks, and how it ended."""

    def __init__(self, ctx: StageContext, conduct: Conduct, tool_timeout_s: float) -> None:
        self.over: asyncio.Future[Breach | None] = asyncio.get_running_loop().create_future()
        self._ctx = ctx
        self._conduct = conduct
        self._tool_timeout_s = tool_timeout_s
        self._tasks: list[asyncio.Task[Any]] = []
        """The agent's, and that of each call in progress."""

    def start(self, agent: Coroutine[Any, Any, StageOutput]) -> asyncio.Task[StageOutput]:
        context = copy_context()
        context.run(_WATCHES.set, (*_WATCHES.get(), (self, ())))
        task = asyncio.create_task(agent, context=context)
        task.add_done_callback(self._agent_ended)
        self._tasks.append(task)
        return task

    def _agent_ended(self, task: asyncio.Task[StageOutput]) -> None:
        if not task.cancelled():
            task.exception()  # After a breach nobody else reads it, and asyncio would log that.
        self.stop(None)

    def stop(self, breach: Breach | None) -> None:
        if not self.over.done():
            self.over.set_result(breach)

    def admit(self, call: ToolCallRecord, within: Sequence[str]) -> str | None:
        """Why the call is refused, if it is. Unwinds the caller if the run is over."""
        if self._ctx.is_cancelled:
            self.stop(None)
        self._unwind_if_over()
        if (breach := self._conduct.before(call, within)) is None:
            return None
        if not breach.forgiven:
            self.stop(breach)
        self._unwind_if_over()
        return breach.error

    def returned(
        self, call: ToolCallRecord, within: Sequence[str], succeeded: bool, result: object
    ) -> None:
        self._conduct.after(call, within, succeeded, result)
        self._unwind_if_over()

    def _unwind_if_over(self) -> None:
        # Stageflow's Agent shows any Exception from a tool to the model, and goes on.
        if self.over.done():
            raise asyncio.CancelledError

    @contextmanager
    def making(self, call: ToolCallRecord, within: Sequence[str]) -> Iterator[None]:
        task, tool, limit_s = asyncio.current_task(), call.tool, self._tool_timeout_s
        assert task
        hung = Breach("tool_hung", f"{tool} gave no result in {limit_s:g}s.", {"tool": tool})
        timer = asyncio.get_running_loop().call_later(limit_s, self.stop, hung)
        self._tasks.append(task)
        try:
            with self._conduct.during(call, within):
                yield
        finally:
            timer.cancel()
            self._tasks.remove(task)

    async def clear(self, grace_s: float) -> int:
        """Cancels the run's tasks, again if they swallow it. Returns how many are left."""
        left = {task for task in self._tasks if not task.done()}
        interruption = None
        for _ in range(_CANCEL_ROUNDS):
            if not left:
                break
            for task in left:
                task.cancel()
            try:
                await asyncio.wait(left, timeout=grace_s / _CANCEL_ROUNDS)
            except asyncio.CancelledError as error:
                interruption = error
            left = {task for task in left if not task.done()}
        if interruption:
            raise interruption
        return len(left)


_WATCHES: ContextVar[tuple[tuple[_Watch, tuple[str, ...]], ...]] = ContextVar(
    "stagestorm_watches", default=()
)
"""Each watchdog around this code, outermost first, with the tool calls entered since it began."""
