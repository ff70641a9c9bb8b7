"""The simulated server's routes."""

from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from stagestorm.reference.llm_server.capacity import Capacity
from stagestorm.reference.llm_server.chat import complete_chat
from stagestorm.reference.llm_server.embeddings import create_embeddings
from stagestorm.reference.llm_server.wire import ApiError, json_response

_LARGEST_BODY_BYTES = 32 * 2**20


def make_app(capacity: Capacity) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=_LARGEST_BODY_BYTES)
    app.router.add_get("/health", _health)
    app.router.add_post("/v1/chat/completions", partial(complete_chat, capacity))
    app.router.add_post("/v1/embeddings", partial(create_embeddings, capacity))
    app.router.add_get("/v1/models", _list_models)
    app.router.add_get("/v1/models/{name:.+}", _get_model)
    return app


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return error.response()
    except web.HTTPClientError as error:
        message = f"{error.reason} ({request.method} {request.path})"
        return ApiError(error.status, message).response()


async def _health(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def _list_models(_: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_model("simulated")]})


async def _get_model(request: web.Request) -> web.Response:
    # Every model exists, so that a target runs with the name that it uses in production.
    return json_response(_model(request.match_info["name"]))


def _model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "stagestorm"}
