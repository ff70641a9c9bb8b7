"""Decides which faults apply to a call, and writes the errors that they answer with."""

import json
import math
import random
import re
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import formatdate, parsedate_to_datetime
from http.client import responses
from typing import TYPE_CHECKING
from urllib.parse import unquote

from stagestorm.faults.http.framing import Head
from stagestorm.faults.injector import FaultBugs

if TYPE_CHECKING:
    from stagestorm.faults.http import HttpFault

# As OpenAI names them: the error's type and its code.
_ERRORS = {
    401: ("invalid_request_error", "invalid_api_key"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}


@dataclass(frozen=True)
class Refusal:
    """An error that the proxy answers with, in the format of OpenAI's API."""

    status: int
    retry_after_s: float | None = None
    retry_after_as: str = "seconds"

    def reply(self, fault: str, keep_alive: bool) -> tuple[Head, bytes]:
        reason = responses.get(self.status, "Error")
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind, code = _ERRORS.get(self.status, (general, None))
        message = f"{reason} (the Stagestorm fault {fault})."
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


class FaultRule:
    """A fault during one interval in which it is active."""

    def __init__(self, fault: "HttpFault", dice: random.Random) -> None:
        self.fault = fault
        self.hits: Counter[str] = Counter()
        """By fault. `FaultRules` replaces it with the whole run's."""
        self._dice = dice
        pattern = ".*".join(map(re.escape, unquote(fault.path or "*").rstrip("/").split("*")))
        self._path = re.compile(f"{pattern}(/.*)?", re.DOTALL)

    def matches(self, method: str, path: str) -> bool:
        return self.fault.method in (None, method) and bool(self._path.fullmatch(unquote(path)))

    def picks(self) -> bool:
        """Whether a call that matches falls within the fault's share."""
        return self._dice.random() < self.fault.share

    def hit(self) -> None:
        """Counts a call that the fault has tested. With none, the run is inconclusive."""
        self.hits[self.fault.name] += 1

    def hold_s(self) -> float:
        if hold_s := self.fault.hold_s(self._dice):
            self.hit()
        return hold_s

    def refusal(self, fingerprint: int) -> Refusal | None:
        """Calls with the same method, URL and body have the same fingerprint."""
        if refusal := self.fault.refusal():
            self.hit()
        return refusal


class FaultRules:
    """The active faults, and how many calls each fault has matched and hit in the whole run."""

    def __init__(self, seed: str) -> None:
        self.matched: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.bugs = FaultBugs()
        self._seed = seed
        self._active: dict[str, FaultRule] = {}
        self._dice: dict[str, random.Random] = {}

    def inject(self, fault: "HttpFault") -> None:
        # Each fault has its own generator, so adding another to the plan does not change its draws.
        dice = self._dice.setdefault(fault.name, random.Random(f"{self._seed}:{fault.name}"))
        self._active[fault.name] = rule = fault.rule(dice)
        rule.hits = self.hits
        # Faults that start together may be injected in any order.
        order = sorted(self._active.values(), key=lambda r: (r.fault.start_s, r.fault.name))
        self._active = {rule.fault.name: rule for rule in order}

    def lift(self, name: str) -> None:
        self._active.pop(name, None)

    def picking(self, dependency: str, method: str, path: str) -> list[FaultRule]:
        picked = []
        for name, rule in self._active.items():
            if rule.fault.dependency == dependency and rule.matches(method, path):
                self.matched[name] += 1
                if rule.picks():
                    picked.append(rule)
        return picked
