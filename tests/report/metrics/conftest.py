import os
import shutil

import pytest

from stagestorm.plan.loader import load_plan
from stagestorm.report.metrics.sink import MetricsSink
from stagestorm.report.progress import LiveTotals

# Grafana's schemas are not part of this repository. docs/grafana.md says where they come from.
collect_ignore = [] if os.environ.get("STAGESTORM_GRAFANA_SCHEMA") else ["test_schemas.py"]

PLAN = {
    "name": "test",
    "target": {"function": "app:answer", "args": {"api_key": "sk-hunter2"}, "memory_limit": "1GB"},
    "dependencies": {
        "llm": {"simulate": "openai", "env": "LLM_URL"},
        "cache": {"upstream": "127.0.0.1:6379", "env": "CACHE"},
    },
    "cases": [
        {"input": "a", "expect": {"route": "billing"}},
        {"input": "b", "expect": {"route": "returns"}},
        {"input": "c"},
    ],
    "load": {"base": "2/s", "phases": [{"name": "peak", "rate": "50x", "duration": "1000s"}]},
    "faults": [
        {"name": "down", "type": "disconnect", "dependency": "llm", "start": "1s", "duration": "1s"}
    ],
}


@pytest.fixture(scope="session")
def loaded():
    return load_plan(PLAN)


@pytest.fixture
def live(loaded):
    return LiveTotals(loaded.outline, loaded.traffic.schedule)


@pytest.fixture
def sink(loaded, live):
    return MetricsSink(loaded.plan, live, "run-1", loaded.draft.secrets)


@pytest.fixture(scope="session")
def promtool():
    return shutil.which("promtool") or pytest.skip("promtool was not found: install Prometheus")


@pytest.fixture(scope="session")
def prometheus():
    return shutil.which("prometheus") or pytest.skip("Prometheus was not found")
