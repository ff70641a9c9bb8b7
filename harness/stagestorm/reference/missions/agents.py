"""The pipelines of agent-001, -002, -004 and -005: Stageflow's agent, with or without a watchdog.

Either way, a job that fails is handed to a person, with a ticket.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput
from stageflow.agent import Agent, AgentConfig, AgentStage
from stageflow.tools import ToolRegistry

from stagestorm.reference.missions import agent_jobs as jobs
from stagestorm.reference.missions.agent_jobs import Job, Payload, Tool
from stagestorm.reference.missions.agent_model import ScriptedModel
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import AgentWatchdog, EscalationStage, WatchedToolRegistry


def build(variant: str = "hardened", think_s: float = 0.002) -> Pipeline:
    """The fragile one has only the agent's own limit on turns."""
    if is_fragile(variant):
        return _pipeline(_agent(ToolRegistry(), think_s))
    agent = _agent(WatchedToolRegistry(), think_s)
    return _pipeline(AgentWatchdog(agent, plan=_plan, on_goal=_on_goal, max_repeats=5))


def build_timed(
    variant: str = "hardened", tool_timeout_s: float = 0.6, timeout_s: float = 1.2
) -> Pipeline:
    """The fragile one stops waiting after `timeout_s`, but does not stop the agent."""
    if is_fragile(variant):
        return _pipeline(_Impatient(_agent(ToolRegistry(), 0.002), timeout_s))
    agent = _agent(WatchedToolRegistry(), 0.002)
    return _pipeline(
        AgentWatchdog(agent, plan=_plan, tool_timeout_s=tool_timeout_s, timeout_s=timeout_s)
    )


def _pipeline(stage: "AgentStage | AgentWatchdog | _Impatient") -> Pipeline:
    attended = EscalationStage(stage, _hand_over, confidence=None)
    return Pipeline().with_stage("agent", attended, "agent")


def _agent(tools: ToolRegistry, think_s: float) -> AgentStage:
    config = AgentConfig(max_turns=60)
    agent = Agent(llm_client=ScriptedModel(think_s), tool_registry=tools, config=config)

    async def consult(job: int, task: str) -> Payload:
        return {"advice": (await agent.run(task)).response}

    for name in (*jobs.STEPS, "tidy"):
        tools.register(Tool(name, partial(jobs.change, name)))
    tools.register(Tool("delegate", consult))
    tools.register(Tool("review", consult))
    tools.register(Tool("progress", jobs.progress))
    tools.register(Tool("status", jobs.pending))
    tools.register(Tool("refresh", jobs.pending))
    tools.register(Tool("lock", jobs.lock))
    return AgentStage(agent)


def _plan(ctx: StageContext) -> list[jobs.Action]:
    return Job.read(ctx.snapshot.input_text).steps


def _on_goal(ctx: StageContext, tool: str, arguments: Mapping[str, Any]) -> bool:
    account = Job.read(ctx.snapshot.input_text).account
    return bool(arguments.get("account", account) == account)


async def _hand_over(ctx: StageContext) -> Payload:
    return {"ticket": f"T{Job.read(ctx.snapshot.input_text).id}"}


class _Impatient:
    def __init__(self, agent: AgentStage, timeout_s: float) -> None:
        self._agent = agent
        self._timeout_s = timeout_s

    async def execute(self, ctx: StageContext) -> StageOutput:
        task = asyncio.create_task(self._agent.execute(ctx))
        # Unlike `wait_for`, `wait` cancels nothing when its time is up.
        done, _ = await asyncio.wait([task], timeout=self._timeout_s)
        return task.result() if done else StageOutput.fail("The agent took too long.")
