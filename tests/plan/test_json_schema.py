import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from stagestorm.plan.document import parse_yaml
from stagestorm.plan.json_schema import plan_schema
from stagestorm.plan.loader import load_plan
from stagestorm.plan.target import KINDS, ServerKind

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft202012Validator(plan_schema())
LEAST = {"target": {"function": "app:answer"}, "load": "smoke"}


def plans_and_parts_of_plans():
    for path in sorted([*ROOT.glob("chaos/**/*.yaml"), *ROOT.glob("examples/*/*.yaml")]):
        # The schema has a package's own keys only once that package is installed.
        if not path.with_name("pyproject.toml").exists():
            yield pytest.param(path.read_text(), id=str(path.relative_to(ROOT)))
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]):
        for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)):
            if re.match(rf"(#.*\n)*({'|'.join(VALIDATOR.schema['properties'])}):", block):
                yield pytest.param(block, id=f"{page.name}-{number}")


def test_the_published_schema_is_the_current_one():
    """To bring it up to date: stagestorm schema > docs/plan.schema.json"""
    Draft202012Validator.check_schema(plan_schema())
    assert json.loads((ROOT / "docs" / "plan.schema.json").read_text()) == plan_schema()


@pytest.mark.parametrize("text", list(plans_and_parts_of_plans()))
def test_every_plan_that_we_ship_or_show_is_valid(text):
    VALIDATOR.validate(LEAST | parse_yaml(text, None).data)


@pytest.mark.parametrize(
    "part",
    [
        {"tagret": {}},
        {"target": {"function": "app:answer", "timeout": 5}},
        {"load": {"phases": [{"rate": "5/s"}]}},
        {"cases": [{"input": "a", "expect": {"$": {"contians": "a"}}}]},
        {"faults": [{"type": "latency", "dependency": "db", "start": "1s", "duration": "1s"}]},
    ],
)
def test_a_mistake_is_not(part):
    assert not VALIDATOR.is_valid(LEAST | part)


class SocketKind(ServerKind):
    plan_key = "socket"


def test_a_url_alone_is_valid_for_any_kind_of_server(monkeypatch):
    monkeypatch.setitem(KINDS.built_in, "socket", f"{__name__}:SocketKind")
    plan = LEAST | {"target": {"socket": "http://127.0.0.1:9"}}
    assert load_plan(plan).plan.endpoint.address.port == 9
    Draft202012Validator(plan_schema()).validate(plan)
