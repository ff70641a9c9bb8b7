import asyncio
from types import SimpleNamespace

import pytest

from stagestorm.engine.environment import Environment
from stagestorm.engine.remote_node import NodeLost
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.record.fault_problems import CallsUnseen, DependencyUnused, NoCall

FAULT = SimpleNamespace(name="cut")


def injector(*answers):
    """An environment whose nodes each give one of these answers to any call."""

    def node(answer):
        async def call(*_):
            if isinstance(answer, Exception):
                raise answer
            return answer

        lost = str(answer) if isinstance(answer, NodeLost) else None
        return SimpleNamespace(check_effect=call, set_fault=call, lost=lost)

    environment = Environment.__new__(Environment)
    environment.here, *environment._remote = map(node, answers)
    return environment


def test_a_fault_tested_nothing_only_if_that_is_so_on_every_node_that_can_tell():
    assert asyncio.run(injector(["idle"], []).check_effect(FAULT)) == []
    reasons = asyncio.run(injector(["idle"], ["idle"], NodeLost("gone")).check_effect(FAULT))
    assert reasons == ["idle", "gone"]


def test_a_fault_that_one_node_could_not_inject_has_failed():
    with pytest.raises(FaultError, match="On node-1: no proxy"):
        asyncio.run(injector(None, SetupError("On node-1: no proxy")).inject(FAULT))


def test_the_node_that_came_nearest_to_a_call_speaks_for_all():
    unused, idle = DependencyUnused("cut", "db"), NoCall("cut", "db")
    unseen = CallsUnseen("cut", "db", ("db",))
    assert asyncio.run(injector([unused], [idle]).check_effect(FAULT)) == [idle]
    assert asyncio.run(injector([idle], [unseen], [unused]).check_effect(FAULT)) == [unseen]
