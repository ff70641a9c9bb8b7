"""Collected only if STAGESTORM_GRAFANA_SCHEMA names a folder of Grafana's JSON schemas."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from watching import BOARDS


@cache
def validator(file, definition):
    path = Path(os.environ["STAGESTORM_GRAFANA_SCHEMA"], f"{file}.jsonschema.json")
    definitions = json.loads(path.read_text())["definitions"]
    return Draft7Validator({"$ref": f"#/definitions/{definition}", "definitions": definitions})


def errors_in(board):
    """The board's own schema leaves a panel's options and queries open."""
    parts = [("dashboard", "Dashboard", board)]
    for panel in board["panels"]:
        kind = panel["type"].replace("-", "")
        parts += [("dashboard", "Panel", panel), (kind, "Options", panel["options"])]
        parts += [("prometheus", "Dataquery", target) for target in panel["targets"]]
        if "custom" in (defaults := panel["fieldConfig"]["defaults"]):
            parts.append((kind, "FieldConfig", defaults["custom"]))
    return [
        f"{file} {definition} {error.json_path}: {error.message[:200]}"
        for file, definition, part in parts
        for error in validator(file, definition).iter_errors(part)
    ]


@pytest.mark.parametrize("name", BOARDS)
def test_the_board_is_valid(name):
    assert errors_in(BOARDS[name]) == []


@pytest.mark.parametrize("key", ["refresh", "gridPos", "showLegend", "legendFormat", "lineWidth"])
def test_a_misspelt_key_at_any_depth_would_be_caught(key):
    assert errors_in(json.loads(json.dumps(BOARDS["memory"]).replace(f'"{key}"', f'"{key}x"')))
