import json
import subprocess
import sys

import pytest

from command import Command
from setup_errors import keys_of
from stagestorm.errors import SetupError

# Stageflow warns of PipelineBuilder, which users still have.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:DeprecationWarning")

ECHO = """
from stageflow.pipeline.builder import PipelineBuilder
closed = []
class Echo:
    async def execute(self, ctx):
        return Out.ok(text=ctx.snapshot.input_text)
class OldEcho:
    async def execute(self, ctx):
        return Out.ok(text=ctx.input_text)
pipeline = Pipeline().with_stage("echo", Echo, Kind.WORK)
graph = pipeline.build()
builder = PipelineBuilder("old").with_stage("echo", OldEcho)
def plain(top_k=1):
    return pipeline
def with_own_loop():
    coroutine = later()
    with contextlib.closing(coroutine):
        return asyncio.run(coroutine)
async def later():
    return graph
@contextlib.contextmanager
def managed():
    yield pipeline
    closed.append(1)
@contextlib.asynccontextmanager
async def async_managed():
    yield pipeline
    closed.append(1)
"""
NAMES = ["pipeline", "graph", "builder", "plain", "with_own_loop", "later", "managed"]


@pytest.mark.parametrize("name", [*(f"app:{name}" for name in NAMES), "app.py:async_managed"])
def test_every_way_to_name_a_pipeline(serve, name):
    cases = [{"input": text, "expect": {"echo.text": "a"}} for text in "ab"]
    served = serve(ECHO, {"pipeline": name}, cases)
    assert served.outcomes == ["ok", "wrong"]
    rows = [(row.request, row.stage, row.status) for row in served.stages]
    assert rows == [(0, "echo", "ok"), (1, "echo", "ok")]
    assert len(served.app.closed) == ("managed" in name)
    assert served.app.pipeline.stages["echo"].runner is served.app.Echo


@pytest.mark.parametrize(
    ("source", "target", "said"),
    [
        ("", {"function": "ap:f"}, "no module 'ap'.*Did you mean 'app'"),
        ("", {"function": "ap.py:f"}, "no file ap.py.*Did you mean 'app.py'"),
        ("def answer(x): ...", {"function": "app:anser"}, "Did you mean 'answer'"),
        ("def f(:", {"function": "app:f"}, r"SyntaxError.*app.py, line 2"),
        ("import absent", {"function": "app:f"}, r"'absent'.*app.py, line 2"),
        ("sys.exit(3)", {"function": "app:f"}, r"SystemExit: 3.*app.py, line 2"),
        ("def f():\n re.compile('(')", {"pipeline": "app:f"}, r"not build.*app.py, line 3"),
        ("def f(): return 3", {"pipeline": "app:f"}, "not a Stageflow Pipeline"),
        ("def f(a, b): ...", {"function": "app:f"}, "must take the case's input"),
        (ECHO, {"function": "app:pipeline"}, "Name it under target.pipeline"),
        (ECHO, {"pipeline": "app:plain", "args": {"topk": 1}}, "Did you mean 'top_k'"),
        (ECHO, {"pipeline": "app:graph", "interceptors": "app:closed"}, "its own interceptors"),
        (ECHO, {"pipeline": "app:graph", "degraded_when": {"eco.a": 1}}, "Did you mean 'echo'"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_code_that_cannot_be_used(serve, source, target, said):
    with pytest.raises(SetupError, match=said):
        serve(source, target)


@pytest.mark.parametrize(
    ("name", "value"), [("messages", [{"role": "user", "content": "a"}]), ("extensions", {"a": 1})]
)
def test_a_part_of_a_case_that_the_function_does_not_take_is_refused(serve, name, value):
    source = f"def deaf(q, **rest): return q\ndef hears(q, {name}): return {name}"
    cases = ["first", {"input": "a", name: value, "expect": {"$": {"equals": value}}}]
    with pytest.raises(SetupError) as refusal:
        serve(source, {"function": "app:deaf"}, cases)
    assert keys_of(refusal) == [("cases", 1, name)]
    assert serve(source, {"function": "app:hears"}, cases).outcomes == ["ok", "ok"]


def test_a_users_file_does_not_hide_a_library_that_a_kind_needs(tmp_path):
    (tmp_path / "multidict.py").write_text("def check(input, output): pass")
    target = {"http": "http://127.0.0.1:9/"}
    plan = {"target": target, "check": "multidict.py:check", "load": "smoke"}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    done = Command(tmp_path, "check", "plan.yaml").finish()
    assert done.code == 0, done.stderr


def test_an_actor_imports_no_library_that_only_the_command_needs():
    program = (
        "import sys, stagestorm.worker.actor\n"
        "print(*sys.modules.keys() & {'numpy', 'pandas', 'pyarrow', 'rich', 'locust'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
