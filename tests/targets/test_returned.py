"""What a function or a pipeline returns: streams in it, and failures that were not raised."""

import pytest

from stagestorm.errors import SetupError

F = {"function": "app:f"}
PRELUDE = """
import dataclasses, flask, httpx, itertools, types
from types import SimpleNamespace as Ns
from openai.types.chat import ChatCompletion
def tokens(text): return ({"token": letter} for letter in text)
async def later(text):
    for letter in text: yield letter
def completion(text, reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": reason}
    return ChatCompletion.construct(choices=[choice])
class TextStreamManager(contextlib.nullcontext): ...
class Own(Ns):
    def __iter__(self): yield from self.said
class Chat(Ns):
    response_gen = property(lambda self: iter(self.said))
@dataclasses.dataclass(frozen=True, slots=True)
class Box: stream: object
"""


def returning(value):
    return f"{PRELUDE}def f(x): return {value}"


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ("tokens(x)", "$"),
        ("{'stream': tokens(x)}", "stream"),
        ("(1, [later(x)])", "1.0"),
        ("Box(tokens(x))", "stream"),
        ("Own(said=x)", "$"),
        ("types.MappingProxyType({'own': Own(said=x)})", "own"),
        ("TextStreamManager(later(x))", "$"),
        ("{'chat': Chat(said=x)}", "chat"),
        ("Ns(response_gen=iter(x), ids=itertools.count())", "response_gen"),
        ("flask.Response((f'data: {c}\\n\\n' for c in x), mimetype='text/event-stream')", "$"),
        ("Ns(status_code=200, headers={}, body_iterator=later(x))", "$"),
        (
            "httpx.Response(200, text=f'data: {x}', headers={'content-type': 'text/event-stream'})",
            "$",
        ),
    ],
)
def test_a_stream_is_joined_and_timed_wherever_it_is(serve, value, path):
    cases = [{"input": x, "expect": {path: {"not_contains": "bad"}}} for x in ("good", "a bad one")]
    served = serve(returning(value), F, cases)
    assert served.outcomes == ["ok", "wrong"]
    assert served.replies[0].exchange.first_token_ms > 0


def test_a_stage_may_pass_on_a_stream(serve):
    source = f"""{PRELUDE}
async def a(ctx): return Out.ok(text=later(ctx.snapshot.input_text))
async def b(ctx): return Out.ok(text=ctx.inputs.get_from("a", "text"))
p = Pipeline().with_stage("a", a, Kind.WORK).with_stage("b", b, Kind.WORK, dependencies=("a",))
"""
    cases = [{"input": text, "expect": {"b.text": "hi"}} for text in ("hi", "ho")]
    assert serve(source, {"pipeline": "app:p"}, cases).outcomes == ["ok", "wrong"]


def test_consistent_compares_what_an_iterator_gave(serve):
    source = (
        "n = itertools.count()\n" + "def f(x): return {'s': iter('ab' if next(n) < 4 else 'b')}"
    )
    assert serve(PRELUDE + source, F, ["a", "b"], consistent=True).kinds == ["inconsistent"] * 2


def test_an_iterator_that_is_out_of_reach_is_not_taken_for_consistent(serve):
    with pytest.raises(SetupError, match=r"iterator at a\.a\.a\.stream"):
        serve(returning("Ns(a=Ns(a=Ns(a=Box(tokens(x)))))"), F, consistent=True)


@pytest.mark.parametrize(
    ("expect", "more", "result"),
    [
        ({}, {}, (None, False)),
        ({"name": "n"}, {}, (None, True)),
        ({"rows": {"not_contains": "ab"}}, {}, ("check_crashed", False)),
        ({"$": {"not_contains": "ab"}}, {}, ("check_crashed", False)),
        ({}, {"consistent": True}, ("check_crashed", False)),
        ({}, {"check": "app:check"}, ("check_crashed", False)),
    ],
)
def test_a_stream_that_cannot_be_joined_is_never_checked(serve, expect, more, result):
    source = returning("{'name': 'n', 'rows': ({'t': c} for c in x)}\ndef check(i, o): return True")
    [reply] = serve(source, F, [{"input": "ab", "expect": expect}], **more).replies
    assert (reply.detail and reply.detail.kind, reply.checked) == result


def test_a_stream_that_ends_with_no_text_is_an_error_unless_it_is_wrong(serve):
    cases = [
        {"input": "a", "expect": {"$": {check: "x"}}} for check in ("not_contains", "contains")
    ]
    assert serve(returning("iter(['data: [DONE]\\n\\n'])"), F, cases).outcomes == ["error", "wrong"]


@pytest.mark.parametrize(
    ("value", "stream", "outcome"),
    [
        ("iter([])", {}, "error"),
        ("iter(['', ''])", {}, "error"),
        ("iter([{'type': 'status', 'message': 'Searching'}, {'type': 'done'}])", {}, "error"),
        ("iter([{'type': 'status'}, {'type': 'done'}])", {"join": False}, "ok"),
        ("iter([])", {"join": False}, "ok"),
        ("{'sources': iter([])}", {}, "ok"),
    ],
)
def test_a_stream_with_no_text_is_an_error_from_the_first_request(serve, value, stream, outcome):
    assert serve(returning(value), {**F, "stream": stream}).outcomes == [outcome]


@pytest.mark.parametrize(
    "value",
    [
        "iter([{'token': 'a b'}, {'type': 'final', 'answer': 'a bad one'}])",
        "iter([{'token': 'a b'}, {'type': 'done', 'token': 'ad one'}])",
        "{'s': iter(['data: a b\\n\\n', 'event: done\\ndata: ad one\\n\\n'])}",
        "Ns(a=Ns(a=Ns(a=Box(later('bad')))))",
    ],
)
def test_not_contains_does_not_hold_of_text_that_was_not_joined(serve, value):
    case = {"input": "a", "expect": {"$": {"not_contains": "bad"}}}
    assert serve(returning(value), F, [case]).outcomes == ["wrong"]


@pytest.mark.parametrize("target", [F, {"pipeline": "app:p"}])
def test_the_plan_names_a_streams_text(serve, target):
    source = (
        returning("{'s': {'s': ({'t': c} for c in x)}}")
        + """
async def s(ctx): return Out.ok(**f(ctx.snapshot.input_text)["s"])
p = Pipeline().with_stage("s", s, Kind.WORK)
"""
    )
    cases = [{"input": text, "expect": {"s.s": "hi"}} for text in ("hi", "ho")]
    assert serve(source, {**target, "stream": {"text": "t"}}, cases).outcomes == ["ok", "wrong"]


def test_a_path_leads_to_a_streams_other_events(serve):
    source = returning("iter([{'sources': ['a']}, {'token': 'b'}])")
    case = {"input": "a", "expect": {"$": "b", "text": "b", "events.0.sources": ["a"]}}
    assert serve(source, F, [case]).outcomes == ["ok"]


def test_a_stream_that_stalls_keeps_its_first_token(serve):
    source = "async def f(x):\n yield x\n await asyncio.sleep(60)"
    [reply] = serve(source, {**F, "timeout": "200ms"}).replies
    assert (reply.outcome, reply.exchange.output_tokens) == ("timeout", 1)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("KeyError()", "KeyError"),
        ("iter(['a', KeyError()])", "KeyError"),
        ("(None, KeyError())", "KeyError"),
        ("{'answer': '', 'error': KeyError()}", "KeyError"),
        ("{'answer': 'a', 'error': KeyError()}", None),
        ("{'status_code': 503, 'error': 'down'}", "http_503"),
        ("{'status_code': 503, 'url': 'a'}", None),
        ("{'choices': ['a', 'b'], 'usage': {}}", None),
        ("{'object': 'response', 'text': 'a'}", None),
        ("{'type': 'message', 'text': 'a', 'stop_reason': 'end_turn'}", None),
        ("{'model': 'm', 'done': True, 'response': {'a': 1}}", None),
        ("Out.fail('no')", "stage_failed"),
        ("Out.retry('no')", "retry_not_retried"),
        ("{'a': Out.ok(), 'b': Out.fail('no')}", "stage_failed"),
        ("httpx.Response(503)", "http_503"),
        ("httpx.Response(429)", "http_429"),
        ("flask.Response(status=500)", "http_500"),
        ("({'error': 'no'}, 500)", "http_500"),
        ("('text', 500)", None),
        ("{'raw': httpx.Response(200, text='a')}", None),
        ("Ns(status=502, headers={})", "http_502"),
        ("{'statusCode': 500, 'body': ''}", "http_500"),
        ("completion('')", "empty_answer"),
        ("completion('').model_dump()", "empty_answer"),
        ("completion('a', 'insufficient_system_resource')", "error_reported"),
        ("{'type': 'message', 'content': [], 'stop_reason': 'end_turn'}", "empty_answer"),
        ("{'s': iter([{'error': 'no'}])}", "error_reported"),
        ("completion('a')", None),
        ("Out.ok()", None),
        ("httpx.Response(200)", None),
        ("{'choices': ['a', 'b'], 'status': 500}", None),
        ("{'candidates': [], 'done': True}", None),
    ],
)
def test_a_failure_that_is_returned_is_an_error(serve, value, kind):
    served = serve(returning(value), F)
    assert (served.outcomes, served.kinds) == (["error" if kind else "ok"], [kind])


def test_a_case_may_expect_a_4xx(serve):
    cases = [{"input": status, "expect": {"status_code": status}} for status in (404, 500)]
    assert serve(returning("httpx.Response(int(x))"), F, cases).outcomes == ["ok", "error"]
