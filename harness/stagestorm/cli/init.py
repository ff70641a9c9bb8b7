"""`stagestorm init`."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from stagestorm.cli.starter import stage_list, starter_plan
from stagestorm.cli.survey import Survey, survey
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode
from stagestorm.plan.address import Address
from stagestorm.plan.allowed_hosts import allow_host_flags
from stagestorm.plan.draft import search_paths_of
from stagestorm.plan.remote import Http
from stagestorm.record.outbound import listed
from stagestorm.report.text import printable


def init_command(target: str, out: Path | None, allowed_hosts: Sequence[str] = ()) -> int:
    path, target, interrupt = out or Path("plan.yaml"), target.strip(), Interrupt()
    if path.exists():
        raise SetupError(f"{path} exists already. Name another file with --out.")

    async def look() -> Survey:
        with interrupt.cancelling():
            return await survey(target, search_paths_of(path.absolute().parent), allowed_hosts)

    if re.match(r"https?://", target, re.IGNORECASE):
        _check_url(target)
        found = Survey("http")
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


def _check_url(url: str) -> None:
    try:
        Http.model_validate({"url": url})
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
    target: str, path: Path, found: Survey, allowed_hosts: Sequence[str]
) -> Iterator[str]:
    what = "an HTTP service" if found.kind == "http" else f"a {found.kind}"
    yield f"Wrote {path}, for {what}" + (f": {stage_list(found)}." if found.stages else ".")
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
    if found.trouble:
        yield f"Warning: it did not build: {found.trouble}"
    hosts = list(allowed_hosts)
    if found.kind == "http" and not (address := Address.parse(target)).is_allowed(hosts):
        yield f"{address.host} is not this machine. Go on only if it is yours to test."
        hosts.append(address.host)
    plan = shlex.join([str(path), *allow_host_flags(hosts)])
    yield ""
    yield "Next:"
    yield f"  stagestorm check {plan}"
    yield f"  stagestorm run {plan}"
    yield f"  stagestorm run {plan} --load steps"
