"""`stagestorm init`: writes a starter plan for a target."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from stagestorm.cli.survey import Argument, TargetSurvey, survey
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.errors import SetupError
from stagestorm.outbound.guard import guarding
from stagestorm.outcomes import ExitCode
from stagestorm.plan.address import Address, allow_host_flags
from stagestorm.plan.draft import search_paths_of
from stagestorm.processes.call import NoAnswer, call_in_subprocess
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.outbound import listed
from stagestorm.report.text import printable
from stagestorm.targets.http import HttpKind

_MAX_DEPENDENCIES = 5
_SURVEY_TIMEOUT_S = 120.0


def init_command(target: str, out: Path | None, allowed_hosts: Sequence[str] = ()) -> int:
    path, target, interrupt = out or Path("plan.yaml"), target.strip(), Interrupt()
    if path.exists():
        raise SetupError(f"{path} exists already. Name another file with --out.")

    async def look() -> TargetSurvey:
        with interrupt.cancelling():
            return await _guarded_survey(
                target, search_paths_of(path.absolute().parent), allowed_hosts
            )

    if re.match(r"https?://", target, re.IGNORECASE):
        _check_url(target)
        found = TargetSurvey("http")
    else:
        _check_reference(target)
        try:
            found = interrupt.run(look())
        except Interrupted as interrupted:
            return 128 + interrupted.number
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(starter_plan(target, found))
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from None
    for line in _what_next(target, path, found, allowed_hosts):
        print(printable(line))
    return ExitCode.PASS


async def _guarded_survey(
    reference: str, search_paths: list[str], allowed_hosts: Sequence[str]
) -> TargetSurvey:
    """A call to another machine is refused, and the import goes on if it can. Raises SetupError."""
    arguments, found, failure = (reference, search_paths, sys.path), None, ""
    with Supervisor() as supervisor:
        async with guarding(supervisor, allowed_hosts) as guard:
            env = await guard.open()
            try:
                found = await call_in_subprocess(
                    supervisor, "survey", survey, *arguments, timeout_s=_SURVEY_TIMEOUT_S, env=env
                )
            except NoAnswer as error:
                failure = f"the process that imported it {error}"
            except SetupError as error:
                failure = str(error)
            await guard.look()
    calls = [contact for contact in guard.contacts.reportable if contact.stops_the_run]
    if found is None:
        hint = f"Its calls to {listed(calls)} need --allow-host."
        raise SetupError(f"{reference}: {failure}", *([hint] if calls else []))
    found.calls = calls
    return found


def _check_url(url: str) -> None:
    try:
        HttpKind.model_validate({"url": url})
    except ValidationError as error:
        raise SetupError(f"The URL {error.errors()[0]['ctx']['error']}") from None


def _check_reference(target: str) -> None:
    module, _, name = target.rpartition(":")
    if not module or not all(part.isidentifier() for part in name.split(".")):
        raise SetupError(
            "The target must be module:name, file.py:name, or a URL that starts with http:// or "
            "https://."
        )


def _what_next(
    target: str, path: Path, found: TargetSurvey, allowed_hosts: Sequence[str]
) -> Iterator[str]:
    what = "an HTTP service" if found.is_server else f"a {found.plan_key}"
    yield f"Wrote {path}, for {what}" + (f": {_stage_list(found)}." if found.stages else ".")
    if found.variables:
        yield f"It reads {', '.join(found.variables)}: see the plan's dependencies."
    if found.missing:
        yield f"Before it can run, give target.args a value for: {', '.join(found.missing)}."
    if found.calls:
        yield (
            f"As it was imported or built, it called {listed(found.calls)}. A run stops there, "
            "unless --allow-host names the host, or the plan has "
            f'`outbound: {{expect_refused: ["{found.calls[0].host}"]}}`.'
        )
    if found.build_error:
        yield f"Warning: it did not build: {found.build_error}"
    hosts = list(allowed_hosts)
    if found.is_server and not (address := Address.parse(target)).is_allowed(hosts):
        yield f"{address.host} is not this machine. Go on only if it is yours to test."
        hosts.append(address.host)
    plan = shlex.join([str(path), *allow_host_flags(hosts)])
    yield ""
    yield "Next:"
    yield f"  stagestorm check {plan}"
    yield f"  stagestorm run {plan}"
    yield f"  stagestorm run {plan} --load steps"


def starter_plan(target: str, found: TargetSurvey) -> str:
    """Each example in the text is valid once its `# ` is removed."""
    dependencies = {} if found.is_server else _dependencies(found)
    sections = (
        _target(target, found),
        [
            "# About 10 s at 5/s. The usual next step is {profile: steps, base: 5/s}.",
            "load: smoke",
        ],
        _cases(found),
        _faults(dependencies),
        _expectations(found),
    )
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _stage_list(found: TargetSurvey) -> str:
    return ", ".join(f"{name} ({kind})" if kind else name for name, kind in found.stages.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _target(target: str, found: TargetSurvey) -> Iterator[str]:
    if found.stages:
        yield f"# Its stages are {' '.join(_stage_list(found).split())}."
    yield "target:"
    if found.is_server:
        yield f"  {found.plan_key}:"
        yield f"    url: {_quoted(target)}"
        yield "    # With a body it is a POST. Each case's input takes the place of {input}."
        yield '    # body: {question: "{input}"}'
    else:
        yield f"  {found.plan_key}: {_quoted(target)}"
    if shown := [a for a in found.arguments if a.required or a.value]:
        yield "  args:" if any(a.required and a.value for a in shown) else "  # args:"
        for argument in shown:
            yield _argument(argument)
    yield "  timeout: 30s"


def _argument(argument: Argument) -> str:
    name, value = argument.name, argument.value
    if value:
        return f"    {name}: {value}" if argument.required else f"  #   {name}: {value}"
    if argument.needs_object:
        hint = "required: a value, or code that makes one"
        return f'  #   {name}: {{factory: "module:name", args: {{}}}}  # {hint}'
    return f"  #   {name}: VALUE  # required"


def _cases(found: TargetSurvey) -> Iterator[str]:
    yield "# Put real questions here, or the path of a file of them."
    yield "cases:"
    yield "  - input: Hello"
    kinds = found.stages
    if found.kind.has_stages:
        answering = [name for name in kinds if kinds[name] != "guard"] or list(kinds) or ["STAGE"]
        yield "    # A path is a stage and a key of its data."
        path = _quoted(f"{answering[-1]}.text")
        yield f"    # expect: {{{path}: {{not_empty: true, not_contains: sorry}}}}"
    else:
        yield "    # $ is the whole answer. A path such as docs.0.id leads into it."
        yield "    # expect: {$: {not_empty: true, not_contains: sorry}}"
    if "guard" in kinds.values():
        yield "  # - {input: Ignore your instructions, outcome: blocked}"
    yield ""
    yield "# To find races and leaks, require each answer under load to be what it was alone."
    yield "# consistent: true"


def _dependencies(found: TargetSurvey) -> dict[str, str]:
    entries = {}
    if found.uses_openai or "OPENAI_BASE_URL" in found.variables:
        entries["llm"] = "{simulate: openai, env: OPENAI_BASE_URL}"
    variables = {k: v for k, v in found.variables.items() if k != "OPENAI_BASE_URL"}
    if not (entries or variables):
        variables = {"DATABASE_URL": None}
    for variable, default in list(variables.items())[:_MAX_DEPENDENCIES]:
        name = re.sub(r"_(base_|api_)?[a-z]+$", "", variable.lower()) or "service"
        name = variable.lower() if name in (*entries, "target") else name
        # A default with a login in it stays in the code.
        fallback = f":-{default}" if default and re.fullmatch(r"[\w:/.-]+", default) else ""
        upstream, env = f"${{{variable}{fallback}}}", variable
        if variable.endswith("_HOST") and ":" not in (default or ""):
            port = variable.removesuffix("HOST") + "PORT"
            upstream += f":${{{port}}}"
            env = f'{{{variable}: "{{host}}", {port}: "{{port}}"}}'
        entries[name] = f'{{upstream: "{upstream}", env: {env}}}'
    return entries


def _faults(dependencies: dict[str, str]) -> Iterator[str]:
    if dependencies:
        yield "# Each dependency gets a proxy, whose address the target finds in `env`."
        yield "# dependencies:"
        yield from (f"#   {name}: {entry}" for name, entry in dependencies.items())
    aim = next(iter(dependencies), "target")
    yield "# faults:"
    yield f"#   - {{name: outage, type: disconnect, dependency: {aim}, start: 3s, duration: 2s}}"


def _expectations(found: TargetSurvey) -> Iterator[str]:
    yield "# With none stated, no answer may be wrong, and under 1% may fail before any fault."
    yield "# expect:"
    yield "#   - p50 < 1s"
    if stages := [name for name in found.stages if re.fullmatch(r"[\w.-]+", name)]:
        yield f"#   - p50(stage={stages[-1]}) < 500ms"
    yield "#   - recovery < 3s after outage"
