import logging

import pytest

from setup_errors import keys_of
from stagestorm.errors import SetupError

APP = """
log = []
def plain(name): return name
async def later(name): return name
@contextlib.contextmanager
def managed(name, uses=None):
    log.append(f"open {name}")
    yield name
    log.append(f"close {name}")
@contextlib.asynccontextmanager
async def pool(name, uses=None):
    with managed(name):
        yield name + str(uses or "")
class Client:
    def __enter__(self): log.append("entered")
    def __exit__(self, *_): pass
    def __str__(self): return "client"
def broken(): raise OSError("refused")
SHARED = "shared"

def answer(text, db): return str(db)
def make(db): return lambda text: str(db)
def build(db):
    async def echo(ctx): return Out.ok(text=str(db))
    return Pipeline().with_stage("echo", echo, Kind.WORK)
"""
ANSWER = {"function": "app:answer"}


def made(factory, **args):
    return {"factory": f"app:{factory}", "args": args}


@pytest.mark.parametrize(
    ("target", "path"),
    [(ANSWER, "$"), ({"function": "app:make"}, "$"), ({"pipeline": "app:build"}, "echo.text")],
)
def test_arguments_are_made_once_and_closed_in_reverse(serve, target, path):
    db = [
        made("pool", name="b", uses=made("managed", name="a")),
        {"deep": made("later", name="c")},
        made("managed", name="d"),
        {"factory": "app:SHARED"},
        {"factory": "Berlin"},
    ]
    case = {
        "input": "hi",
        "expect": {path: "['ba', {'deep': 'c'}, 'd', 'shared', {'factory': 'Berlin'}]"},
    }
    served = serve(APP, {**target, "args": {"db": db}}, [case] * 2)
    assert served.outcomes == ["ok", "ok"]
    assert served.app.log == ["open a", "open b", "open d", "close d", "close b", "close a"]


def test_a_client_is_entered_but_a_lock_is_not_taken(serve):
    source = APP + "def f(text, db, lock): return f'{db} {lock.locked()}'"
    args = {"db": made("Client"), "lock": {"factory": "asyncio:Lock"}}
    cases = [{"input": "a", "expect": "client False"}]
    served = serve(source, {"function": "app:f", "args": args}, cases)
    assert (served.outcomes, served.app.log) == (["ok"], ["entered"])


@pytest.mark.parametrize(
    ("db", "below", "said"),
    [
        (made("plan"), (), "Did you mean 'plain'"),
        ([1, made("broken")], (1,), "OSError: refused"),
        (made("plain", name=made("broken")), ("args", "name"), "refused"),
        (made("plain", nam=1), (), "Did you mean 'name'"),
        (made("plain"), (), "missing a required argument: 'name'"),
        ({"factory": "app:plain", "name": 1}, (), "Put the factory's arguments under args"),
        ({"factory": "app:plain", "args": [1]}, (), "must be a mapping"),
        ({"factory": "app.plain"}, (), "Write module:name"),
        (made("SHARED", name=1), (), "cannot take args"),
    ],
)
def test_a_bad_factory_is_named_by_its_key(serve, db, below, said):
    with pytest.raises(SetupError, match=said) as refusal:
        serve(APP, {**ANSWER, "args": {"db": db}})
    assert keys_of(refusal) == [("target", "args", "db", *below, "factory")]


def test_a_stage_instance_keeps_its_state_in_a_module_with_side_effects(
    serve, tmp_path, monkeypatch
):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "first_number.py").write_text("FIRST = 10")
    source = """
    import logging, pathlib
    sys.path.insert(0, str(pathlib.Path(__file__).parent / "lib"))
    logging.basicConfig(level=logging.INFO)
    from first_number import FIRST
    class Counter:
        name, kind, count = "count", Kind.WORK, FIRST
        async def execute(self, ctx):
            self.count += 1
            return Out.ok(n=self.count)
    def build(): return Pipeline().with_stage("count", Counter(), Kind.WORK)
    """
    cases = [{"input": "a", "expect": {"count.n": n}} for n in (11, 12)]
    assert serve(source, {"pipeline": "app:build"}, cases).outcomes == ["ok", "ok"]
