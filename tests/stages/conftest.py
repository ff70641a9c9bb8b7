import pytest
from stageflow.testing import create_test_stage_context


class Sink:
    def __init__(self):
        self.events = []

    def try_emit(self, *, type, data):
        self.events.append((type, data))

    async def emit(self, *, type, data):
        self.try_emit(type=type, data=data)

    def values(self, name, key):
        return [data[key] for type, data in self.events if type == name]


class Clock:
    """Time that passes only when told to."""

    def __init__(self):
        self.now = 0.0
        self.waits = []

    def __call__(self):
        return self.now

    async def sleep(self, seconds):
        self.waits.append(seconds)
        self.now += seconds


class Script:
    """A stage that raises or returns each step in turn, and then the last for ever."""

    def __init__(self, *steps):
        self.steps = steps
        self.calls = 0

    async def execute(self, ctx):
        step = self.steps[min(self.calls, len(self.steps) - 1)]
        self.calls += 1
        if isinstance(step, Exception):
            raise step
        return await step() if callable(step) else step


@pytest.fixture
def sink():
    return Sink()


@pytest.fixture
def ctx(sink):
    return create_test_stage_context(stage_name="fetch", event_sink=sink)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def script():
    return Script
