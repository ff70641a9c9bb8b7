"""The replies that the proxy makes up, and Retry-After both written and read."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import formatdate, parsedate_to_datetime
from http.client import responses

from stagestorm.faults.http.framing import Head

# As OpenAI names them: the error's type and its code.
_ERRORS = {
    401: ("invalid_request_error", "invalid_api_key"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}


@dataclass(frozen=True)
class Refusal:
    fault: str
    status: int
    retry_after_s: float | None
    retry_after_as: str = "seconds"

    def reply(self, keep_alive: bool) -> tuple[Head, bytes]:
        reason = responses.get(self.status, "Error")
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind, code = _ERRORS.get(self.status, (general, None))
        message = f"{reason} (the Stagestorm fault {self.fault})."
        error = {"message": message, "type": kind, "param": None, "code": code}
        body = json.dumps({"error": error}).encode()
        lines = [
            f"HTTP/1.1 {self.status} {reason}",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
            f"Connection: {'keep-alive' if keep_alive else 'close'}",
        ]
        if retry_after := self._retry_after():
            lines.append(f"Retry-After: {retry_after}")
        return Head("\r\n".join([*lines, "\r\n"]).encode()), body

    def _retry_after(self) -> str | None:
        """Rounded up, so that a client that obeys is never early."""
        if self.retry_after_as == "malformed":
            return "soon"
        if self.retry_after_s is None:
            return None
        if self.retry_after_as == "date":
            return formatdate(math.ceil(time.time() + self.retry_after_s), usegmt=True)
        return str(math.ceil(self.retry_after_s))


def asked_wait_s(reply: Head) -> float | None:
    """Clients of OpenAI and Azure obey the finer `retry-after-ms` where there is one."""
    for name, unit_s in ((b"retry-after-ms", 0.001), (b"retry-after", 1.0)):
        if reply[name].replace(b".", b"", 1).isdigit():
            return float(reply[name]) * unit_s
    if b"retry-after" in reply:
        with suppress(ValueError, OverflowError):
            date = parsedate_to_datetime(reply[b"retry-after"].decode())
            return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return None
