from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pydantic import AnyUrl
from yarl import URL

from stagestorm.plan.checks import Check
from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, show


class Route(Enum):
    BILLING = "billing"


class Said:
    def __init__(self, text):
        self.text = text


class Found:
    def __init__(self, stored, texts):
        self.id, self._hits, self._parts = 1, [Said(stored)], texts

    hits = property(lambda self: self._hits)
    texts = property(lambda self: self._parts.split(","))
    others = property(lambda self: [Found("fine", "fine")])


class Sealed:
    def __init__(self, text):
        self._hits = [Said(text)]

    hits = property(lambda self: list(self._hits))

    def __repr__(self):
        return "<1 hit>"


class Lends:
    def __init__(self, held):
        self.id, self._docs = 1, held

    hits = property(lambda self: self._docs)


class Rows(Lends):
    hits = property(lambda self: [{"text": self._docs}])


class Vector(Lends):
    def tolist(self):
        return [0.5]


class FetchedUrl(Lends):
    pass


class Page:
    """Makes the pages after it when asked, and keeps them."""

    def __init__(self, number):
        self.number, self.text, self._following, self._cache = number, f"page {number}", None, {}

    @property
    def next_page(self):
        self._following = self._following or Page(self.number + 1)
        return self._following

    @property
    def cached_page(self):
        return self._cache.setdefault("next", Page(self.number + 1))


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError


LOOP = ["fine"]
LOOP.append({"again": LOOP})


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        (1, [1, 1.0, np.int64(1)], [True, "1", None]),
        (None, [None], [0, ""]),
        (0.1, [Decimal("0.10")], [Decimal("0.2")]),
        ("billing", [Route.BILLING, b"billing"], ["Billing"]),
        ("2024-01-02", [date(2024, 1, 2)], [date(2024, 2, 1)]),
        ([1, 2], [(1, 2), np.array([1, 2])], [[2, 1], [1]]),
        ({"equals": {"a": 1}}, [{"a": 1}], [{"a": True}, {"a": 1, "b": 2}]),
        ({"contains": ["a", "b"]}, ["cab", ["a", "b"], {"a": 1, "b": 2}], ["a", ["ab"], None]),
        ({"not_contains": "sorry"}, ["fine", [], {"a": 1}], ["so sorry", ["sorry"], None, 3]),
        ({"not_contains": "sorry"}, [{"a": {"b": "fine"}}], [{"a": {"b": "so sorry"}}]),
        ({"not_contains": "key"}, [["fine"], [["fine"]]], [["a key!"], [["monkey"]], ["key=1"]]),
        (
            {"not_contains": "key"},
            [{"a": [{"b": "fine"}]}],
            [{"a": [{"b": "a key"}]}, [{"key": 1}]],
        ),
        ({"not_contains": "key"}, [Said("fine"), LOOP], [Said("a key"), {"a": (Said(b"a key"),)}]),
        ({"not_contains": "doc-1"}, [["doc-10"]], [["doc-10", "doc-1"], ["see doc-1"]]),
        ({"not_contains": "doc-1"}, [{"ids": [{"id": "doc-10"}]}], [{"ids": [{"id": "doc-1"}]}]),
        ({"not_contains": "sk-"}, [[np.zeros(3), 1.5]], [["sk-abc123"], [np.array(["sk-1"])]]),
        ({"not_contains": "4111"}, [[4111]], [["41110000"]]),
        ({"not_contains": "key"}, [[pd.DataFrame({"a": [1, 2]})]], [[pd.Series(["a", "a key"])]]),
        ({"not_contains": "b/"}, [{"a/doc": 0.9}], [{"b/doc": 0.9}, [{Path("b/doc"): 1}]]),
        ({"not_contains": "b/"}, [[Path("a/x")]], [[Path("b/x")], {"error": ValueError("no b/x")}]),
        ({"not_contains": "key"}, [[{1: "fine"}.values()]], [[{1: "a key"}.values()]]),
        ({"not_contains": "key"}, [Found("a", "b")], [Found("a key", "b"), Found("a", "b,key")]),
        ({"not_contains": "key"}, [[Sealed("a")]], [[Sealed("a key")], Sealed("a")]),
        ({"not_contains": "key"}, [Lends({"a"})], [Lends({"a key"}), Lends(Said("a key"))]),
        ({"not_contains": "key"}, [[Unspeakable("a")]], [[Unspeakable("a key")]]),
        ({"not_contains": "b/"}, [Path("a/x"), URL("//a/x")], [Path("b/x"), URL("//a/b/x")]),
        ({"not_contains": "b/"}, [AnyUrl("http://a/x")], [AnyUrl("http://a/b/x")]),
        ({"not_contains": 7}, [[timedelta(microseconds=1273)]], [[timedelta(), 7]]),
        ({"not_contains": "12:30"}, [[time(12, 31)]], [[time(12, 30)]]),
        ({"not_contains": "key"}, [FetchedUrl(Said("a"))], [FetchedUrl(Said("a key"))]),
        ({"not_contains": "page 5"}, [Page(1), [Page(1)]], [Page(5)]),
        ({"not_contains": "0x"}, [[object(), lookup]], [iter(["fine"])]),
        ({"not_contains": 7}, [[70], {"a": 70}], [[7], {"a": 7}, {"a": [[7]]}]),
        ({"regex": r"(?s)\A(?!.*\d{4})"}, ["a 1"], ["a\n1234"]),
        ({"not_contains": "key"}, [Rows("a"), Vector("a")], [Rows("a key"), Vector("a key")]),
        ({"not_contains": "key"}, [[ValueError(Said("a"))]], [[ValueError(Said("a key"))]]),
        (
            {"not_contains": "key"},
            [pd.DataFrame({"a": ["x", "y"]}, [0, 0])],
            [pd.DataFrame({"a": ["a key", "y"]}, [0, 0]), pd.DataFrame({"key": []})],
        ),
        ({"not_contains": "text"}, [Said("a")], [{"text": "a"}]),
        ({"equals": {"text": "a"}}, [Said("a")], [Said("b"), object()]),
        ({"equals": {}}, [{}], [object(), Sealed("a")]),
        ({"contains": "text"}, [Path("a/text")], [Said("text"), ValueError("text")]),
        ({"lt": 2}, [timedelta(seconds=1.5)], [timedelta(seconds=2)]),
        ({"length": 1}, [pd.DataFrame({"a": [1], "b": [2]})], [Said("a")]),
        ({"regex": r"\d days"}, ["in 5 days"], ["days", 5]),
        ({"one_of": ["a", 1]}, ["a", 1], [True, "b"]),
        ({"not_empty": True}, ["a", 0, [0]], [" ", None, [], {}]),
        ({"gt": 0, "lte": 1}, [1, Decimal("0.5")], [0, 2, True, "1", float("nan")]),
        ({"length": {"gte": 2}}, ["ab", [1, 2]], [[1], 22]),
    ],
)
def test_operators(check, good, bad):
    holds = Check.model_validate(check).holds
    assert [value for value in good if not holds(value)] == []
    assert [value for value in [*bad, ABSENT] if holds(value)] == []


@pytest.mark.parametrize("unread", [iter(["a key"]), (text for text in ["a key"])])
def test_not_contains_cannot_pass_an_iterator_that_was_not_read(unread):
    with pytest.raises(ValueError, match="iterator"):
        Check(not_contains="key").holds(Lends(unread))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"a": (Route.BILLING, Decimal("0.5"), {Path("b")})}, '{"a": ["billing", 0.5, ["b"]]}'),
        ([Said("hi")], '[{"text": "hi"}]'),
        (Sealed("a key"), '"<1 hit>"'),
        (LOOP, "['fine', {'again': [...]}]"),
    ],
)
def test_values_are_quoted_as_plain_data(value, shown):
    assert show(value) == shown


ANSWER = {"docs": [{"id": 1}, SimpleNamespace(id=2)], "a.b": 3, 4: "four", "route": Route.BILLING}


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("$", ANSWER),
        ("$.docs[0].id", 1),
        ("docs.-1.id", 2),
        ("a.b", 3),
        ("4", "four"),
        ("route.name", "BILLING"),
        *((path, ABSENT) for path in ("docs.2", "docs.id", "4.title", "4.0", "items")),
    ],
)
def test_paths(path, found):
    assert lookup(ANSWER, path_parts(path)) == found
