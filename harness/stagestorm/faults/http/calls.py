"""What the proxy notes of each call, until it is reported."""

import hashlib
import time

from stagestorm.masking.learned import HeaderWatch
from stagestorm.record.problems import Reason
from stagestorm.record.rows import CallRow


class Call:
    def __init__(self, dependency: str, method: bytes, url: bytes) -> None:
        self.dependency = dependency
        self.method = method.decode()
        self.path = url.partition(b"?")[0].decode(errors="backslashreplace")
        self.status: int | None = None
        self.retry_after_s: float | None = None
        self.fault: str | None = None
        self.digest = hashlib.sha1(b"%s %s\n" % (method, url), usedforsecurity=False)
        """The request's body is added as it arrives."""
        self._arrived_at = time.monotonic()

    @property
    def fingerprint(self) -> int:
        return int.from_bytes(self.digest.digest()[:8], signed=True)

    def row(self) -> CallRow:
        return CallRow(
            self._arrived_at,
            self.dependency,
            self.method,
            self.path,
            self.fingerprint,
            self.status,
            (time.monotonic() - self._arrived_at) * 1000,
            self.retry_after_s,
            self.fault,
        )


class Log:
    def __init__(self) -> None:
        self.unread: set[str] = set()
        self.problems: set[Reason] = set()
        self.credentials = HeaderWatch()
        self._open: set[Call] = set()
        self._rows: list[CallRow] = []

    def begin(self, call: Call) -> None:
        self._open.add(call)

    def end(self, call: Call) -> None:
        if call in self._open:
            self._open.remove(call)
            self._rows.append(call.row())

    def end_all(self) -> None:
        for call in list(self._open):
            self.end(call)

    def take_rows(self) -> list[CallRow]:
        rows, self._rows = self._rows, []
        return rows


class NoLog(Log):
    def begin(self, call: Call) -> None:
        pass
