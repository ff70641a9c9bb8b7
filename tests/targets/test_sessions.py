"""Conversations with a server, and its streams."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Echo(BaseHTTPRequestHandler):
    """Starts a session if there is no cookie, and tells what it was sent."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = {"text": "t", "body": body, "headers": dict(self.headers), "order": {"id": 7}}
        self.send_response(200)
        if "sid" not in self.headers.get("Cookie", ""):
            self.send_header("Set-Cookie", f"sid={body['q']}; Secure")
            self.send_header("Set-Cookie", "other=1; Path=/elsewhere")
            self.send_header("X-Session", "s1")
        streams = self.path == "/stream"
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write(
            (f"data: {json.dumps(said)}\n\n" if streams else json.dumps(said)).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_conversation_keeps_its_own_cookies(serve, url):
    http = {"url": url, "body": {"q": "{input}"}, "headers": {"Cookie": "mine=1"}}
    first = {"input": "u{request_id}", "expect": {"headers.Cookie": "mine=1"}}
    talk = {"turns": [first, "b", "c"], "expect": {"headers.Cookie": "mine=1; sid=u{request_id}"}}
    served = serve("", {"http": http}, [talk, talk, first], together=True)
    assert served.outcomes == ["ok"] * 3


@pytest.mark.parametrize(("path", "at"), [("/", ""), ("/stream", "events.0.")])
def test_a_later_turn_uses_values_from_a_reply(serve, url, path, at):
    http = {
        "url": url + path,
        "body": {"q": "{input}", "order": "{reply.order.id}"},
        "headers": {"Token": "{reply.headers.x-session}"},
    }
    first = {f"{at}body": {"equals": {"q": "a"}}, f"{at}headers": {"not_contains": "Token"}}
    later = {f"{at}body": {"equals": {"q": "Cancel 7", "order": 7}}, f"{at}headers.Token": "s1"}
    cases = [
        {
            "turns": [{"input": "a", "expect": first}, "b", "Cancel {reply.order.id}"],
            "expect": later,
        },
        {"turns": ["a", "{reply.ordre}"]},
    ]
    assert serve("", {"http": http}, cases).kinds == [None, "missing_in_reply"]
