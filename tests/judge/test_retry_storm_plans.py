from pathlib import Path

from ruamel.yaml import YAML

CHAOS = Path(__file__).parents[2] / "chaos"


def test_the_two_plans_differ_only_in_the_variant():
    names = ["retry-storm", "retry-storm-fragile"]
    plans = [YAML(typ="safe").load(CHAOS / f"{name}.yaml") for name in names]
    assert [plan.pop("name") for plan in plans] == names
    assert [plan["target"]["args"].pop("variant") for plan in plans] == ["hardened", "fragile"]
    assert len({plan.pop("description") for plan in plans}) == 2
    assert plans[0] == plans[1]
