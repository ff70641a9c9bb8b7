"""JSON requests, responses and errors in the shapes that OpenAI's clients expect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from aiohttp import web

_Body = TypeVar("_Body")
_PARAMETER = re.compile(r"at `\$\.(.+)`$|required field `(\w+)`$")


@dataclass
class ApiError(Exception):
    status: int
    message: str
    type: str = "invalid_request_error"
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def response(self) -> web.Response:
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.code}
        response = json_response({"error": error}, self.status)
        response.headers.update(self.headers)
        return response


def json_response(body: object, status: int = 200) -> web.Response:
    content = msgspec.json.encode(body)
    return web.Response(body=content, status=status, content_type="application/json")


async def read_body(request: web.Request, shape: type[_Body]) -> _Body:
    """The request's body, or a 400. Keys that `shape` does not have are ignored."""
    try:
        return msgspec.json.decode(await request.read(), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        named = _PARAMETER.search(str(error))
        param = named[1] or named[2] if named else None
        raise ApiError(400, f"Invalid request body: {error}", param=param) from None
