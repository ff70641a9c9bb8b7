import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stageflow import StageStatus
from stageflow.testing import create_test_stage_context

from stagestorm.stages import FilterValidationStage

FIELDS = {"topic": str, "year": int, "rating": float, "public": bool}
CTX = create_test_stage_context()


def validate(where):
    return asyncio.run(FilterValidationStage(FIELDS, source=lambda ctx: where).execute(CTX))


@pytest.mark.parametrize(
    ("where", "normal"),
    [
        (None, None),
        ("{}", None),
        ('{"topic": ""}', {"topic": {"$eq": ""}}),
        ({"public": False}, {"public": {"$eq": False}}),
        ({"$or": [{"year": 0.0}]}, {"year": {"$eq": 0}}),
        ({"$or": [{"year": {"$gt": 3}}, {"year": {"$lt": 2}}]},) * 2,
        ({"$and": [{"year": {"$gt": 3}}, {"rating": {"$lt": 2.5}}]},) * 2,
        ({"rating": {"$in": [1, 1.5]}}, {"rating": {"$in": [1.0, 1.5]}}),
        (
            {"year": {"$gte": 1, "$lte": 1}},
            {"$and": [{"year": {"$gte": 1}}, {"year": {"$lte": 1}}]},
        ),
    ],
)
def test_a_valid_filter_is_put_as_chroma_wants_it(where, normal):
    assert repr(validate(where).data) == repr({"filter": normal})


@pytest.mark.parametrize(
    ("where", "code", "said"),
    [
        ({"year": {"gte": 1}}, "operator_unknown", "Did you mean $gte?"),
        ({"topic": {"equals": "a"}}, "operator_unknown", "Did you mean $eq?"),
        ({"OR": [{"year": 1}]}, "operator_unknown", "Did you mean $or?"),
        ({"$not": {"year": 1}}, "operator_unknown", "Use one of $and, $or."),
        ({"$or": [{"year": 1}, {"topik": "a"}]}, "field_unknown", "filter.$or.1: there is no"),
        ({"year": "2020"}, "value_invalid", "Use a whole number."),
        ({"year": True}, "value_invalid", "True"),
        ({"year": {"$gt": 2.5}}, "value_invalid", "2.5"),
        ({"year": 2**63}, "value_invalid", "filter.year"),
        ('{"rating": NaN}', "value_invalid", "nan"),
        ({"topic": None}, "value_invalid", "None"),
        ({"topic": {"$gt": "a"}}, "value_invalid", "compares numbers"),
        ({"topic": {"$in": []}}, "value_invalid", "one value or more"),
        ({"year": {"$gt": 2, "$lte": 2}}, "range_empty", "$gt 2 and $lte 2"),
        ({"$and": [{"year": {"$gte": 3}}, {"year": {"$lte": 2}}]}, "range_empty", "no year is"),
        ({"$or": [{"year": {"$gt": 2, "$lt": 1}}, {"year": 1}]}, "range_empty", "filter.$or.0"),
        ({"year": {}}, "malformed", "no condition"),
        ({"$and": [{}]}, "malformed", "filter.$and.0"),
        ([], "malformed", "not a mapping"),
        ("", "malformed", "not JSON"),
        ('{"year": 1, "year": 2}', "malformed", "given twice"),
        pytest.param("[" * 100_000, "malformed", "not JSON", id="deep-text"),
        pytest.param('{"$or":[' * 20 + '{"year":1}' + "]}" * 20, "too_large", "deep", id="deep"),
        ({"year": {"$in": list(range(201))}}, "too_large", "200 values"),
    ],
)
def test_an_invalid_filter_is_a_named_error(where, code, said):
    output = validate(where)
    assert (output.status, output.data["code"]) == (StageStatus.FAIL, f"filter_{code}")
    assert output.error.startswith(f"filter_{code} at ")
    assert said in output.error


VALUES = st.sampled_from(["a", 1, 2, 2.5, True, None, [1, 2.5], ["a"], []])
OPERATORS = st.sampled_from(["$eq", "$ne", "$in", "$nin", "$gt", "$lte", "$bad"])
CONDITIONS = VALUES | st.dictionaries(OPERATORS, VALUES, max_size=2)
LEAVES = st.dictionaries(st.sampled_from(list(FIELDS)), CONDITIONS, min_size=1, max_size=2)


@given(LEAVES | st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(LEAVES, max_size=2)))
def test_whatever_passes_stays_the_same_when_checked_again(where):
    output = validate(where)
    if output.status is StageStatus.OK:
        assert validate(output.data["filter"]).data == output.data
    else:
        assert output.data["code"].startswith("filter_")


@pytest.mark.parametrize("fields", [{}, ["year"], {"$year": int}, {"year": list}])
def test_bad_fields_are_refused(fields):
    with pytest.raises(ValueError, match="fields"):
        FilterValidationStage(fields, source="plan.where")
