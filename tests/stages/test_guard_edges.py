"""Input that a guard and the code behind it could read in different ways."""

import asyncio
from itertools import product

import pytest
from stageflow import StageOutput
from stageflow.context import ContextSnapshot
from stageflow.testing import create_test_stage_context

from stagestorm.stages import InputLimitsGuard, PolicyGuard, ToolCallGuard, ValidatingGuard


def run(guard, text="Hello", metadata=None, **made):
    ctx = create_test_stage_context(
        snapshot=ContextSnapshot(input_text=text, metadata=metadata or {}),
        prior_outputs={"made": StageOutput.ok(made)},
    )
    return asyncio.run(guard.execute(ctx))


def is_permitted(call):
    tools = {"fetch": None, "refund": lambda arguments: not arguments["euros"] > 100}
    guard = ToolCallGuard("made.calls", tools=tools, hosts=["example.com"])
    return run(guard, calls=[call]).status == "ok"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https:toy.invalid", False),
        ("https:/toy.invalid", False),
        ("http:\\\\toy.invalid", False),
        ("https://example.com,.toy.invalid", False),
        ("https://example.com\t.toy.invalid", False),
        ("https://example.com\t.toy.invalid ", False),
        ("https://example.com\\@toy.invalid", False),
        ("https://example.com @toy.invalid", False),
        ("https://example.com:8443/a?b=c", True),
        ("https://example.com, as you asked", True),
        ("HTTPS: is it needed?", True),
    ],
)
def test_a_url_is_held_to_the_host_that_a_client_would_call(url, expected):
    assert is_permitted({"name": "fetch", "arguments": {"url": url}}) == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"name": "other", "function": {"name": "fetch", "arguments": {}}}, False),
        ({"name": "refund", "arguments": '{"euros": 999, "euros": 1}'}, False),
        ({"name": "refund", "arguments": '{"euros": NaN}'}, False),
        ({"name": "refund", "arguments": '{"euros": -1e999}'}, False),
        ({"name": "refund", "arguments": '{"euros": 1.5}'}, True),
        ({"name": "fetch", "arguments": ""}, True),
    ],
)
def test_a_call_must_have_one_meaning(call, expected):
    assert is_permitted(call) == expected


@pytest.mark.parametrize("host", ["https://example.com", "*.example.com", "", None])
def test_a_host_that_could_never_match_is_an_error(host):
    with pytest.raises(ValueError, match="`hosts` must be"):
        ToolCallGuard("made.calls", tools={}, hosts=[host])


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (" ok ".join(map(" ".join, product("abcde", repeat=4))), "cancel"),
        ("\ufdfa" * 19_000, "cancel"),
        ("Please send 2 little lamps off-site. " * 500, "ok"),
        ("请问这个iPhone的电阻是多少Ω", "ok"),
    ],
    ids=["many readings", "long readings", "prose", "no spaces"],
)
def test_one_text_cannot_swamp_the_policy_service(text, status):
    calls = []

    async def ask(texts):
        calls.append(texts)
        return ["allow"] * len(texts)

    assert (run(PolicyGuard(ask), text).status, len(calls)) == (status, status == "ok")


def test_a_flag_cannot_carry_hidden_text():
    hidden = "".join(chr(0xE0000 + ord(letter)) for letter in "otter\x7f")
    assert run(InputLimitsGuard(), f"🏴{hidden}").data["code"] == "bad_unicode"


def test_a_refusal_says_whether_the_input_or_the_metadata_is_at_fault():
    outputs = run(InputLimitsGuard(), "a\0"), run(InputLimitsGuard(), metadata={"a": "\0"})
    reasons = [output.data["cancel_reason"] for output in outputs]
    assert reasons == ["The input holds U+0000.", "The metadata holds U+0000."]


def test_a_check_that_takes_a_key_does_not_take_it_from_later_stages():
    assert run(ValidatingGuard("made", lambda data: data.pop("n") == 1), n=1).data == {"n": 1}
