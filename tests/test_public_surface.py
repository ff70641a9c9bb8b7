"""What users' programs and plans may rely on. A line of the list is never changed or removed."""

import inspect
import json
from pathlib import Path

import typer

import stagestorm
import stagestorm.plugins
import stagestorm.stages
from stagestorm.cli import app
from stagestorm.outcomes import ExitCode, Outcome
from stagestorm.plan.ready import ready_plans, ready_profiles
from stagestorm.report.metrics.catalogue import Catalogue

LISTED = Path(__file__).with_name("public-surface.txt")
SCHEMA = Path(__file__).parents[1] / "docs" / "plan.schema.json"


def parameters(name, function):
    yield f"python {name}"
    if inspect.isclass(function) and not inspect.isfunction(function.__init__):
        return
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(listed):
        by_place = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        yield f"python {name}({parameter.name}{f' at {position}' if by_place else ''})"


def python_names():
    for module in (stagestorm, stagestorm.stages):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from parameters(path, value)
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if inspect.isfunction(method) and not member.startswith("_"):
                    yield from parameters(f"{path}.{member}", method)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        flags = (flag for option in command.params for flag in option.opts)
        yield from (f"command {name} {flag}" for flag in flags if flag.startswith("-"))


def plan_keys(schema, definitions, path="", inside=()):
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in inside:
            yield from plan_keys(definitions[name], definitions, path, (*inside, name))
        return
    properties = schema.get("properties", {})
    if kind := properties.get("type", {}).get("const"):
        path = f"{path}<{kind}>"
    children = [(f"{path}.{key}".lstrip("."), value) for key, value in properties.items()]
    yield from (f"plan {key}" for key, _ in children)
    children += [(path, other) for key in ("anyOf", "oneOf") for other in schema.get(key, ())]
    children += [(f"{path}.*", schema.get(key)) for key in ("items", "additionalProperties")]
    for key, child in children:
        if isinstance(child, dict):
            yield from plan_keys(child, definitions, key, inside)


def surface():
    schema = json.loads(SCHEMA.read_text())
    return {
        *python_names(),
        *(f"python stagestorm.plugins.{name}" for name in stagestorm.plugins.__all__),
        *commands(),
        *plan_keys(schema, schema["$defs"]),
        *(f"exit {code.value}" for code in ExitCode),
        *(f"outcome {outcome.value}" for outcome in Outcome),
        *(f"metric {family.name} {label}" for family in Catalogue(1) for label in family.labels),
        *(f"metric {family.name}" for family in Catalogue(1)),
        *(f"ready {name}" for name in (*ready_plans(), *ready_profiles())),
    }


def test_nothing_public_has_gone():
    assert sorted(set(LISTED.read_text().splitlines()) - surface()) == []


def test_nothing_became_public_without_being_listed():
    assert sorted(surface() - set(LISTED.read_text().splitlines())) == []
