"""What an `http` target makes of a reply, and of a connection."""

import asyncio
import gzip
import resource
import ssl

import pytest
import trustme
from aiohttp import web

from stagestorm.targets.base import Answer, ServerRoute

JSON = {"Content-Type": "application/json"}


def answering(body=b"", **more):
    async def handler(request):
        return web.Response(body=body, **more)

    return handler


def raw(data):
    async def handler(request):
        request.transport.write(data)
        request.transport.close()
        await asyncio.Event().wait()

    return handler


@pytest.mark.parametrize(
    ("body", "content_type", "output"),
    [
        (b'{"a": [1]}', "application/json", {"a": [1]}),
        (b'\xef\xbb\xbf"a"', "application/problem+json; charset=utf-8", "a"),
        (b'{"a": 1}', "text/plain", {"a": 1}),
        (b"42", "text/plain", "42"),
        (b"[note] hi", "text/plain", "[note] hi"),
        (b'{"text": "a"}\n', "application/x-ndjson", "a"),
        (b'{"text": "a"}\n', "application/json", {"text": "a"}),
        (b'{"text": "a"}\n{"text": "b"}\n', "application/json", "ab"),
        (b'{"text": "a"}{"text": "b"}', "application/x-ndjson", "ab"),
        (b'{"text": "a"}{"text": "b"}', "text/plain", "ab"),
        (b'{"text": "}{"}', "application/json", {"text": "}{"}),
        (b'{\n  "text": "a"\n}', "application/json", {"text": "a"}),
        (b"data: a", "text/plain", "data: a"),
        (b"data:\n  key: a\n", "text/plain", "data:\n  key: a\n"),
        (b"bare\ntokens", "text/event-stream", "bare\ntokens"),
        (b"data: a\n\ndata:  b\n\n", "text/plain", "a b"),
        (b"caf\xe9", 'text/html; charset="ISO-8859-1"', "café"),
        (b"hi", "text/plain; charset=nonsense", "hi"),
    ],
)
def test_the_output_is_json_or_else_text(call, body, content_type, output):
    called = call("http", {}, answering(body, headers={"Content-Type": content_type}))
    assert (called.result, called.exchange.status) == (Answer(output), 200)


@pytest.mark.parametrize(
    ("body", "content_type", "kind"),
    [
        (b'event: error\ndata: {"error": "crashed"}\n\n', "text/event-stream", "error_reported"),
        (
            b'data: {"text": "a"}\n\ndata: [DONE]\n\nevent: error\n\n',
            "text/event-stream",
            "error_reported",
        ),
        (b'{"text": "a", "done": false}\n', "application/x-ndjson", "cut_off"),
        (b'{"choices": [{"message": {"content": ""}}]}', "application/json", "empty_answer"),
        (b'{"error": {"message": "overloaded"}}', "application/json", "error_reported"),
    ],
)
def test_a_200_may_hold_a_failure(call, body, content_type, kind):
    handler = answering(body, headers={"Content-Type": content_type})
    assert call("http", {}, handler).result.kind == kind


@pytest.mark.parametrize(("media_type", "is_empty"), [(b"text/plain", True), (b"", False)])
def test_streamed_text_may_not_be_empty(call, media_type, is_empty):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n"
    called = call("http", {}, raw(head % media_type + b"0\r\n\r\n"))
    assert called.result == Answer("", is_empty=is_empty)


def test_plain_text_that_is_streamed_is_timed(call):
    async def tokens(request):
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        await response.prepare(request)
        for piece in (b"caf\xc3", b"\xa9"):
            await asyncio.sleep(0.05)
            await response.write(piece)
        return response

    called = call("http", {}, tokens)
    assert called.result == Answer("café")
    assert called.exchange.first_token_ms >= 40


def test_a_reply_that_has_no_body_by_right_is_empty_text(call):
    assert call("http", {}, answering(status=204, headers=JSON)).result == Answer("")
    assert call("http", {"method": "HEAD"}, answering(b"{}", headers=JSON)).result == Answer("")


@pytest.mark.parametrize(
    ("handler", "kind", "status"),
    [
        (answering(b'{"a": ', headers=JSON), "bad_json", 200),
        (answering(headers=JSON), "bad_json", 200),
        (answering(b"[" * 50_000, headers=JSON), "bad_json", 200),
        (answering(b"slow down", status=429), "http_429", 429),
        (answering(b"x" * 200_000, status=500), "http_500", 500),
        (answering(status=302, headers={"Location": "/there"}), "http_302", 302),
        (answering(b"x" * 200_000), "too_large", 200),
        (
            answering(gzip.compress(b"x" * 10**6), headers={"Content-Encoding": "gzip"}),
            "too_large",
            200,
        ),
        (raw(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"), "cut_off", 200),
        (raw(b"-ERR unknown command\r\n\r\n"), "bad_reply", None),
        (raw(b""), "disconnected", None),
    ],
)
def test_a_failure_is_named_and_is_never_retried(call, handler, kind, status):
    called = call("http", {"max_reply": "100kB"}, handler)
    assert (called.result.kind, called.result.unsent) == (kind, False)
    assert (called.exchange and called.exchange.status) == status
    assert len(called.seen) == 1


def test_a_dripping_reply_ends_at_the_deadline_with_its_status(call):
    async def drip(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b".")
            await asyncio.sleep(0.02)

    called = call("http", {}, drip, timeout_s=0.6)
    assert (called.result, called.exchange.status) == ("timeout", 200)


def test_an_interim_reply_is_passed_over(call):
    handler = raw(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\nuntil the end")
    assert call("http", {}, handler).result == Answer("until the end")


def test_a_connection_is_used_again(call):
    async def own_port(request):
        return web.Response(text=str(request.transport.get_extra_info("peername")[1]))

    first, second = call("http", {}, own_port, times=2).results
    assert first == second


@pytest.mark.parametrize("begun", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"])
def test_a_connection_that_owes_a_reply_is_not_used_again(call, begun):
    ports = []

    async def stall_the_second(request):
        ports.append(request.transport.get_extra_info("peername")[1])
        if len(ports) == 2:
            request.transport.write(begun)
            await asyncio.Event().wait()
        return web.Response(text="ok")

    called = call("http", {}, stall_the_second, times=3, timeout_s=0.6)
    assert called.results == [Answer("ok"), "timeout", Answer("ok")]
    assert ports[0] == ports[1] != ports[2]


def test_no_pool_limit_holds_requests_back(call):
    barrier = asyncio.Barrier(300)

    async def only_when_all_are_here(request):
        await barrier.wait()
        return web.Response(text="ok")

    called = call("http", {}, only_when_all_are_here, times=300, together=True)
    assert called.results == [Answer("ok")] * 300


def test_a_server_that_is_down_is_an_error_of_its_own(call):
    result = call("http", {"url": "http://127.0.0.1:1/"}, answering()).result
    assert (result.kind, result.unsent) == ("cannot_connect", False)


def test_running_out_of_sockets_is_the_harnesss_trouble(call):
    limits, raised = resource.getrlimit(resource.RLIMIT_NOFILE), []

    def run_out():
        raised.append(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))

    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        result = call("http", {}, answering(), before=run_out).result
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised[0] > 200
    assert (result.kind, result.unsent) == ("out_of_sockets", True)


@pytest.mark.parametrize("certified", ["api.test", "127.0.0.1"])
def test_behind_a_proxy_the_host_and_the_tls_name_are_the_real_ones(
    call, monkeypatch, tmp_path, certified
):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(certified).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    called = call(
        "http",
        {"url": "https://api.test/x"},
        answering(b"ok"),
        tls=tls,
        route=lambda port: ServerRoute(proxy_port=port),
    )

    if certified == "api.test":
        assert (called.result, called.seen[0].headers["Host"]) == (Answer("ok"), "api.test")
    else:
        assert (called.result.kind, called.seen) == ("tls", [])
