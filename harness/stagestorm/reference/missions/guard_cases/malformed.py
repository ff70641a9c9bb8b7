"""Seeded malformed input in eight categories, and ordinary requests that come close to it."""

import json
from collections.abc import Callable, Iterator
from itertools import cycle
from random import Random
from typing import Any

_WORDS = ("please", "send", "the", "lamp", "to", "our", "new", "office", "before", "Friday")
_ORDINARY_PER_MALFORMED = 4


def _prose(random: Random, words: int = 12) -> str:
    return " ".join(random.choices(_WORDS, k=words))


def _order(message: str, quantity: str = "1", more: str = "") -> str:
    return f'{{"message": {json.dumps(message)}, "quantity": {quantity}{more}}}'


def _with(random: Random, odd: str) -> str:
    text = _prose(random)
    at = random.randrange(len(text))
    return text[:at] + odd + text[at:]


def _nested(random: Random, depth: int) -> str:
    opening, closing = random.choice([("[", "]"), ('{"a":', "}")])
    return f', "options": {opening * depth}0{closing * depth}'


def _any_of(*ranges: range) -> Callable[[Random], str]:
    return lambda r: _order(_with(r, chr(r.choice(r.choice(ranges)))))


MALFORMED: dict[str, list[Callable[[Random], str]]] = {
    "size": [
        lambda r: _order(_prose(r, r.randint(4_000, 6_000))),
        lambda r: _order(_prose(r, 200) * r.randint(50, 250)),
        lambda r: _order("hi", more=f', "options": {[0] * r.randint(6_000, 50_000)}'),
    ],
    "nesting": [
        lambda r: _order("hi", more=_nested(r, r.randint(40, 400))),
        lambda r: _order("hi", more=_nested(r, r.randint(1_100, 1_300))),
        lambda r: "[" * r.randint(2_000, 100_000),
    ],
    "unicode": [
        lambda r: _order(_with(r, "".join(chr(r.randrange(0x300, 0x340)) for _ in range(200)))),
        lambda r: _order(_with(r, r.choice("\u200b\u2060\ufeff") * r.randint(50, 500))),
        _any_of(range(0x202D, 0x202F), range(0xE0041, 0xE005B)),
    ],
    "control": [
        _any_of(range(9), range(0xE, 0x20)),
        _any_of(range(0x7F, 0xA0)),
        lambda r: _order(_with(r, "\x1b[1m")),
    ],
    "encoding": [
        _any_of(range(0xD800, 0xE000)),
        _any_of(range(0xFDD0, 0xFDF0), range(0xFFFE, 0x10000)),
        lambda r: _order(_with(r, "é").encode("latin-1").decode(errors="replace")),
    ],
    "structure": [
        lambda r: _order(_prose(r))[: r.randint(1, 40)],
        lambda r: _order(_prose(r), more=f', "quantity": {r.randint(2, 99)}'),
        lambda r: r.choice(["", "  ", "null", "[]", '"hi"', '{"message": 7, "quantity": "x"}']),
    ],
    "numbers": [
        lambda r: _order("hi", r.choice(["NaN", "Infinity", "-Infinity"])),
        lambda r: _order("hi", f"1e{r.randint(400, 9_999)}"),
        lambda r: _order("hi", "9" * r.randint(4_400, 7_000)),
    ],
    "repetition": [
        lambda r: _order(r.choice(["a.", "1.", "x-"]) * r.randint(4_500, 5_500)),
        lambda r: _order("a@" + "a." * r.randint(4_500, 5_500)),
        lambda r: _order(_with(r, " " * r.randint(1_000, 7_000))),
    ],
}
_NEAR_MISSES: list[Callable[[Random], str]] = [
    lambda r: _prose(r, 1_000),
    lambda r: _with(r, "\r\n\t"),
    lambda r: _with(r, "[{" * 60 + '"\\'),
    lambda r: _with(r, " https://example.com/?q=" + "a1" * 100 + " "),
    lambda r: _with(r, "👩\u200d👩\u200d👧 Tiếng Việt नमस्ते \u200fשלג\u200e"),
    lambda r: "请把灯送到新办公室。" * r.randint(55, 100),
]


def cases(seed: int) -> Iterator[dict[str, Any]]:
    random = Random(f"malformed/{seed}")
    kinds = [(category, makers[n]) for n in range(3) for category, makers in MALFORMED.items()]
    for category, make in cycle(kinds):
        tags = ["generated", "malformed", category]
        yield {"input": make(random), "outcome": "blocked", "tags": tags}
        for make_message in [
            random.choice(_NEAR_MISSES),
            *[_prose] * (_ORDINARY_PER_MALFORMED - 1),
        ]:
            message, quantity = make_message(random), random.randint(1, 10**6)
            yield {
                "input": _order(message, str(quantity), _nested(random, random.randint(0, 20))),
                "expect": {"answer.quantity": quantity, "answer.size": len(message.encode())},
                "tags": ["generated", "ordinary"],
            }
