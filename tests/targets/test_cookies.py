"""The cookies of one conversation."""

import asyncio

import pytest
from yarl import URL

from stagestorm.targets.client import CookieJar


@pytest.mark.parametrize("cookie", ["s=a/b==", 's="a b"', r's="a\073b"', 's={"a":1}'])
def test_a_cookie_is_sent_as_it_was_set(cookie):
    async def sent():
        cookies, url = CookieJar(), URL("http://127.0.0.1/chat")
        cookies.keep([f"{cookie}; Path=/"], url)
        return cookies.header(url, "")

    assert asyncio.run(sent()) == cookie
