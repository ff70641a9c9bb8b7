"""Opens an `http` or `openai` target."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stagestorm.plan.model import Target as TargetSettings
from stagestorm.targets.base import Route, Target
from stagestorm.targets.remote.chat import ChatTarget, chat_headers, chat_path
from stagestorm.targets.remote.client import open_client
from stagestorm.targets.remote.http import HttpTarget

__all__ = ["open_remote"]


@asynccontextmanager
async def open_remote(settings: TargetSettings, route: Route) -> AsyncIterator[Target]:
    """Raises SetupError. Nothing is sent until the first call."""
    if http := settings.http:
        async with open_client(http, route, http.path) as client:
            yield HttpTarget(http, settings.stream, client)
    else:
        chat = settings.openai
        assert chat
        async with open_client(chat, route, chat_path(chat), chat_headers(chat)) as client:
            yield ChatTarget(chat, client)
