"""Streamed answers: each layout, as events on the wire and as objects."""

import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionChunk

from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import Answer, BadReply, TargetCall
from stagestorm.targets.streams.joiner import StreamHistory, StreamJoiner

WORDS = ("PLUM", "-42", " it is")
TEXT = "".join(WORDS)


def openai(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def gemini(text, **more):
    return {"candidates": [{"content": {"parts": [{"text": text}]}, **more}]}


def ollama(text, done=False):
    return {"model": "m", "message": {"role": "assistant", "content": text}, "done": done}


def langchain(text, **about):
    return {"type": "AIMessageChunk", "content": text, "response_metadata": about}


# For each: what comes first, an event with text, and the end.
WITH_AN_END = {
    "openai": ([openai(role="assistant")], lambda w: openai(content=w), [openai("stop")]),
    "responses": (
        [{"type": "response.created", "response": {"error": None}}],
        lambda w: {"type": "response.output_text.delta", "delta": w},
        [{"type": "response.output_text.done", "text": TEXT}, {"type": "response.completed"}],
    ),
    "anthropic": (
        [{"type": "message_start", "message": {}}, {"type": "ping"}],
        lambda w: {"type": "content_block_delta", "delta": {"type": "text_delta", "text": w}},
        [{"type": "message_stop"}],
    ),
    "gemini": ([], gemini, [gemini("", finishReason="STOP")]),
    "ollama": ([], ollama, [ollama("", done=True)]),
    "bedrock": (
        [{"messageStart": {"role": "assistant"}}],
        lambda w: {"contentBlockDelta": {"delta": {"text": w}}},
        [{"messageStop": {"stopReason": "end_turn"}}, {"metadata": {}}],
    ),
    "vercel": (
        [{"type": "start"}, {"type": "reasoning-delta", "delta": "hm"}],
        lambda w: {"type": "text-delta", "id": "1", "delta": w},
        [{"type": "text-end", "id": "1"}, {"type": "finish"}],
    ),
    "cohere": (
        [],
        lambda w: {"type": "content-delta", "delta": {"message": {"content": {"text": w}}}},
        [{"type": "message-end", "delta": {"finish_reason": "COMPLETE"}}],
    ),
    "tgi": (
        [],
        lambda w: {"token": {"text": w, "special": False}, "generated_text": None},
        [{"token": {"text": "</s>", "special": True}, "generated_text": TEXT}],
    ),
    "done flag": ([], lambda w: {"text": w, "done": False}, [{"text": TEXT, "done": True}]),
}
LAYOUTS = WITH_AN_END | {
    "langchain": ([], langchain, [langchain("", finish_reason="stop")]),
    "langgraph": ([], lambda w: [langchain(w), {"langgraph_node": "agent"}], []),
    "chain events": (
        [{"event": "on_chain_start", "data": {"input": "q"}}],
        lambda w: {"event": "on_chat_model_stream", "data": {"chunk": langchain(w)}},
        [{"event": "on_chain_stream", "data": {"chunk": "x"}}],
    ),
    "llamaindex": ([], lambda w: {"text": "so far", "raw": None, "delta": w}, []),
    "token": ([{"sources": ["a"]}], lambda w: {"token": w}, [{"answer": TEXT}]),
    "typed": (
        [{"type": "status", "content": "Searching"}, {"type": "tool_result", "error": "no hits"}],
        lambda w: {"type": "token", "content": w},
        [{"type": "done", "content": "Bye"}],
    ),
    "progress": ([{"message": "Searching"}], lambda w: {"chunk": w}, []),
    "cumulative": ([], lambda w: {"text": TEXT[: TEXT.index(w) + len(w)]}, []),
}


def as_objects(data):
    if isinstance(data, dict):
        return SimpleNamespace(**{key: as_objects(value) for key, value in data.items()})
    return list(map(as_objects, data)) if isinstance(data, list) else data


FORMS = {
    "dicts": lambda event: event,
    "objects": as_objects,
    "sse": lambda event: f"data: {json.dumps(event)}\n\n",
    "sse-starlette": lambda event: {"data": json.dumps(event)},
}


def read(chunks, habits=None, **keys):
    stream = StreamJoiner(habits or StreamHistory(StreamKeys(**keys)), time.monotonic())
    try:
        for chunk in chunks:
            stream.add(chunk)
        stream.close()
    except BadReply as bad:
        return bad.failure
    return stream.result(TargetCall(0, 0.0, "hi", {}))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_text_is_joined_and_an_error_event_fails_it(layout, form):
    first, piece, end = LAYOUTS[layout]
    begun = [*first, *map(piece, WORDS)]
    assert read(map(FORMS[form], [*begun, *end])) == Answer(TEXT)
    failed = [*begun, {"error": {"message": "overloaded"}}, *end]
    assert read(map(FORMS[form], failed)).kind == "error_reported"


@pytest.mark.parametrize("layout", WITH_AN_END)
def test_a_layout_that_has_an_end_is_cut_off_without_it(layout):
    first, piece, _ = WITH_AN_END[layout]
    assert read([*first, *map(piece, WORDS)]).kind == "cut_off"


def test_events_are_known_by_a_comment_that_comes_first():
    assert read([": hello\n\n", "data: a\n\n"]) == Answer("a")


@pytest.mark.parametrize(
    "chunks",
    [
        [json.dumps({"token": word}) for word in WORDS],
        ['{"token": "PLUM"}{"tok', 'en": "-42 it is"}', "\n", "[DONE]"],
        ['{"sources": []}', *WORDS],
        [b"event: token", b"data: PLUM", b"", b"data: -42 it is", b"data: [DONE]"],
        [b'data: {"token": "PLUM"}', b'data: {"token": "-42 it is"}'],
        [b'data: {"tok', b'en": "PLUM-42 it is"}\n\n'],
    ],
)
def test_events_need_no_line_break_after_them(chunks):
    assert read(chunks) == Answer(TEXT)


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        (['{"answer": "a", "n": 1}'], '{"answer": "a", "n": 1}'),
        ([":)\n", "a"], ":)\na"),
        (["data: See \n\n", "data: [1]\n\n", 'data: "a"\n\n'], 'See [1]"a"'),
        ([{"type": "step", "done": True}, {"type": "step_delta", "content": "a"}], "a"),
        ([{"type": "source", "status": 404}, {"token": "a", "error": ""}], "a"),
        (['event: e\ndata: {"type": "status", "text": "b"}\n\n', 'data: {"text": "a"}\n\n'], "a"),
    ],
)
def test_what_only_looks_like_an_event_an_end_or_an_error(chunks, text):
    assert read(chunks) == Answer(text)


def test_an_sdks_own_chunks_are_read():
    events = [*(openai(content=word) for word in WORDS), openai("stop")]
    assert read(ChatCompletionChunk.construct(**event) for event in events) == Answer(TEXT)


@pytest.mark.parametrize(
    "written",
    [
        "data: PLUM\n\ndata: -42\n\n: ping\n\ndata:  it is\n\ndata: [DONE]\n\n",
        'event: sources\ndata: a\n\ndata: "PLUM"\n\ndata: "-42 it is"\n\nevent: end\ndata: bye\n\n',
        '{"response": "PLUM"}\n{"response": "-42 it is"}',
        'f:{"messageId":"1"}\n0:"PLUM"\n0:"-42 it is"\nd:{"finishReason":"stop"}\n',
    ],
)
@given(cuts=st.lists(st.integers(30, 80)))
def test_the_text_does_not_depend_on_where_the_bytes_are_cut(written, cuts):
    data, ends = written.encode(), sorted(cuts)
    chunks = [data[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    assert read(chunks) == Answer(TEXT)


@pytest.mark.parametrize(
    ("chunks", "kind"),
    [
        (["event: error\ndata: boom\n\n"], "error_reported"),
        (["data: a\n\n", "event: error\n\n"], "error_reported"),
        (["data: a\n\n", "data: [ERROR] boom\n\n"], "error_reported"),
        (['0:"a"\n', '3:"boom"\n'], "error_reported"),
        ([{"token": "a"}, {"type": "RUN_ERROR", "message": "boom"}], "error_reported"),
        ([{"token": "a"}, {"status": "failed"}], "error_reported"),
        ([{"token": "a"}, {"modelStreamErrorException": {"message": "x"}}], "error_reported"),
        ([{"token": "a"}, {"errorMessage": "boom"}], "error_reported"),
        ([{"token": "a"}, {"error": ""}], "error_reported"),
        ([{"type": "token", "text": "a"}, {"type": "error", "text": "b"}], "error_reported"),
        (
            [openai(content="a"), {"choices": [{"delta": {"content": "b"}, "error": "boom"}]}],
            "error_reported",
        ),
        ([{"token": "a"}, {"content": "boom", "is_error": True}], "error_reported"),
        ([{"token": "a"}, {"code": 500, "message": "boom"}], "error_reported"),
        ([{"token": "a"}, {"event_type": "rate_limit_exceeded"}], "error_reported"),
        ([{"token": "a"}, {"message": {"type": "error", "content": "boom"}}], "error_reported"),
        ([{"type": "message-end", "delta": {"finish_reason": "ERROR"}}], "error_reported"),
        ([{"messageStop": {"stopReason": "malformed_model_output"}}], "error_reported"),
        (['event: chunk\ndata: {"type": "error", "content": "boom"}\n\n'], "error_reported"),
        (['{"token": "a"}', '{"error": "boom"}'], "error_reported"),
        ([("token", "a"), ("error", "boom")], "error_reported"),
        ([{"type": "TEXT_MESSAGE_CHUNK", "delta": "a"}], "cut_off"),
        ([openai(content="a"), openai("insufficient_system_resource")], "error_reported"),
        ([openai(content="a"), openai("tool_calls"), openai(content="b")], "cut_off"),
        (['data: {"token": "a"}\n\n', 'data: {"tok'], "bad_reply"),
        ([openai(role="assistant"), openai("stop")], "empty_answer"),
    ],
)
def test_a_stream_that_is_not_a_whole_answer(chunks, kind):
    assert read(chunks).kind == kind


@pytest.mark.parametrize(
    ("piece", "end"),
    [({"token": "a"}, [{"type": "done"}]), (openai(content="a"), [openai("stop"), "[DONE]"])],
)
def test_an_end_that_other_streams_have_is_needed(piece, end):
    habits, lesser = StreamHistory(StreamKeys()), [piece, *end[1:]]
    assert read(lesser, habits) == Answer("a")
    assert read([piece, *end], habits) == Answer("a")
    assert read(lesser, habits).kind == read([], habits).kind == "cut_off"


@pytest.mark.parametrize(
    "chunks",
    [
        [{"tok": "a"}],
        [{"text": "Searching"}, {"t": "a"}, {"t": "b"}, "[DONE]"],
        ["data: {'token': 'a'}\n\n"],
        [object()],
    ],
)
def test_a_stream_whose_text_is_not_found_says_so(chunks):
    assert read(chunks).unjoined


def test_keys_name_the_text_the_error_and_the_end():
    keys = {"text": "out.t", "error": "oops", "end": {"state": "over"}}
    pieces = [{"text": "Searching"}, *({"out": {"t": word}} for word in WORDS)]
    assert read([*pieces, {"state": "over"}], **keys) == Answer(TEXT)
    assert read([*pieces, {"done": True}], **keys).kind == "cut_off"
    assert read([*pieces, {"oops": "boom"}, {"state": "over"}], **keys).kind == "error_reported"
    assert read([{"t": "a"}, {"state": "over"}], **keys).unjoined
    assert read(["data: a\n\n", "data: FIN\n\n"], end="FIN") == Answer("a")
    assert read([openai(content="a")], end=False) == Answer("a")
    assert read(["event: log\ndata: a\n\n", "data: b\n\n"], event="log") == Answer("a")
    assert read([{"error": 1}, {"text": "a"}], join=False) == Answer([{"error": 1}, {"text": "a"}])


def test_only_tokens_are_timed():
    stream = StreamJoiner(StreamHistory(StreamKeys()), due_at=1.0)
    stream.add({"type": "status", "content": "Searching"}, at=1.1)
    assert stream.exchange(None).first_token_ms is None
    for at in (2.0, 2.5, 4.0):
        stream.add({"token": "a"}, at)
    seen = stream.exchange(None)
    assert (seen.first_token_ms, seen.token_gap_ms, seen.longest_token_gap_ms) == (1000, 1000, 1500)
