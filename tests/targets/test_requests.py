"""What an `http` target sends."""

import email
import json
from urllib.parse import parse_qs, unquote

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.targets.base import ServerRoute
from stagestorm.targets.body import body_of

AWKWARD = 'a "b" \\ {request_id} {metadata.x}\r\nX: 1 & é/?#@%41 <i>'


async def fine(request):
    return web.json_response({})


@pytest.fixture
def sent(call):
    return lambda settings, *args, **more: call("http", settings, fine, *args, **more).seen[0]


def test_it_is_a_get_unless_it_has_a_body(sent):
    assert sent({}).method == "GET"
    assert sent({"body": {}}).method == "POST"
    assert sent({"body": "x", "method": "put"}).method == "PUT"


def test_the_plans_headers_replace_the_usual_ones(sent):
    headers = sent({"headers": {"user-agent": "mine", "HOST": "api.test"}}).headers
    assert (headers.getall("User-Agent"), headers.getall("Host")) == (["mine"], ["api.test"])
    assert (headers["Accept"], "gzip" in headers["Accept-Encoding"]) == ("*/*", True)


def test_the_length_is_in_bytes_and_is_stated_wherever_a_body_is_usual(sent):
    assert sent({"body": "é"}).headers["Content-Length"] == "2"
    assert sent({"method": "POST"}).headers["Content-Length"] == "0"
    assert "Content-Length" not in sent({}).headers


@pytest.mark.parametrize(("rest", "path"), [("?a=1", "/?a=1"), ("/a#b", "/a"), ("", "/")])
def test_the_path_is_whole_and_has_no_fragment(sent, rest, path):
    assert sent({"url": f"http://127.0.0.1:PORT{rest}"}).path == path


def test_the_input_stays_text_in_every_place(sent):
    seen = sent(
        {
            "url": "http://127.0.0.1:PORT/é {input}/x?q={input}&host=a%20b",
            "headers": {"X-Question": "Q: {input}"},
            "body": {"whole": "{input}", "in": ["<{input}>"], "{input}": 1},
        },
        AWKWARD,
    )
    path, _, query = seen.path.partition("?")
    assert [unquote(step) for step in path.split("/")] == ["", f"é {AWKWARD}", "x"]
    assert parse_qs(query) == {"q": [AWKWARD], "host": ["a b"]}
    header = AWKWARD.replace("\r\n", "%0D%0A").replace("é", "%C3%A9")
    assert (seen.headers["X-Question"], seen.headers.get("X")) == (f"Q: {header}", None)
    assert json.loads(seen.body) == {"whole": AWKWARD, "in": [f"<{AWKWARD}>"], AWKWARD: 1}
    assert seen.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("input", ["..", "/127.0.0.2/", "@127.0.0.2"])
def test_an_input_cannot_leave_its_step_of_the_path(sent, input):
    path = sent({"url": "http://127.0.0.1:PORT/{input}/x"}, input).path
    assert ".." not in path
    assert [unquote(step) for step in path.split("/")] == ["", input, "x"]


@given(st.text())
def test_any_text_survives_a_body_that_is_written_as_json(text):
    body = body_of('{"a \\" b": "<{input}>", "whole": {input}, "c": {"d": [{input}]}}', None)
    filled = json.loads(body.template.fill({"input": text}))
    assert filled == {'a " b': f"<{text}>", "whole": text, "c": {"d": [text]}}


def test_a_whole_value_keeps_its_type(sent):
    body = {"k": "{metadata.k}", "text": "k={metadata.k}", "in": "{input}", "id": "{request_id}"}
    seen = sent({"body": body | {"deep": "{input.a.0}"}}, {"a": [None]}, metadata={"k": 3})
    expected = {"k": 3, "text": "k=3", "in": {"a": [None]}, "id": "0", "deep": None}
    assert json.loads(seen.body) == expected


def test_messages_are_the_earlier_turns_and_this_one(sent):
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    seen = sent({"body": {"m": "{messages}"}}, "c", messages=earlier)
    assert json.loads(seen.body)["m"] == [*earlier, {"role": "user", "content": "c"}]


@pytest.mark.parametrize(
    ("content_type", "body", "input", "expected", "expected_type"),
    [
        (None, "Say {input} {{name}}", '"a"', 'Say "a" {name}', "text/plain"),
        (None, "{input}", {"a": 1}, '{"a": 1}', "application/json"),
        (None, "[{input}]", "a", '["a"]', "application/json"),
        ("application/json", "{input}", "a", '"a"', None),
        ("application/x-ndjson", '{"a": "{input}"}\n{}', '"', '{"a": "\\""}\n{}', None),
        ("text/xml", "<q>{input}</q>", "<&>", "<q>&lt;&amp;&gt;</q>", None),
        ("application/x-www-form-urlencoded", "q={input}", "a&b", "q=a%26b", None),
        ("application/x-www-form-urlencoded", {"q": "{input}", "k": 1}, "=", "q=%3D&k=1", None),
    ],
)
def test_a_body_is_escaped_for_its_type(sent, content_type, body, input, expected, expected_type):
    headers = {"content-type": content_type} if content_type else {}
    seen = sent({"body": body, "headers": headers}, input)
    assert seen.body == expected
    (sent_type,) = seen.headers.getall("Content-Type")
    assert sent_type.startswith(expected_type or content_type)


def test_a_multipart_body_has_a_part_for_each_field_and_file(sent):
    body = {"q": "{input}", "k": [1, 2], "doc": {"filename": 'a".txt', "content": "<{input}>"}}
    seen = sent({"body": body, "headers": {"Content-Type": "multipart/form-data"}}, "a\r\n--b")
    (content_type,) = seen.headers.getall("Content-Type")
    parts = email.message_from_string(f"Content-Type: {content_type}\r\n\r\n{seen.body}")
    assert [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part.get_payload(),
        )
        for part in parts.get_payload()
    ] == [
        ("q", None, "a\r\n--b"),
        ("k", None, "1"),
        ("k", None, "2"),
        ("doc", "a%22.txt", "<a\r\n--b>"),
    ]


def test_metadata_that_a_case_lacks_is_not_blamed_on_the_server(call):
    called = call("http", {"body": {"a": "{metadata.tier}"}}, fine)
    assert (called.seen, called.result.unsent) == ([], True)
    assert "{metadata.tier}" in called.result.message


def test_a_login_in_the_url_becomes_a_header(sent):
    seen = sent({"url": "http://me:p%40ss@127.0.0.1:PORT"})
    assert (seen.path, seen.headers["Authorization"]) == ("/", "Basic bWU6cEBzcw==")


def test_a_service_is_found_by_its_route(sent):
    def route(port):
        return ServerRoute(f"http://127.0.0.1:{port}")

    assert sent({"service": "api", "url": "//a/{input}"}, route=route).path == "//a/hi"
    assert sent({"service": "api"}, route=route).path == "/"


def test_no_cookie_is_kept_and_no_proxy_is_used(call, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")

    async def handler(request):
        return web.Response(headers={"Set-Cookie": "session=1"})

    called = call("http", {"url": "http://localhost:PORT/"}, handler, times=2)
    assert ["Cookie" in seen.headers for seen in called.seen] == [False, False]
