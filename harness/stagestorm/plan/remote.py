"""Targets that are servers: `http` and `openai`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stagestorm.plan.address import Address
from stagestorm.plan.body import body_of
from stagestorm.plan.dependencies import Simulator
from stagestorm.plan.fields import Model, Name, Text
from stagestorm.plan.template import Placeholder, Template, as_text, json_parts, split
from stagestorm.units import parse_bytes

TARGET = "target"
"""The name under which a fault aims at such a server, as in `dependency: target`."""

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_SET_ELSEWHERE = {
    "model": "Set it beside params.",
    "stream": "Set it beside params.",
    "messages": "They come from `system` and from each case.",
}


def _url(text: str) -> str:
    text = text.strip()
    if not text.startswith("/"):
        if not (origin := re.match(r"https?://[^/?#]*", text, re.IGNORECASE)):
            raise ValueError("must start with http:// or https://, or with / if it is a path.")
        if "{" in origin[0]:
            raise ValueError(
                "has a placeholder before its path. A case cannot choose the server: put "
                "placeholders after the first /."
            )
        Address.parse(text)
    if Template(split(text.partition("#")[2], as_text)).placeholders:
        raise ValueError("has a placeholder after #, which is never sent. Write # as %23.")
    Template(split(text, as_text))
    return text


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


def _params(params: dict[str, Any]) -> dict[str, Any]:
    for key, hint in _SET_ELSEWHERE.items():
        if key in params:
            raise ValueError(f"cannot set {key}. {hint}")
    if params.get("n") not in (None, 1):
        raise ValueError("asks for several choices, but only one is checked. Leave n out.")
    Template(json_parts(params))
    return params


def _with_placeholders(text: str) -> str:
    Template(split(text, as_text))
    return text


def _key_variable(name: str) -> str:
    """The value is not quoted back, since the likeliest slip is to give the key itself."""
    if not name.isidentifier():
        raise ValueError("must be the name of an environment variable, not the key itself.")
    return name


Url = Annotated[Text, AfterValidator(_url)]
Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"],
    BeforeValidator(lambda word: word.upper() if isinstance(word, str) else word),
]


class Endpoint(Model):
    """Where a server is. With `service`, `url` is only a path on that service of the plan."""

    url: Url | None = None
    service: Name | None = None

    @property
    def location(self) -> str | None:
        """`url`, however the plan spells that key."""
        return self.url

    @property
    def simulator(self) -> Simulator | None:
        return None

    @property
    def address(self) -> Address | None:
        """None if the run starts the server."""
        return None if self.service or not self.location else Address.parse(self.location)

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, data: Any) -> Any:
        return {"url": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _is_one_server(self) -> Self:
        url = self.location
        if self.simulator:
            if url or self.service:
                raise ValueError("has `simulate`, so it takes neither `url` nor `service`.")
        elif self.service:
            if url and not url.startswith("/"):
                raise ValueError("has `service`, so its url is only a path, like /v1.")
        elif not url:
            raise ValueError("needs a `url`, or the name of a `service` that the plan starts.")
        elif url.startswith("/"):
            raise ValueError("has only a path as its url. Add the server, or name a `service`.")
        return self


class Server(Endpoint):
    """What the two kinds share."""

    headers: Annotated[dict[str, Text], AfterValidator(_headers)] = {}
    max_reply_bytes: Annotated[float, BeforeValidator(lambda size: parse_bytes(str(size)))] = Field(
        32e6, alias="max_reply", gt=0
    )

    @property
    def path(self) -> str:
        """The path and query of the URL, with their placeholders."""
        after = self.address.after if self.address else self.location or ""
        return "/" + after.partition("#")[0].removeprefix("/")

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


class Http(Server):
    method: Method | None = None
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


class OpenAI(Server):
    base_url: Url | None = None
    simulate: Simulator | None = None
    model: Annotated[Text, AfterValidator(_with_placeholders)] | None = None
    stream: bool = True
    system: Annotated[Text, AfterValidator(_with_placeholders)] | None = None
    params: Annotated[dict[str, Any], AfterValidator(_params)] = {}
    api_key_env: Annotated[str, AfterValidator(_key_variable)] | None = None

    @property
    def location(self) -> str | None:
        return self.url or self.base_url

    @property
    def simulator(self) -> Simulator | None:
        return self.simulate

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, data: Any) -> Any:
        if isinstance(data, dict) and "api_key" in data:
            raise ValueError(
                "has api_key, but the key comes only from the environment. Set OPENAI_API_KEY, "
                "or name another variable with api_key_env."
            )
        return data

    @model_validator(mode="after")
    def _says_each_thing_once(self) -> Self:
        if self.url and self.base_url:
            raise ValueError("has both url and base_url, which mean the same. Keep one.")
        if self.api_key_env and self.logs_in:
            raise ValueError("has api_key_env, but its url or headers log in too. Keep one.")
        return self
