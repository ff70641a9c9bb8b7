"""A client of an OpenAI-style API, for the missions that route between providers."""

import os
from dataclasses import dataclass

import aiohttp

from stagestorm.reference.json_api import post


def address(variable: str) -> str:
    if not os.environ.get(variable):
        raise ValueError(f"{variable} is not set: name it as the `env` of a dependency.")
    return os.environ[variable].rstrip("/")


@dataclass(frozen=True)
class Provider:
    session: aiohttp.ClientSession
    base_url: str
    model: str = "simulated"

    async def ask(self, context: str, question: str) -> dict[str, str]:
        """The answer's `text`, and the `model` that the server says gave it."""
        messages = [{"role": "system", "content": context}, {"role": "user", "content": question}]
        body = {"model": self.model, "messages": messages}
        reply = await post(self.session, f"{self.base_url}/chat/completions", body)
        return {"text": reply["choices"][0]["message"]["content"], "model": reply["model"]}
