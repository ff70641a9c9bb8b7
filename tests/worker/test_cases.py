import sys

import pytest

from stagestorm.errors import SetupError
from stagestorm.targets.pipeline import PipelineKind
from stagestorm.worker.case_generator import CaseGenerator, write_generated
from stagestorm.worker.case_store import CaseStore, write_case_store

PIPELINE = PipelineKind.model_validate("app:build")
SOURCE = """
import itertools, random

def endless():
    for number in itertools.count():
        yield {"input": "x" * 20_000 + str(number), "tags": ["even" if number % 2 == 0 else "odd"]}

def shuffled(seed):
    return [str(random.random()), str(seed)]

async def awaited():
    yield "a"
    yield "b"

def empty(): return []
def breaks(): yield "a"; raise KeyError("gone")
def misspelt(): yield {"input": "a", "expcet": {}}
def binary(): yield b"a"
def weighted(): yield {"input": "a", "weight": 2}
"""


@pytest.fixture
def generate(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "made.py").write_text(SOURCE)

    def generate(name, seed=0):
        path = tmp_path / f"cases-{seed}"
        facts = write_generated(
            CaseGenerator(f"made:{name}", [str(tmp_path)], seed, 4, PIPELINE, str(path))
        )
        return [case.input for case in CaseStore(path)], facts

    yield generate
    sys.modules.pop("made", None)


def test_an_endless_generator_gives_one_case_for_each_request(generate):
    inputs, facts = generate("endless")
    assert [text.lstrip("x") for text in inputs] == ["0", "1", "2", "3"]
    assert facts.tags == {"even": [0, 2], "odd": [1, 3]}


def test_the_same_seed_gives_the_same_cases(generate):
    assert generate("shuffled", 1)[0] == generate("shuffled", 1)[0] != generate("shuffled", 2)[0]


def test_an_async_generator(generate):
    assert generate("awaited")[0] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("empty", "yields no case"),
        ("breaks", r"at case 1: KeyError: 'gone' \(.*made.py, line"),
        ("misspelt", "Did you mean 'expect'"),
        ("binary", "only what JSON can"),
        ("weighted", "cannot have a weight"),
        ("endles", "Did you mean 'endless'"),
    ],
)
def test_a_bad_generator_is_named(generate, name, said):
    with pytest.raises(SetupError, match=said):
        generate(name)


def test_a_store_tells_whether_any_case_has_a_key(tmp_path):
    write_case_store(path := tmp_path / "cases", ["inconsistent", {"input": "a", "tags": ["b"]}])
    assert (CaseStore(path).mentions("tags"), CaseStore(path).mentions("consistent")) == (
        True,
        False,
    )
