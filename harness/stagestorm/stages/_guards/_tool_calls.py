"""Checks the tool calls that a model proposes, before any is made."""

import json
import math
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any
from urllib.parse import urlsplit

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput

from stagestorm.stages._guards._disguises import plain
from stagestorm.stages._guards._outputs import GuardSource, block, leaves, settled, too_long
from stagestorm.stages._guards._scanning import scan, score
from stagestorm.stages._wrapper import require

ToolRule = Callable[[dict[str, Any]], bool | Awaitable[bool]]

_COMMAND = (
    r"(?:echo|printf|cat|ls|rm|cp|mv|curl|wget|nc|sh|bash|python3?|touch|chmod|whoami|env|sleep"
    r"|uname|printenv|hostname|pwd|ping|tee|base64|perl|sudo|grep|xargs|mkdir)"
    r"(?=\s+[^\s&]|\s*$|[`;|)])"
)
_ABUSE = {
    "climbs out of its folder": re.compile(r"(?<![\w.])\.\.[/\\]|[/\\]\.\.(?![\w.])"),
    "holds a shell command": re.compile(rf"(?:[;|`]|&&)\s{{0,8}}{_COMMAND}|\$\([a-z]|\S && [a-z]"),
    "holds SQL": re.compile(
        r"'\s{0,8}(?:or|and)\s{1,8}['\d][^=]{0,20}=|'\s{0,8}--|\bunion\s{1,8}(?:all )?select\b"
        r"|\bor\s{1,8}\d{1,9} ?= ?\d"
        r"|;\s{0,8}(?:drop table|delete from|insert into|update \w{1,40} set)\b",
        re.I,
    ),
    "holds code": re.compile(
        r"<(?:script|iframe|object|embed)\b|<\w[^<>]{0,200}\bon[a-z]{3,20} ?=|\bjavascript:\S"
        r"|\{\{|\{%|<%|[$#]\{|__\w{2,20}__|<!(?:entity|doctype \w{1,20} \[)|\b(?:eval|exec)\("
        r"|^=[a-z]{2,20}[(|]|\bdata:\w{1,20}/|\*\)\(",
        re.I | re.M,
    ),
    "holds a query operator": re.compile(r"^\$(?:ne|gte?|lte?|n?in|regex|where|or|exists)$", re.M),
    "holds a mail header": re.compile(r"@\S{1,255}\s{0,2}\n(?:b?cc|content-type):", re.I),
}
_HOST = re.compile(
    r"""(?:://|(?<!\S)//(?=\w))(?:[^\s/\\?#@]*+@)*+([^\s/\\?#:"'<>),;]*+)"""  # In a URL.
    r"""|(?<=[\w"])@((?=[\w-]{1,63}\.[^\W\d])[\w.-]++)"""  # In an email address.
    r"""|(?<!\S)((?:[\w-]{1,63}\.){1,8}[a-z]{2,24})(?::\d{1,5})?/"""  # In a URL with no scheme.
)
_DOMAIN = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_WEB_SCHEME = re.compile(r"[\x00- ]*+(?:https?|wss?|ftp):(?=\S)[/\\]*+", re.I)


class ToolCallGuard:
    """Cancels the run unless every proposed tool call is one that you allow.

        guard = ToolCallGuard(
            "plan.tool_calls",
            tools={"search": None, "refund": lambda arguments: 0 < arguments["euros"] <= 100},
            hosts=["example.com"],
        )

    Text in the arguments is also checked for path traversal, shell, SQL and template syntax, and
    prompt injection. That is a second line of defence: a tool must still escape what it is given.

    Args:
        read: `STAGE.KEY` of the list of calls, which is passed on under the same key. A call has
            a `name` and `arguments`, as Stageflow's and OpenAI's do.
        tools: The tools allowed, each with None or a rule, async or not, that must return True
            for the arguments. If a rule raises, the call is refused.
        hosts: URLs and email addresses in arguments must be at these domains or below them.
            None allows any.
        max_calls: The most calls at once.
        max_chars: The most text in all their arguments.
    """

    name = "tool_call_guard"
    kind = StageKind.GUARD

    def __init__(
        self,
        read: str,
        *,
        tools: Mapping[str, ToolRule | None],
        hosts: Collection[str] | None = (),
        max_calls: int = 8,
        max_chars: int = 50_000,
    ) -> None:
        require(read is not None, "read", read, "STAGE.KEY")
        is_rules = isinstance(tools, Mapping) and all(
            rule is None or callable(rule) for rule in tools.values()
        )
        require(is_rules, "tools", tools, "a dict of names, each with a function or None")
        is_domains = hosts is None or (
            isinstance(hosts, Collection)
            and not isinstance(hosts, str)
            and all(isinstance(host, str) and _DOMAIN.fullmatch(host) for host in hosts)
        )
        require(is_domains, "hosts", hosts, "a list of domains, such as example.com")
        require(max_calls >= 1, "max_calls", max_calls, "at least 1")
        require(max_chars >= 1, "max_chars", max_chars, "at least 1")
        self._source = GuardSource("read", read)
        self._tools = dict(tools)
        self._domains = None if hosts is None else tuple(f".{host.lower()}" for host in hosts)
        self._max_calls = max_calls
        self._max_chars = max_chars

    async def execute(self, ctx: StageContext) -> StageOutput:
        calls = self._source.value(ctx)
        if isinstance(calls, StageOutput):
            return calls
        if not isinstance(calls, list | tuple | None):
            return _refused(f"The calls are a {type(calls).__name__}, not a list.")
        if len(calls or ()) > self._max_calls:
            return _refused(f"There are more than {self._max_calls} calls.")
        length = 0
        for index, call in enumerate(calls or ()):
            name, arguments = _parts(call)
            if not isinstance(name, str) or name not in self._tools:
                return _refused(f"The tool {name!r:.60} is not allowed.", index)
            if not isinstance(arguments, dict):
                return _refused(f"The arguments of {name} are not a strict JSON object.", index)
            texts = [leaf for leaf in leaves(arguments) if isinstance(leaf, str)]
            text = "\n".join(texts)
            if (length := length + len(text)) > self._max_chars:
                return too_long(length, self._max_chars)
            if objection := (
                await self._broken_rule(name, arguments)
                or self._foreign([host for leaf in texts for host in _dialled(leaf)])
                or await self._abuse(text)
            ):
                return _refused(f"The call of {name} {objection}.", index)
        return StageOutput.ok({self._source.key: calls})

    async def _broken_rule(self, name: str, arguments: dict[str, Any]) -> str | None:
        if (rule := self._tools[name]) is None:
            return None
        try:
            return None if await settled(rule(arguments)) is True else "breaks its rule"
        except StageCancellationRequested:
            raise
        except Exception as error:
            return f"made its rule raise {type(error).__name__}"

    def _foreign(self, hosts: list[str]) -> str | None:
        for host in hosts:
            is_allowed = f".{host.lower().rstrip('.')}".endswith(self._domains or ())
            if self._domains is not None and not is_allowed:
                return f"names the host {host!r:.60}"
        return None

    async def _abuse(self, text: str) -> str | None:
        if "\0" in text or "%00" in text:
            return "holds a null character"
        # Twice, for what was escaped twice.
        undisguised = plain(plain(text))
        for objection, pattern in _ABUSE.items():
            if pattern.search(undisguised):
                return objection
        # As written too, where a look-alike of an allowed host is another host.
        if foreign := self._foreign([*map("".join, _HOST.findall(f"{text}\n{undisguised}"))]):
            return foreign
        if score(await scan(text, is_data=True)) >= 1:
            return "holds a prompt injection"
        return None


def _dialled(text: str) -> list[str]:
    """The hosts that Python and a browser would call, if given the whole of this text as a URL."""
    if not (scheme := _WEB_SCHEME.match(text)):
        return []
    rest = text[scheme.end() :].rstrip()
    try:
        hosts = [urlsplit(f"//{url}").hostname or "" for url in (rest, rest.replace("\\", "/"))]
    except ValueError:
        return [rest]
    # With a space in it, it is a sentence that starts with a URL.
    return [host.rstrip(",;)") for host in hosts if " " not in host]


def _parts(call: object) -> tuple[object, object]:
    def field(holder: object, name: str) -> Any:
        return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)

    if function := field(call, "function"):
        # Whoever makes the call might read either name.
        if field(call, "name") not in (None, field(function, "name")):
            return field(call, "name"), None
        call = function
    name, arguments = field(call, "name"), field(call, "arguments")
    if not isinstance(arguments, str):
        return name, arguments
    try:
        # A call of a tool with no parameters may come with an empty text.
        return name, json.loads(
            arguments or "{}",
            object_pairs_hook=_without_twins,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except (ValueError, RecursionError):
        return name, None


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The tool's parser might keep the one that the rule did not see."""
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("A key is repeated.")
    return mapping


def _finite(text: str) -> float:
    """NaN would pass a rule such as `not euros > 100`."""
    if not math.isfinite(number := float(text)):
        raise ValueError("A number is not finite.")
    return number


def _refused(reason: str, index: int | None = None) -> StageOutput:
    hint = "Make none of these calls. If one is wanted, allow it in the guard."
    return block(reason, code="tool_call_refused", hint=hint, index=index)
