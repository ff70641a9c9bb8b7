import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from stageflow import StageCancellationRequested, StageOutput, StageStatus
from stageflow.agent import Agent, AgentConfig, AgentStage
from stageflow.testing import create_test_stage_context
from stageflow.tools import ToolOutput, ToolRegistry

from stagestorm.stages import AgentWatchdog, WatchedToolRegistry


class Model:
    """Makes these calls, one a turn, and then answers."""

    def __init__(self, calls):
        self.calls = [(call, {}) if isinstance(call, str) else call for call in calls]
        self.heard = []

    async def chat(self, messages, **_):
        self.heard.append(messages[-1]["content"])
        turn = sum(message["role"] == "assistant" for message in messages)
        if turn == len(self.calls):
            return json.dumps({"final_answer": "Done."})
        name, arguments = self.calls[turn]
        return json.dumps({"tool_calls": [{"name": name, "arguments": arguments}]})


class Bench:
    """Stageflow's agent under a watchdog, with tools that note each call."""

    def __init__(self, calls, tools=None, registry=WatchedToolRegistry, **options):
        self.made, self.model, self.registry = [], Model(calls), registry()
        for name, body in (dict.fromkeys("abc") | (tools or {})).items():
            self._register(name, body)
        config = AgentConfig(max_turns=50)
        self.agent = Agent(llm_client=self.model, tool_registry=self.registry, config=config)
        self.stage = AgentWatchdog(AgentStage(self.agent), **options)

    def _register(self, name, body):
        async def execute(input, ctx):
            self.made.append(name)
            await asyncio.sleep(0)
            return ToolOutput(success=True, data={"result": body and await body(self)})

        tool = SimpleNamespace(name=name, action_type=name, description="", execute=execute)
        self.registry.register(tool)

    def call(self, name):
        return self.registry.execute(SimpleNamespace(type=name, payload={}), {})

    def run(self, ctx):
        async def alone():
            output = await self.stage.execute(ctx)
            assert asyncio.all_tasks() == {asyncio.current_task()}
            return output

        return asyncio.run(alone())


def code(output):
    return output.data.get("code", output.status.value)


async def crash(bench):
    raise ConnectionError("down")


async def hang(bench):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("calls", "made", "ending"),
    [
        ("ab", "ab", "ok"),
        ("cacbc", "cacbc", "ok"),
        ("aab", "ab", "ok"),
        ("a", "a", "plan_unfinished"),
        ("", "", "plan_unfinished"),
        ("bb", "", "plan_lost"),
        ("abab", "ab", "plan_lost"),
    ],
)
def test_steps_are_made_once_and_in_order(ctx, calls, made, ending):
    bench = Bench(calls, plan=lambda ctx: ["a", "b"])
    assert code(bench.run(ctx)) == ending
    assert "".join(bench.made) == made


def test_a_step_can_fix_some_arguments_and_a_reminder_names_it(ctx):
    calls = [("a", {"ids": [2]}), ("a", {"ids": [1], "note": "x"})]
    bench = Bench(calls, plan=lambda ctx: [("a", {"ids": [1]})])
    assert bench.run(ctx).data["response"] == "Done."
    assert bench.made == ["a"]
    assert "The next step is a with" in bench.model.heard[1]


def test_a_step_that_is_called_twice_at_once_is_made_once(ctx):
    async def in_parallel(ctx):
        first, again, other = await asyncio.gather(*map(bench.call, "aac"))
        assert (first.success, again.success, other.success) == (True, False, True)
        assert again.error.endswith("The next step is b.")
        await bench.call("b")

    bench = Bench([])
    bench.stage = AgentWatchdog(in_parallel, plan=lambda ctx: ["a", "b"])
    assert code(bench.run(ctx)) == "ok"
    assert bench.made == ["a", "c", "b"]


def test_a_crashed_step_is_not_done(ctx, sink):
    output = Bench("ab", {"b": crash}, plan=lambda ctx: ["a", "b"]).run(ctx)
    assert output.status is StageStatus.FAIL
    assert output.data["detail"] == {"calls": 2, "steps_done": 1, "steps": 2, "left_running": 0}
    assert sink.values("agent.stopped", "code") == ["plan_unfinished"]


@pytest.mark.parametrize(("reminders", "ending"), [(1, "goal_drift"), (2, "ok")])
def test_a_call_off_the_goal_is_never_made(ctx, reminders, ending):
    bench = Bench("acc", on_goal=lambda ctx, tool, arguments: tool != "c", reminders=reminders)
    assert code(bench.run(ctx)) == ending
    assert bench.made == ["a"]


def test_a_goal_check_that_crashes_stops_the_run(ctx):
    bench = Bench("ab", on_goal=lambda ctx, tool, arguments: arguments["absent"])
    assert code(bench.run(ctx)) == "goal_unknown"
    assert bench.made == []


@pytest.mark.parametrize("through", ["agent", "watchdog", "task"])
def test_recursion_is_trapped(ctx, through):
    async def again(bench):
        if through == "task":
            await asyncio.create_task(bench.call("a"))
        await (bench.agent.run("go") if through == "agent" else bench.stage.execute(ctx))

    bench = Bench("a", {"a": again}, max_depth=3)
    output = bench.run(ctx)
    assert (code(output), output.data["detail"]["chain"]) == ("tool_recursion", ["a"] * 4)
    assert bench.made == ["a"] * 3


def test_a_loop_is_the_same_result_with_no_progress(ctx):
    async def count(bench):
        return len(bench.made)

    assert code((bench := Bench("ab" * 9)).run(ctx)) == "tool_loop"
    assert "".join(bench.made) == "ababab"
    assert code(Bench("a" * 9, {"a": crash}).run(ctx)) == "tool_loop"
    assert code(Bench("a" * 9, {"a": count}).run(ctx)) == "ok"
    assert code(Bench("ca" * 9, plan=lambda ctx: ["a"] * 9).run(ctx)) == "ok"
    assert code(Bench("a" * 9, {"a": count}, max_calls=8).run(ctx)) == "too_many_calls"


async def swallow_and_hang(bench):
    with suppress(asyncio.CancelledError):
        await hang(bench)
    await hang(bench)


async def swallow_and_return(bench):
    with suppress(asyncio.CancelledError):
        await hang(bench)


async def swallow_and_raise(bench):
    await swallow_and_return(bench)
    await crash(bench)


async def shield(bench):
    await asyncio.shield(bench.call("c"))


@pytest.mark.parametrize(
    "tool", [hang, swallow_and_hang, swallow_and_return, swallow_and_raise, shield]
)
def test_a_hung_tool_is_ended_and_nothing_follows_it(ctx, tool):
    bench = Bench("ab", {"a": tool, "c": hang}, tool_timeout_s=0.02, grace_s=0.25)
    output = bench.run(ctx)
    assert (code(output), output.data["detail"]["left_running"]) == ("tool_hung", 0)
    assert "b" not in bench.made
    assert len(bench.model.heard) == 1


def test_a_tool_that_cannot_be_cancelled_is_reported(ctx):
    async def scenario():
        released = asyncio.Event()

        async def immortal(bench):
            while not released.is_set():
                with suppress(asyncio.CancelledError):
                    await released.wait()

        bench = Bench("a", {"a": immortal}, tool_timeout_s=0.01, grace_s=0.02)
        output = await bench.stage.execute(ctx)
        released.set()
        return output

    assert asyncio.run(scenario()).data["detail"]["left_running"] == 1


def test_the_whole_run_has_a_limit(ctx):
    assert code(Bench("a", {"a": hang}, timeout_s=0.02).run(ctx)) == "agent_timeout"


def test_cancelling_the_stage_ends_the_agent(ctx):
    async def scenario():
        began = asyncio.Event()

        async def begin(bench):
            began.set()
            await swallow_and_hang(bench)

        task = asyncio.create_task(Bench("a", {"a": begin}, grace_s=0.25).stage.execute(ctx))
        await began.wait()
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        return task.cancelled(), len(asyncio.all_tasks())

    assert asyncio.run(scenario()) == (True, 1)


def test_a_cancelled_pipeline_makes_no_further_call():
    bench = Bench("ab")
    ctx = create_test_stage_context()
    object.__setattr__(ctx, "_cancellation_probe", lambda: bool(bench.made))
    with pytest.raises(StageCancellationRequested):
        bench.run(ctx)
    assert bench.made == ["a"]


def test_concurrent_runs_are_watched_apart(ctx):
    stage = Bench("ab", plan=lambda ctx: ["a", "b"], reminders=0, max_calls=2).stage

    async def scenario():
        return await asyncio.gather(*(stage.execute(ctx) for _ in range(20)))

    assert {code(output) for output in asyncio.run(scenario())} == {"ok"}


def test_an_unwatched_registry_is_not_taken_for_good_conduct(ctx):
    assert code(Bench("a", registry=ToolRegistry).run(ctx)) == "tools_unwatched"


def test_the_registry_works_with_no_watchdog():
    assert asyncio.run(Bench("ab").agent.run("go")).response == "Done."


def test_the_stages_own_failure_passes_through(ctx, script):
    refusal = StageOutput.fail("no")
    assert asyncio.run(AgentWatchdog(script(refusal)).execute(ctx)) is refusal
    with pytest.raises(KeyError):
        asyncio.run(AgentWatchdog(script(KeyError())).execute(ctx))


@pytest.mark.parametrize(
    "bad", [{"plan": ["a"]}, {"max_depth": 0}, {"timeout_s": float("nan")}, {"reminders": -1}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Bench("", **bad)
