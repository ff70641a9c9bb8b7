from pathlib import Path

import pytest

from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.plan.resolve import parse_override

_SECTIONS = {
    "target": "{function: 'app:answer'}",
    "load": "{phases: [{name: calm, rate: 10/s, duration: 10s}]}",
    "dependencies": "{db: {upstream: 'localhost:5432', env: DB}}",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads plan.yaml: the text, followed by whichever of the usual sections it lacks."""
    monkeypatch.chdir(tmp_path)

    def load(text="", *sets, allow=()):
        rest = [f"{key}: {v}" for key, v in _SECTIONS.items() if f"\n{key}:" not in f"\n{text}"]
        Path("plan.yaml").write_text("\n".join([text, *rest]), encoding="utf-8")
        return load_plan("plan.yaml", list(map(parse_override, sets)), allow)

    return load


@pytest.fixture
def problems(load):
    def problems(*args, **kwargs):
        with pytest.raises(SetupError) as refusal:
            load(*args, **kwargs)
        return [str(problem) for problem in refusal.value.problems]

    return problems
