"""The `openai` target."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from setup_errors import keys_of
from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.targets.base import Blocked, ServerRoute
from stagestorm.targets.streams.framing import ServerSentEvents

KEY = "k3y/0f-mine"
DONE, DROP, HANG = b"data: [DONE]\n\n", object(), 3600


def delta(finish_reason=None, **said):
    return {"choices": [{"index": 0, "delta": said, "finish_reason": finish_reason}]}


ROLE, HI, STOP = delta(role="assistant", content=""), delta(content="Hi"), delta("stop")


def streaming(*steps):
    """A step is an event, bytes, a pause in seconds, or DROP."""

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if step is DROP:
                request.transport.close()
            elif isinstance(step, int | float):
                await asyncio.sleep(step)
            else:
                event = (
                    step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
                )
                await response.write(event)
        return response

    return handler


def whole(body, status=200):
    async def handler(request):
        return web.json_response(body, status=status)

    return handler


FINE = streaming(HI, STOP, DONE)


def test_what_is_sent(call):
    settings = {
        "url": "http://127.0.0.1:PORT/v1/?api-version=1",
        "model": "m",
        "system": "Tier {metadata.tier}",
        "params": {"max_tokens": "{metadata.output_tokens}", "temperature": 0},
    }
    earlier = [{"role": "assistant", "content": "Yes?"}]
    metadata = {"tier": "gold", "output_tokens": 7}
    (seen,) = call("openai", settings, FINE, "{input}", metadata=metadata, messages=earlier).seen
    assert (seen.path, seen.headers.get("Authorization")) == (
        "/v1/chat/completions?api-version=1",
        None,
    )
    assert json.loads(seen.body) == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": 7,
        "temperature": 0,
        "messages": [
            {"role": "system", "content": "Tier gold"},
            *earlier,
            {"role": "user", "content": "{input}"},
        ],
    }


def test_null_leaves_a_parameter_out_and_a_limit_is_never_zero(call):
    params = {"stream_options": None, "max_tokens": "{metadata.output_tokens}"}
    (seen,) = call(
        "openai",
        {"service": "llm", "params": params},
        FINE,
        metadata={"output_tokens": 0},
        route=lambda port: ServerRoute(f"http://127.0.0.1:{port}"),
    ).seen
    body = json.loads(seen.body)
    assert (seen.path, body["max_tokens"]) == ("/v1/chat/completions", 1)
    assert "stream_options" not in body


def test_the_first_token_is_the_first_content_and_gaps_are_per_token(call):
    usage = {"completion_tokens": 11}
    steps = ROLE, b": ping\n\n", 0.2, HI, 0.2, delta(content=" there"), STOP
    called = call("openai", {}, streaming(*steps, {"choices": [], "usage": usage}, DONE))
    output, exchange = called.result.output, called.exchange
    assert (output["text"], output["finish_reason"], output["usage"]) == ("Hi there", "stop", usage)
    assert exchange.first_token_ms >= 190
    assert exchange.longest_token_gap_ms > 0
    assert exchange.token_gap_ms == pytest.approx(exchange.longest_token_gap_ms / 10)
    assert exchange.output_tokens == 11
    assert 0 < exchange.tokens_per_s < 11 / 0.39


def test_tool_calls_are_put_together(call):
    def piece(index, **function):
        return delta(tool_calls=[{"index": index, "id": f"c{index}", "function": function}])

    steps = piece(0, name="f", arguments='{"a"'), piece(1, name="g"), piece(0, arguments=": 1}")
    called = call("openai", {}, streaming(*steps, piece(1, arguments="{"), delta("tool_calls")))
    assert called.result.output["tool_calls"] == [
        {"id": "c0", "name": "f", "arguments": {"a": 1}},
        {"id": "c1", "name": "g", "arguments": "{"},
    ]
    assert called.exchange.output_tokens == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_not_streamed_has_no_gaps(call, stream):
    choice = {"message": {"content": "Hi there"}, "finish_reason": "length"}
    body = {"choices": [choice], "usage": {"completion_tokens": 2}}
    called = call("openai", {"stream": stream}, whole(body))
    assert called.result.output["text"] == "Hi there"
    exchange = called.exchange
    assert (exchange.output_tokens, exchange.token_gap_ms) == (2, None)
    assert exchange.first_token_ms > 0 < exchange.tokens_per_s


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (streaming(ROLE, HI), "cut_off"),
        (streaming(HI, delta(""), DONE), "cut_off"),
        (streaming(HI, DROP), "cut_off"),
        (streaming(HI, STOP, DROP), "cut_off"),
        (streaming(HI, b'data: {"choi'), "bad_reply"),
        (streaming(HI, {"error": {"message": "overloaded"}}, STOP, DONE), "error_reported"),
        (streaming(HI, b"event: error\ndata: overloaded\n\n", STOP, DONE), "error_reported"),
        (streaming(HI, delta("abort"), DONE), "error_reported"),
        (whole({"error": "overloaded"}), "error_reported"),
        (whole({"choices": []}), "bad_reply"),
        (whole([1]), "bad_reply"),
        (streaming(HI, b"data: Bad gateway\n\n", STOP, DONE), "bad_reply"),
        (streaming(HI, delta("insufficient_system_resource"), DONE), "error_reported"),
        (whole({"error": {"code": "context_length_exceeded"}}, status=400), "http_400"),
        (whole({}, status=429), "http_429"),
    ],
)
def test_an_answer_that_is_not_whole_is_an_error(call, handler, kind):
    called = call("openai", {}, handler)
    assert (called.result.kind, called.result.unsent) == (kind, False)
    assert called.exchange.tokens_per_s is None


@pytest.mark.parametrize(
    "handler",
    [streaming(delta("content_filter")), whole({"error": {"code": "content_filter"}}, status=400)],
)
def test_a_filtered_answer_is_blocked(call, handler):
    result = call("openai", {}, handler).result
    assert isinstance(result, Blocked)
    assert result.output["finish_reason"] == "content_filter"


@pytest.mark.parametrize(
    ("handler", "has_first_token"),
    [
        (streaming(ROLE, STOP, DONE), False),
        (streaming(ROLE, delta("length"), DONE), False),
        (streaming(delta(reasoning="hm"), delta(content="\n"), delta("length"), DONE), True),
        (whole({"choices": [{"message": {"content": None}, "finish_reason": "stop"}]}), False),
    ],
)
def test_a_completion_with_no_answer_is_an_error(call, handler, has_first_token):
    called = call("openai", {}, handler)
    assert called.result.kind == "empty_answer"
    assert (called.exchange.first_token_ms is not None) == has_first_token


def test_thinking_parts_are_tokens_but_not_text(call):
    thought = delta(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}])
    called = call("openai", {}, streaming(thought, thought, HI, STOP, DONE))
    assert (called.result.output["text"], called.result.output["reasoning"]) == ("Hi", "hmhm")
    assert called.exchange.output_tokens == 3


@pytest.mark.parametrize(
    ("pieces", "arguments"),
    [
        ([("a", "f", "{}"), ("b", "f", "[1"), (None, None, "]")], [{}, [1]]),
        ([("a", "f", "[1"), ("b", "f", "[2"), ("a", None, "]"), ("b", None, "]")], [[1], [2]]),
        ([(None, "f", '{"a": 1}'), (None, "f", '{"a": 2}')], [{"a": 1}, {"a": 2}]),
        ([("a", "f", "[1"), ("a", "f", "]")], [[1]]),
        ([("a", "f", "[1"), ("b", None, "]")], [[1]]),
    ],
)
def test_tool_calls_at_one_index_are_told_apart(call, pieces, arguments):
    steps = [
        delta(tool_calls=[{"index": 0, "id": id, "function": {"name": name, "arguments": text}}])
        for id, name, text in pieces
    ]
    calls = call("openai", {}, streaming(*steps, delta("tool_calls"))).result.output["tool_calls"]
    assert [one["arguments"] for one in calls] == arguments


def test_a_stream_that_stalls_keeps_its_first_token(call):
    called = call("openai", {}, streaming(HI, HANG), timeout_s=0.6)
    assert called.result == "timeout"
    assert called.exchange.first_token_ms > 0


def test_a_stream_left_open_after_its_end_is_not_waited_for(call):
    assert call("openai", {}, streaming(HI, STOP, DONE, HANG)).result.output["text"] == "Hi"


@given(st.lists(st.integers(0, 60)))
def test_events_do_not_depend_on_where_the_bytes_are_cut(cuts):
    data = ": hi\r\n\r\ndata: é\r\ndata:2\r\n\r\nevent: error\ndata: x\n\ndata: end".encode()
    parser, ends = ServerSentEvents(), sorted(cuts)
    chunks = [data[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.end()
    assert events == [(b"", "é\n2".encode()), (b"error", b"x"), (b"", b"end")]


@pytest.mark.parametrize("settings", [{"api_key_env": "MINE"}, {}])
def test_the_key_is_sent_and_its_echo_is_masked(call, monkeypatch, settings):
    environment = {settings.get("api_key_env", "OPENAI_API_KEY"): f"{KEY}\n"}
    monkeypatch.setenv(*next(iter(environment.items())))
    called = call("openai", settings, whole({"error": f"bad key {KEY}"}, status=401))
    assert called.seen[0].headers["Authorization"] == f"Bearer {KEY}"
    plan = {"target": {"openai": {"url": "http://127.0.0.1:9", **settings}}, "load": "smoke"}
    secrets = load_plan(plan).draft.secrets
    assert secrets.excerpt(called.result.message).endswith('bad key ***"}')
    assert secrets.mask(KEY.replace("/", "\\/")) == "***"


@pytest.mark.parametrize(("name", "shown"), [("NO_SUCH_KEY", True), ("gsk_theKeyItself", False)])
def test_a_named_variable_must_be_set(call, name, shown):
    with pytest.raises(SetupError) as refusal:
        call("openai", {"api_key_env": name}, FINE)
    assert keys_of(refusal) == [("target", "openai", "api_key_env")]
    assert (name in str(refusal.value)) == shown
