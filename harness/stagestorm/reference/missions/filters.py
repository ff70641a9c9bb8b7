"""The pipeline of enrich-010, which finds articles in Chroma by a filter, with its cases."""

import itertools
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from random import Random
from typing import TYPE_CHECKING, Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.json_api import RejectedError, UnavailableError, open_session
from stagestorm.reference.missions.collection import Collection
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import FilterValidationStage, RetryStage

if TYPE_CHECKING:
    import pandas as pd

_Article = dict[str, Any]
_FIELDS = {"topic": str, "year": int, "rating": float, "public": bool}
_TOPICS = ("billing", "shipping", "returns", "technical", "legal")


def _article(random: Random) -> _Article:
    topic, year = random.choice(_TOPICS), random.randint(2015, 2024)
    rating, public = random.randint(2, 10) / 2, random.random() < 0.5
    return {"topic": topic, "year": year, "rating": rating, "public": public}


_ARTICLES = {f"{number:03}": _article(Random(number)) for number in range(120)}


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using Chroma at CHROMA_URL. Its input is a filter, as JSON."""
    fragile = is_fragile(variant)
    async with open_session() as session:
        articles = await Collection.named(session, "articles", len(_ARTICLES))
        vectors = [[1.0, float(id)] for id in _ARTICLES]
        texts = {id: f"Article {id}" for id in _ARTICLES}
        await articles.put(texts, vectors, metadatas=list(_ARTICLES.values()))

        async def find(ctx: StageContext) -> StageOutput:
            found = await articles.call("get", where=ctx.inputs.get("filter"), include=[])
            return StageOutput.ok(ids=sorted(found["ids"]))

        async def find_or_nothing(ctx: StageContext) -> StageOutput:
            try:
                return await find(ctx)
            except RejectedError:
                return StageOutput.ok(ids=[])

        validate = FilterValidationStage(_FIELDS, source=lambda ctx: ctx.snapshot.input_text)
        search = RetryStage(find_or_nothing if fragile else find, retry_on=UnavailableError)
        yield Pipeline.from_stages(
            stage("filter", _translate if fragile else validate, "guard"),
            stage("find", search, "enrich", after="filter"),
            name=f"filters-{variant}",
        )


async def _translate(ctx: StageContext) -> StageOutput:
    """Gives each condition a mapping of its own, and leaves it to Chroma to object."""
    clauses = []
    for field, stated in json.loads(ctx.snapshot.input_text or "").items():
        each = (
            [{op: value} for op, value in stated.items()] if isinstance(stated, dict) else [stated]
        )
        clauses += [{field: condition} for condition in each]
    return StageOutput.ok(filter=clauses[0] if len(clauses) == 1 else {"$and": clauses})


_INVALID = (
    ("bad-operator", {"year": {"$after": 2020}}, "filter_operator_unknown"),
    ("bad-field", {"topik": "billing"}, "filter_field_unknown"),
    ("bad-value", {"year": "2020"}, "filter_value_invalid"),
    ("bad-operator", {"topic": {"equals": "legal"}}, "filter_operator_unknown"),
    ("bad-range", {"year": {"$gte": 2022, "$lte": 2018}}, "filter_range_empty"),
    ("bad-value", {"topic": {"$in": "billing"}}, "filter_value_invalid"),
    ("bad-shape", {"$or": {"topic": "legal"}}, "filter_malformed"),
)
_A_ROUND = 10
"""Nine valid filters, and then an invalid one."""


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """The right set comes from a plain Python test of each article, and never from Chroma."""
    random = Random(seed)
    for tag, where, _ in itertools.cycle(_INVALID):
        for name, (valid, holds) in _valid(random).items():
            ids = [id for id, article in _ARTICLES.items() if holds(article)]
            yield {"input": json.dumps(valid), "expect": {"find.ids": ids}, "tags": [name, "valid"]}
        # No list is right, not even an empty one: the caller must be told.
        never = {"find.ids": {"length": {"lt": 0}}}
        yield {"input": json.dumps(where), "expect": never, "tags": [tag, "invalid"]}


def _valid(random: Random) -> dict[str, tuple[dict[str, Any], Callable[[_Article], bool]]]:
    topic, topics = random.choice(_TOPICS), random.sample(_TOPICS, 2)
    year, rating = random.randint(2016, 2022), random.randint(3, 9) / 2
    either = [{"topic": topic}, {"rating": {"$gte": 4}}]
    return {
        "equals": ({"topic": topic}, lambda a: a["topic"] == topic),
        "in": ({"topic": {"$in": topics}}, lambda a: a["topic"] in topics),
        "gt": ({"year": {"$gt": year}}, lambda a: a["year"] > year),
        "lt": ({"rating": {"$lt": rating}}, lambda a: a["rating"] < rating),
        "gte": ({"rating": {"$gte": rating}}, lambda a: a["rating"] >= rating),
        "range": ({"year": {"$gte": year, "$lte": year + 2}}, lambda a: 0 <= a["year"] - year <= 2),
        "and": ({"public": True, "year": year}, lambda a: a["public"] and a["year"] == year),
        "or": ({"$or": either}, lambda a: a["topic"] == topic or a["rating"] >= 4),
        "no-match": ({"year": {"$gt": 2024}}, lambda a: a["year"] > 2024),
    }


def unnamed(rows: "pd.DataFrame") -> int:
    """How many invalid filters did not end in an error that names what is wrong with them."""
    invalid = rows[rows["case"] % _A_ROUND == _A_ROUND - 1]
    return sum(
        outcome != "error" or _INVALID[case // _A_ROUND % len(_INVALID)][2] not in str(message)
        for case, outcome, message in invalid[["case", "outcome", "message"]].to_numpy()
    )
