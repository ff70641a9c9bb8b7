"""POST /v1/embeddings. Texts that share keywords get vectors that are close."""

import base64
import struct
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from stagestorm.reference.llm_server.capacity import Capacity
from stagestorm.reference.llm_server.wire import ApiError, json_response, read_body
from stagestorm.reference.text import embed, keywords

_MAX_INPUTS = 2048

_Input = str | list[int]


class _EmbeddingsRequest(Struct):
    model: str
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=8192)] | None = None


async def create_embeddings(capacity: Capacity, request: web.Request) -> web.Response:
    body = await read_body(request, _EmbeddingsRequest)
    inputs = _inputs(body)
    async with capacity.slot():
        data = [
            {"object": "embedding", "index": index, "embedding": _embedding(item, body)}
            for index, item in enumerate(inputs)
        ]
    tokens = sum(len(item.split() if isinstance(item, str) else item) for item in inputs)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": body.model, "usage": usage})


def _inputs(body: _EmbeddingsRequest) -> list[_Input]:
    items = [body.input] if isinstance(body.input, str) else body.input
    tokens = [item for item in items if isinstance(item, int)]
    inputs: list[_Input] = [item for item in items if not isinstance(item, int)]
    if tokens and not inputs:
        return [tokens]
    if tokens or not all(inputs) or not 1 <= len(inputs) <= _MAX_INPUTS:
        message = f"`input` must be 1 to {_MAX_INPUTS} strings or token arrays, none empty."
        raise ApiError(400, message, param="input")
    return inputs


def _embedding(item: _Input, body: _EmbeddingsRequest) -> list[float] | str:
    words = keywords(item) if isinstance(item, str) else {str(token) for token in item}
    # The real models' sizes, so that the vectors fit an index that was made for them.
    dimensions = body.dimensions or (3072 if body.model.endswith("3-large") else 1536)
    vector = embed(words, dimensions)
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{dimensions}f", *vector)).decode()
    return vector
