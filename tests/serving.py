"""Writes a target's code and sends it requests in this process, as an actor would."""

import asyncio
import sys
import textwrap
import time
from dataclasses import dataclass

import pytest

from stagestorm.errors import SetupError
from stagestorm.plan.cases import Case
from stagestorm.plan.loader import load_plan
from stagestorm.processes.wire import Request
from stagestorm.targets.base import ServerRoute
from stagestorm.targets.observer import Observer
from stagestorm.worker.baselines import take_baselines
from stagestorm.worker.build import build_target, import_code
from stagestorm.worker.executor import Executor
from stagestorm.worker.grading import Grader

_PRELUDE = (
    "import asyncio, contextlib, re, sys, threading, time; "
    "from stageflow import Pipeline, StageKind as Kind, StageOutput as Out\n"
)


@dataclass
class Served:
    replies: list
    stages: list
    events: list
    hits: dict
    fault_problems: list
    app: object

    @property
    def outcomes(self):
        return [reply.outcome for reply in self.replies]

    @property
    def kinds(self):
        return [reply.detail and reply.detail.kind for reply in self.replies]


async def _unheard(case):
    pass


async def _serve(loaded, code, together, until):
    plan, secrets, replies = loaded.plan, loaded.draft.secrets, []
    observer = Observer(0, secrets)
    cases = [Case.model_validate(case) for case in loaded.draft.cases.raw]

    async def wait_for(condition):
        async with asyncio.timeout(10):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    async with build_target(plan, cases, code, observer, ServerRoute()) as (target, switches):
        baselines = await take_baselines(plan, cases, target, secrets, _unheard)
        grader = Grader(plan, code.get(("check",)), secrets, baselines)
        executor = Executor(plan, cases, target, grader)
        for fault in plan.faults:
            if fault.start_s == 0:
                switches.switch(fault.name, on=True)
                loop = asyncio.get_running_loop()
                loop.call_later(fault.duration_s, switches.switch, fault.name, False)
        for index in range(len(cases)):
            executor.submit(Request(index, index, time.monotonic()), replies.append)
            if not together:
                await wait_for(lambda index=index: len(replies) > index)
        await wait_for(lambda: len(replies) >= len(cases) and until(sys.modules.get("app")))
        observer.end_all()
        switches.all_off()
    return replies, *observer.drain(), switches.new_hits(), switches.bugs.problems


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Writes app.py, and sends each case once, as an actor would: in turn, or `together`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def serve(source, target, cases=("hi",), *, together=False, until=lambda app: True, **more):
        (tmp_path / "app.py").write_text(_PRELUDE + textwrap.dedent(source))
        load = {"phases": [{"rate": "1/s", "duration": "60s"}]}
        loaded = load_plan({"target": target, "cases": cases, "load": load, **more})
        code, problems, unsure = import_code(loaded.plan, [str(tmp_path)])
        if problems or unsure:
            raise SetupError(*problems, *unsure)
        replies, *seen = asyncio.run(_serve(loaded, code, together, until))
        replies.sort(key=lambda reply: reply.id)
        assert [reply.id for reply in replies] == list(range(len(cases)))
        return Served(replies, *seen, sys.modules.get("app"))

    yield serve
    sys.modules.pop("app", None)
