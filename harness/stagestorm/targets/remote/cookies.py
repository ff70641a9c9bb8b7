"""The cookies of one conversation."""

from collections.abc import Sequence

import aiohttp
from yarl import URL


class Cookies:
    def __init__(self) -> None:
        # `unsafe` lets a server that is named by its IP address set them.
        self._jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)

    def header(self, url: URL, stated: str) -> str:
        """`stated` is the plan's own header. A cookie that the server set replaces its namesake."""
        kept = self._jar.filter_cookies(_as_secure(url))
        pairs = (pair.strip() for pair in stated.split(";"))
        own = [pair for pair in pairs if pair and pair.partition("=")[0] not in kept]
        # A browser sends a value as it was set. The filter gives it with its quotes undone.
        as_set = {(one.key, one.value): one.coded_value for one in self._jar}
        sent = (f"{name}={as_set.get((name, one.value), one.value)}" for name, one in kept.items())
        return "; ".join([*own, *sent])

    def keep(self, set_cookie_headers: Sequence[str], url: URL) -> None:
        self._jar.update_cookies_from_headers(set_cookie_headers, _as_secure(url))


def _as_secure(url: URL) -> URL:
    """A server that is tested without its TLS front end still sets `Secure`."""
    return url.with_scheme("https")
