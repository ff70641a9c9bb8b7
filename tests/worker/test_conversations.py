import pytest

from stagestorm.errors import SetupError
from stagestorm.plan.cases import Case

F = {"function": "app:f"}
CHAT = """
sessions = []
async def guard(ctx):
    return Out.cancel(reason="no") if ctx.snapshot.input_text == "attack" else Out.ok(text="safe")
async def talk(ctx):
    said = ctx.snapshot
    sessions.append(said.session_id)
    if said.input_text == "fallback":
        ctx.try_emit_event("fallback.used", {})
    if said.input_text == "raise":
        raise KeyError
    heard = " ".join(f"{m.role[0]}:{m.content}" for m in said.messages)
    return Out.ok(text=said.input_text.upper(), heard=heard, extensions=said.extensions)
async def count(ctx):
    return Out.ok(tokens=3)
pipeline = (
    Pipeline()
    .with_stage("guard", guard, Kind.GUARD)
    .with_stage("talk", talk, Kind.WORK, dependencies=("guard",))
    .with_stage("count", count, Kind.WORK, dependencies=("talk",))
)
graph = pipeline.build()
"""
PIPELINE = {"pipeline": "app:pipeline"}


@pytest.mark.parametrize("name", ["pipeline", "graph"])
def test_a_pipeline_hears_all_that_was_said_in_one_session(serve, name):
    case = {
        "messages": [{"role": "system", "content": "r{request_id}"}],
        "extensions": {"id": "{request_id}"},
        "turns": ["a", {"input": "b", "expect": {"talk.text": "B"}}, "c"],
        "expect": {
            "talk.heard": "s:r{request_id} u:a a:A u:b a:B",
            "talk.extensions.id": "{request_id}",
        },
    }
    served = serve(CHAT, {"pipeline": f"app:{name}"}, [case] * 2)
    assert served.outcomes == ["ok", "ok"]
    sessions = served.app.sessions
    assert [sessions.count(session) for session in set(sessions)] == [3, 3]
    assert len(served.stages) == 2 * 3 * 3


def test_a_conversation_has_one_outcome(serve):
    attack = {"input": "attack", "outcome": "blocked"}
    cases = [
        {"turns": ["a", {"input": "b", "expect": {"talk.text": "x"}}, "raise"]},
        {"turns": ["a", "raise", "c"]},
        {"turns": ["fallback", "b"]},
        {"turns": ["a", "attack"], "outcome": "blocked"},
        {"turns": [attack, "b"], "expect": {"talk.heard": "u:attack"}},
        {"turns": ["attack", "b"], "outcome": "any"},
        {"turns": ["fallback", "b"], "expect": {"talk.text": "x"}, "expect_degraded": {}},
    ]
    served = serve(CHAT, PIPELINE, cases)
    assert served.outcomes == ["wrong", "error", "degraded", "blocked", "ok", "wrong", "wrong"]
    assert served.replies[0].detail.input == 'turn 2 of 3: "b"'
    assert served.replies[1].detail.message.startswith("turn 2 of 3")


@pytest.mark.parametrize(
    ("answer", "reply", "result"),
    [
        ("'R'", None, ("ok", None)),
        ("{'id': 'x', 'answer': 'R'}", None, ("ok", None)),
        ("{'choices': [{'message': {'content': 'R'}}]}", None, ("ok", None)),
        ("{'text': 'x', 'a': ['R']}", "a.0", ("ok", None)),
        ("{'text': 'R'}", "a.0", ("wrong", "no_reply")),
        ("{'odd': 'R'}", None, ("ok", "check_crashed")),
    ],
)
def test_where_the_reply_is(serve, answer, reply, result):
    source = f"def f(x, messages): return messages[-1] if messages else {answer}"
    case = {"turns": ["a", "b"], "expect": {"role": "assistant", "content": "R"}}
    served = serve(source, {**F, "reply": reply}, [case])
    assert (*served.outcomes, *served.kinds) == result


def test_a_function_gets_copies_of_what_it_asks_for(serve):
    source = """
    sessions = set()
    def f(x, messages, extensions, session_id):
        sessions.add(session_id)
        messages.append(extensions.pop("k", None))
        return f"{len(messages)} {messages[-1]}"
    """
    cases = [
        {"turns": ["a", "b"], "extensions": {"k": "v"}, "expect": "3 v"},
        {"input": "a", "expect": "1 None"},
    ]
    served = serve(source, F, cases)
    assert (served.outcomes, len(served.app.sessions)) == (["ok", "ok"], 2)


def test_a_first_parameter_named_messages_is_the_input(serve):
    cases = [{"input": ["a"], "expect": 1}]
    assert serve("def f(messages): return len(messages)", F, cases).outcomes == ["ok"]


def test_the_turns_share_one_deadline(serve):
    source = "async def f(x):\n await asyncio.sleep(0.05)\n return x"
    served = serve(source, {**F, "timeout": "200ms"}, [{"turns": list("abcdefgh")}])
    assert served.outcomes == ["timeout"]


def test_grading_is_not_charged_to_the_target(serve):
    source = """
    class f:
        text = "R"
        def __init__(self, x): ...
        @property
        def slow(self): return time.sleep(0.6)
    """
    case = {"turns": [{"input": "a", "expect": {"slow": None}}, "b"]}
    [reply] = serve(source, {**F, "timeout": "500ms"}, [case]).replies
    assert reply.outcome == "ok"
    assert reply.ended_at - reply.started_at < 0.5


def test_the_python_check_sees_each_turn_as_it_was_answered(serve):
    source = """
    shared = {}
    def f(x):
        shared["text"] = x
        return shared
    def check(input, output): return input == output["text"] != "bad"
    """
    served = serve(source, F, [{"turns": ["a", "b"]}, {"turns": ["bad", "b"]}], check="app:check")
    assert served.outcomes == ["ok", "wrong"]
    assert served.replies[1].detail.input.startswith("turn 1 of 2")


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"input": "a", "turns": ["b"]}, "both input and turns"),
        ({"turns": []}, r"turns: is empty"),
        ({"turns": [{"inptu": "a"}]}, "Did you mean 'input'"),
        ({"turns": [{"input": "a", "expect": "x"}], "expect": "y"}, r"both give '\$'"),
        ({"turns": [{"input": "a", "expect": {"tak.text": 1}}, "b"]}, r"turns\[0\].*mean 'talk'"),
        ({"input": "a", "messages": [{"role": "user"}]}, "needs the key 'content'"),
    ],
)
def test_bad_conversations(serve, case, said):
    with pytest.raises(SetupError, match=said):
        serve(CHAT, PIPELINE, [case])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"input": "a", "outcome": "any"}, True),
        ({"input": "a", "outcome": "blocked"}, False),
        ({"turns": ["b", "a"], "outcome": "blocked"}, True),
        ({"turns": [{"input": "a", "outcome": "blocked"}]}, False),
    ],
)
def test_whether_a_case_expects_an_answer(case, expected):
    case = Case.model_validate(case)
    assert (case.input, case.expects_answer) == ("a", expected)
