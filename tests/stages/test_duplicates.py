import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stageflow.testing import create_test_stage_context

from stagestorm.stages import DeduplicationStage

CTX = create_test_stage_context()


def dedupe(items, **options):
    return asyncio.run(DeduplicationStage(source=lambda ctx: items, **options).execute(CTX)).data


def test_by_default_only_identical_items_go():
    data = dedupe(["a b", "A b", b"a b", "a b", b"a b"])
    assert (data["items"], data["exact"], data["fuzzy"]) == (["a b", "A b", b"a b"], 2, 0)
    assert data["duplicates"][0] == {"index": 3, "of": 0, "similarity": 1.0, "kind": "exact"}


def test_a_copy_of_a_near_duplicate_points_at_the_item_that_was_kept():
    items = [{"t": "a b c d e f"}, {"t": "A, b c d e g!"}, {"t": "A, b c d e g!"}]
    data = dedupe(items, similarity=0.6, text=lambda item: item["t"])
    assert data["items"] == items[:1]
    assert data["duplicates"] == [
        {"index": index, "of": 0, "similarity": 0.6, "kind": "fuzzy"} for index in (1, 2)
    ]


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("今天的天气非常好我们去公园散步吧", "今天的天气非常好我们去公园散步啊", True),
        ("Straße ﬁve", "STRASSE five", True),
        ("काम", "कीमा", False),
        ("!!!", "???", False),
        ("yes", "no", False),
    ],
)
def test_other_scripts_and_short_texts(one, other, alike):
    assert dedupe([one, other], similarity=0.8)["fuzzy"] == alike


@given(
    st.lists(st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=10), max_size=25),
    st.sampled_from([0.1, 0.3, 0.5, 2 / 3, 0.7, 0.8, 1]),
)
def test_the_result_is_that_of_comparing_every_pair(items, least):
    kept = []
    for words in items:
        if all(len({*words} & {*other}) / len({*words, *other}) < least for other in kept):
            kept.append(words)
    data = dedupe(items, similarity=least, shingle_size=1, text=" ".join)
    assert data["items"] == kept
    assert data["exact"] + data["fuzzy"] == len(items) - len(kept)


def test_bad_input_and_arguments():
    assert dedupe("text")["code"] == dedupe(["a", 1])["code"] == "bad_input"
    for similarity in (0, 80, "0.8"):
        with pytest.raises(ValueError, match="similarity"):
            DeduplicationStage(similarity=similarity)
