"""Decides which faults a call meets."""

import random
import re
import time
from collections import Counter, OrderedDict
from urllib.parse import unquote

from stagestorm.faults.http.limiters import limiter_for
from stagestorm.faults.http.refusals import Refusal
from stagestorm.plan.faults.http import FailFirst, HttpDelay, HttpFault, HttpStatus, RateLimit

_MAX_CALLS_REMEMBERED = 200_000


class Rule:
    """One spell of a fault."""

    def __init__(self, fault: HttpFault, dice: random.Random, hits: Counter[str]) -> None:
        self.fault = fault
        self._dice = dice
        self._hits = hits
        self._began_at = time.monotonic()
        self._limiter = limiter_for(fault) if isinstance(fault, RateLimit) else None
        self._failures: OrderedDict[int, int] = OrderedDict()
        pattern = ".*".join(map(re.escape, unquote(fault.path or "*").rstrip("/").split("*")))
        self._path = re.compile(f"{pattern}(/.*)?", re.DOTALL)

    def matches(self, method: str, path: str) -> bool:
        return self.fault.method in (None, method) and bool(self._path.fullmatch(unquote(path)))

    def picks(self) -> bool:
        # The share of `fail_first` is one of calls, not of attempts, so it is drawn later.
        return isinstance(self.fault, FailFirst) or self._draw()

    def hit(self) -> None:
        self._hits[self.fault.name] += 1

    def delay_s(self) -> float:
        if not isinstance(fault := self.fault, HttpDelay):
            return 0.0
        self.hit()
        return max(1e-6, fault.delay_s + fault.jitter_s * (2 * self._dice.random() - 1))

    def refusal(self, fingerprint: int) -> Refusal | None:
        fault = self.fault
        if self._limiter:
            # To keep under a limit is to pass its test, so a call that it admits counts too.
            self.hit()
            wait_s = self._limiter.admit(time.monotonic() - self._began_at)
            return Refusal(fault.name, 429, wait_s) if wait_s else None
        if isinstance(fault, HttpStatus) or (
            isinstance(fault, FailFirst) and self._fails(fingerprint, fault.attempts)
        ):
            self.hit()
            return Refusal(fault.name, fault.status, fault.retry_after_s, fault.retry_after_as)
        return None

    def _draw(self) -> bool:
        return self._dice.random() < self.fault.share

    def _fails(self, fingerprint: int, attempts: int) -> bool:
        """A call that gets through is forgotten, so the next request like it fails afresh."""
        failures = self._failures.pop(fingerprint, 0)
        if failures == attempts or not (failures or self._draw()):
            return False
        self._failures[fingerprint] = failures + 1
        if len(self._failures) > _MAX_CALLS_REMEMBERED:
            self._failures.popitem(last=False)
        return True


class Rules:
    """The faults that are active, and what each fault has met in the whole run."""

    def __init__(self, seed: str) -> None:
        self.matched: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self._seed = seed
        self._active: dict[str, Rule] = {}
        self._dice: dict[str, random.Random] = {}

    def inject(self, fault: HttpFault) -> None:
        # Each fault has dice of its own, so adding another to the plan does not change its draws.
        dice = self._dice.setdefault(fault.name, random.Random(f"{self._seed}:{fault.name}"))
        self._active[fault.name] = Rule(fault, dice, self.hits)
        # Faults that start together may be injected in any order.
        order = sorted(self._active.values(), key=lambda r: (r.fault.start_s, r.fault.name))
        self._active = {rule.fault.name: rule for rule in order}

    def lift(self, name: str) -> None:
        self._active.pop(name, None)

    def picking(self, dependency: str, method: str, path: str) -> list[Rule]:
        picked = []
        for name, rule in self._active.items():
            if rule.fault.dependency == dependency and rule.matches(method, path):
                self.matched[name] += 1
                if rule.picks():
                    picked.append(rule)
        return picked
