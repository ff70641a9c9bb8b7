import subprocess
import sys

import pytest

F = {"function": "app:f"}
HURRIED = {**F, "timeout": "50ms"}
STREAM = """
class f:
    def __init__(self, text): self.chunks = list(text)
    def __aiter__(self): return self
    async def __anext__(self):
        if not self.chunks: raise StopAsyncIteration
        return self.chunks.pop(0)
"""


@pytest.mark.parametrize(
    "source",
    [
        "async def f(x): return x",
        "def f(x): return x",
        "def f(): return lambda x: x",
        "def f(x): yield from x",
        "async def f(x):\n for c in x: yield c.encode()",
        "def f(x): return map(str, x)",
        "from concurrent.futures import Future\ndef f(x): r = Future(); r.set_result(x); return r",
        STREAM,
    ],
)
def test_an_answer_is_read_to_its_end(serve, source):
    cases = [{"input": text, "expect": "hi"} for text in ("hi", "ho")]
    assert serve(source, F, cases).outcomes == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("def f(x): sys.exit(1)", "SystemExit"),
        ("async def f(x): sys.exit(1)", "SystemExit"),
        ("async def f(x): raise asyncio.CancelledError", "CancelledError"),
        ("def f(x): next(iter(()))", "RuntimeError"),
        ("def f(x): yield x; raise KeyError", "KeyError"),
        ("def f(x): raise ExceptionGroup('', [KeyError()])", "KeyError"),
        ("def f(k=3): return lambda x: x", "not_an_answer"),
        ("@contextlib.contextmanager\ndef f(k=3): yield str", "not_an_answer"),
        ("@contextlib.asynccontextmanager\nasync def f(k=3): yield str", "not_an_answer"),
        ("class Bot:\n def __call__(self, x): ...\ndef f(k=3): return Bot()", "not_an_answer"),
    ],
)
def test_errors(serve, source, kind):
    served = serve(source, F)
    assert (served.outcomes, served.kinds) == (["error"], [kind])


def test_blocking_calls_do_not_queue(serve):
    source = "everyone = threading.Barrier(50, timeout=5)\ndef f(x): everyone.wait()"
    assert serve(source, F, ["hi"] * 50, together=True).outcomes == ["ok"] * 50


def test_request_id_metadata_and_args(serve):
    source = "def f(x, metadata, k): return f'{x} {metadata[\"user\"]} {k}'"
    case = {"input": "q{request_id}", "metadata": {"user": "u{request_id}"}}
    cases = [{**case, "expect": text} for text in ("q0 u0 3", "q{request_id} u1 3", "q0 u0 3")]
    assert serve(source, {**F, "args": {"k": 3}}, cases).outcomes == ["ok", "ok", "wrong"]


SLOW = """
ended = []
async def f(x):
    try:
        await asyncio.sleep(0.2)
        ended.append("abandon")
    except asyncio.CancelledError:
        ended.append("cancel")
"""


@pytest.mark.parametrize("policy", ["cancel", "abandon"])
def test_the_deadline(serve, policy):
    served = serve(SLOW, {**HURRIED, "on_timeout": policy}, until=lambda app: app.ended)
    assert (served.outcomes, served.app.ended) == (["timeout"], [policy])


def test_an_answer_that_held_the_loop_past_its_deadline_is_a_timeout(serve):
    assert serve("async def f(x): time.sleep(0.1)", HURRIED).outcomes == ["timeout"]


def test_an_endless_stream_is_closed_at_the_deadline(serve):
    source = """
    ended, kept_from_collection = [], []
    def stream():
        try:
            while True: yield time.sleep(0.001)
        finally:
            ended.append(1)
    def f(x):
        kept_from_collection.append(stream())
        return kept_from_collection[-1]
    """
    served = serve(source, {**F, "timeout": "500ms"}, until=lambda app: app.ended)
    assert served.outcomes == ["timeout"]


def test_an_answer_that_cannot_be_shown_still_gets_its_reply(serve):
    source = "class f:\n def __init__(self, x): ...\n def __repr__(self): raise KeyError"
    assert serve(source, F, [{"input": "a", "outcome": "blocked"}]).outcomes == ["wrong"]


def test_details_hide_secrets(serve):
    target = {**F, "args": {"api_key": "sk-12345"}}
    [reply] = serve("def f(x, api_key): raise OSError(f'bad {api_key}')", target).replies
    assert reply.detail.message == "bad ***"


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("return output == 'good'", ["python_check", None]),
        ("assert output == 'good'", ["python_check", None]),
        ("return None if output == 'good' else f'got {output}'", ["python_check", None]),
        ("if output != 'good': return False", ["python_check", None]),
        ("if output == 'good': return True", ["check_crashed", None]),
        ("return re.search('good', output)", ["check_crashed"] * 2),
        ("output == 'good'", ["check_crashed"] * 2),
        ("\n  def has(c): return c in output\n  all(map(has, 'go'))", ["check_crashed"] * 2),
        ("good = output.startswith('good'); return None", ["check_crashed"] * 2),
        ("import unittest; unittest.TestCase().assertIn('g', output)", ["python_check", None]),
        ("raise KeyError", ["check_crashed"] * 2),
        ("raise BaseException", ["check_crashed"] * 2),
    ],
)
def test_the_python_check(serve, body, kinds):
    source = f"def f(x): return x\ndef check(input, output):\n {body}"
    served = serve(source, F, ["bad", "good"], check="app:check")
    assert served.kinds == kinds
    assert [r.checked for r in served.replies] == [kind != "check_crashed" for kind in kinds]


def test_a_python_check_is_refused_where_its_asserts_would_be_stripped(tmp_path):
    (tmp_path / "app.py").write_text("def check(input, output): assert output")
    script = (
        "from stagestorm.worker.build import import_code\n"
        "from stagestorm.plan.model import Plan\n"
        "plan = Plan.model_construct(check='app:check')\n"
        f"print(*import_code(plan, [{str(tmp_path)!r}]).problems)"
    )
    said = subprocess.check_output([sys.executable, "-O", "-c", script], text=True)
    assert "would strip the asserts" in said


def test_a_returned_failure_whose_error_is_not_text_gets_its_reply(serve):
    served = serve("def f(q): return Out.fail(OSError('down'))", {"function": "app:f"})
    assert (served.kinds, served.replies[0].detail.message) == (["stage_failed"], "down")
