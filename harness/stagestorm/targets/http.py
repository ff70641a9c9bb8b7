"""The `http` kind of target: any HTTP service."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stagestorm.errors import Problem
from stagestorm.judge.grammar import Observable
from stagestorm.plan.cases import Case
from stagestorm.plan.fields import Text
from stagestorm.plan.plain_data import lookup, show
from stagestorm.plan.target import ServerKind, StreamKeys
from stagestorm.plan.template import Placeholder, Template, as_text, split, without_replies
from stagestorm.targets.base import (
    Answer,
    Blocked,
    CallResult,
    Failure,
    OpenTarget,
    TargetCall,
    TargetContext,
)
from stagestorm.targets.body import JSON, RequestBody, body_of
from stagestorm.targets.streams.completion import if_completion
from stagestorm.targets.streams.joiner import StreamHistory, StreamJoiner
from stagestorm.units import parse_bytes

if TYPE_CHECKING:
    from stagestorm.targets.client import HttpClient
    from stagestorm.targets.reply import HttpReply

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_KEY = ("target", "http")
_FIX = 'Put {input} in its url, headers or body, as in body: {question: "{input}"}.'

HttpMethod = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"],
    BeforeValidator(lambda word: word.upper() if isinstance(word, str) else word),
]


def _headers(headers: dict[str, str]) -> dict[str, str]:
    names = [name.lower() for name in headers]
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not the name of a header.")
        if names.count(name.lower()) > 1:
            raise ValueError(f"has {name} twice. Join its values with a comma.")
        if name.lower() in ("content-length", "transfer-encoding"):
            raise ValueError(f"has {name}, which is worked out from the body. Leave it out.")
        if _CONTROL.search(value.strip()):
            raise ValueError(f"has a line break or another control character in {name}.")
        if Template(split(value, as_text)).placeholders and name.lower() == "host":
            raise ValueError("has a placeholder in Host. A case cannot choose the server.")
    return {name: value.strip() for name, value in headers.items()}


def _header(headers: dict[str, str], name: str) -> str | None:
    return next((value for key, value in headers.items() if key.lower() == name), None)


class HttpServerKind(ServerKind):
    """What the `http` and `openai` kinds share."""

    headers: Annotated[dict[str, Text], AfterValidator(_headers)] = {}
    max_reply_bytes: Annotated[float, BeforeValidator(lambda size: parse_bytes(str(size)))] = Field(
        32e6, alias="max_reply", gt=0
    )

    def header(self, name: str) -> str | None:
        return _header(self.headers, name)

    @property
    def logs_in(self) -> bool:
        """Whether the plan itself says what the Authorization header is."""
        return self.header("authorization") is not None or self._url_has_login

    @property
    def _url_has_login(self) -> bool:
        return bool(self.address and self.address.login)

    @model_validator(mode="after")
    def _logs_in_once(self) -> Self:
        if self._url_has_login and self.header("authorization") is not None:
            raise ValueError("has both a user in its url and an Authorization header. Keep one.")
        return self


class HttpKind(HttpServerKind):
    plan_key = "http"
    unobservable = {
        **ServerKind.unobservable,
        Observable.BLOCKS: (
            "no reply of an http target counts as blocked. Check a refusal's body under a case's "
            "expect, or bound its status, as in status_403_rate < 5%."
        ),
    }

    method: HttpMethod | None = None
    body: Any = None

    @property
    def placeholders(self) -> list[Placeholder]:
        parts = [part for text in (self.path, *self.headers.values()) for part in split(text, str)]
        if self.body is not None:
            parts += body_of(self.body, self.header("content-type")).template.parts
        return Template(parts).placeholders

    @field_validator("body")
    @classmethod
    def _can_be_filled(cls, body: Any, known: ValidationInfo) -> Any:
        if body is not None and "headers" in known.data:
            body_of(body, _header(known.data["headers"], "content-type"))
        return body

    def problems_with_cases(self, cases: Sequence[Any], generator: str | None) -> Iterator[Problem]:
        """Finds cases that no placeholder would send. One input may just name a fixed request."""
        paths = [placeholder.path for placeholder in self.placeholders]
        roots = {path[0] for path in paths}
        if "messages" in roots:
            return
        if generator and not roots & {"input", "metadata"}:
            yield Problem(f"sends the same request for every case of {generator}. {_FIX}", _KEY)
        if any(isinstance(raw, dict) and raw.get("messages") for raw in cases):
            yield Problem(
                "does not send the earlier `messages` that a case has. Put {messages} in its body, "
                "or make them the case's first turns.",
                _KEY,
            )
        if "input" in roots:
            return
        first_inputs: dict[str, Any] = {}
        for case in map(Case.model_validate, cases):
            sent = show([lookup(case.metadata, p[1:]) for p in paths if p[0] == "metadata"])
            for turn in case.script:
                if (first := first_inputs.setdefault(sent, turn.input)) != turn.input:
                    inputs = " and ".join(show(one)[:60] for one in (first, turn.input))
                    yield Problem(f"sends the same request for the inputs {inputs}. {_FIX}", _KEY)
                    return

    @asynccontextmanager
    async def open(self, context: TargetContext) -> AsyncIterator[OpenTarget]:
        # Imported here, so that loading a plan does not import aiohttp.
        from stagestorm.targets.client import open_client

        async with open_client(self, context.route, self.path) as client:
            yield HttpTarget(self, context.plan.target.stream, client)


class HttpTarget(OpenTarget):
    def __init__(self, settings: HttpKind, keys: StreamKeys, client: "HttpClient") -> None:
        self._client = client
        self._history = StreamHistory(keys)
        self._first_body = self._later_body = None
        if settings.body is not None:
            content_type = settings.header("content-type")
            self._first_body = partial(
                _filled, body_of(without_replies(settings.body), content_type)
            )
            self._later_body = partial(_filled, body_of(settings.body, content_type))
        self._method = settings.method or ("GET" if settings.body is None else "POST")

    async def call(self, call: TargetCall) -> CallResult:
        body = self._later_body if call.follows_a_reply else self._first_body
        return await self._client.send(self._method, call, body, partial(self._read, call))

    async def _read(self, call: TargetCall, reply: "HttpReply") -> CallResult:
        if self._history.keys.join and (framing := await reply.framing()):
            stream = StreamJoiner(self._history, call.due_at, framing())
            await reply.read_into(stream)
            stream.close()
            result = stream.result(call)
            if isinstance(result, Answer) and isinstance(result.output, bytes):
                result.output = result.output.decode(errors="replace")
        else:
            value = await reply.value(call.due_at)
            # With no media type, it may be a reply that is meant to have no body.
            is_empty = value == "" and bool(reply.media_type) and reply.is_streamed_text
            result = if_completion(value, call) or Answer(
                value, is_empty=is_empty and self._history.keys.join
            )
        return Failure(result.stage, result.reason) if isinstance(result, Blocked) else result


def _filled(body: RequestBody, values: Mapping[str, Any]) -> tuple[str, str]:
    template, content_type = body
    match template.parts:
        case [Placeholder() as whole] if not isinstance(whole.value(values), str):
            content_type = JSON
    return template.fill(values), content_type
