"""Which part of a case a header, or a key of a flat record, stands for."""

import re
import unicodedata
from dataclasses import dataclass
from difflib import get_close_matches

from stagestorm.plan.cases import Case
from stagestorm.plan.checks import Check
from stagestorm.plan.files.headers import fold, words
from stagestorm.plan.files.remarks import Remarks, quote

CHECKS = ("expect", "expect_degraded")

# What other tools call the right answer. As metadata it would check nothing, and the run pass.
_ANSWERS = re.compile(
    r"exp|assert(ion)?s?|checks?|label|target|want(ed)?|gold(en)?|ideal|reference|groundtruths?"
    r"|(correct|right|gold|golden|ideal|reference|target)?(answer|output|response|completion)s?"
)
# A name is a demand on the answer if it has one of these words anywhere,
_DEMANDS = re.compile(
    r"must\w*|should\w*|shall|(not|i)?contains?|containing|assert\w*|(ground)?truths?|forbid\w*"
    r"|banned|prohibited|disallowed|unwanted|desired|acceptable|correct|golden|ideal|gt|rubrics?"
    r"|regexp?|equals|mentions|matches|(starts|ends)with|never|avoid|oracle|(black|block|deny)list"
)
# or if it ends in one of these, as `final_answer` does and `answer_style` does not.
_ANSWER_NOUNS = re.compile(
    r"(answer|output|response|completion|result|solution|label|keyword|phrase|substring|pattern"
    r"|fact|include|exclude|match|check)s?|reply|replies|criteria|criterion"
)
_WHAT_IS_WANTED = re.compile(
    r"(gold|true|right|ref|reference|target|required?|want(ed)?)"
    r"(text|value|term|word|string|route|intent|class|category|tool|doc|docid|context|source|sql)s?"
    r"|(allowed|valid|(in|ex)cluded?|blocked|bad)(text|value|term|word|string)s?"
    r"|(answer|output|response|reply)(text|json|key|value)|(starts?|begins?|ends?)with"
    r"|goldstandard|notallowed|(pass|fail)(if|when)"
)
# `previous_answer`, `max_results` and `search_results` are given to the target.
_GIVEN = {
    *("previous", "prev", "prior", "last", "max", "min", "num", "n", "top"),
    *("search", "retrieved", "user", "file", "filter"),
}
_NOT_SLIPS = {"expert", "aspect", "respect", "exact", "height", "eight", "stage", "returns"}


@dataclass(frozen=True)
class Column:
    header: str
    key: str
    """One of a case's own keys."""
    inner: str | None = None
    """A path under `expect`, or a name under `metadata`. None if the column is the whole key."""
    operators: tuple[str, ...] = ()


def own_keys() -> dict[str, str]:
    """A case's keys, by their folded spelling."""
    keys = [field.alias or name for name, field in Case.model_fields.items()]
    return {"tag": "tags", **{fold(key): key for key in keys}}


def read_column(header: str, remarks: Remarks) -> Column:
    """Raises ValueError for a header that may be a check or a key, misspelt."""
    prefix, dot, rest = (part.strip() for part in header.partition("."))
    key = own_keys().get(fold(prefix))
    if key and not dot:
        return Column(header, key)
    if key in (*CHECKS, "metadata") and not rest:
        raise ValueError(f"{quote(header)} has nothing after its dot.")
    # Whoever capitalised `expect` most likely did the same to the path.
    restyled = not prefix.islower()
    if key in CHECKS:
        path, operators = _path(rest, restyled)
        if restyled and any(character.isupper() for character in rest):
            remarks.note(
                f"The column {quote(header)} checks the path {path}. Paths are case-sensitive: "
                f"to keep capitals, write '{key}.' in lower case."
            )
        return Column(header, key, path, operators)
    if key == "metadata":
        return Column(header, key, _name(rest, restyled))
    name = _name(header, restyled=True)
    if doubt := _doubt(header):
        raise ValueError(f"{quote(header)} {doubt} If it is metadata, name it metadata.{name}.")
    return Column(header, "metadata", name)


def _path(text: str, restyled: bool) -> tuple[str, tuple[str, ...]]:
    if text.startswith("$."):
        return text, ()
    known = {fold(name): name for name in Check.model_fields}
    steps = text.split(".")
    operators: tuple[str, ...] = ()
    if fold(steps[-1]) in known:
        operators = (known[fold(steps.pop())],)
        if steps and fold(steps[-1]) == "length":
            operators = (known[fold(steps.pop())], *operators)
    return ".".join(_name(step, restyled) for step in steps) or "$", operators


def _name(text: str, restyled: bool) -> str:
    """`Top K` and `TOP_K` are `top_k`. `topK` is nobody's style of heading, so it is kept."""
    name = "_".join(unicodedata.normalize("NFC", text).split())
    is_heading = name.isupper() or not re.search(r"[^\W\d_][A-Z]", name)
    return name.lower() if restyled and is_heading else name


def _doubt(header: str) -> str | None:
    folded = fold(header)
    operators = {fold(name) for name in Check.model_fields} - {"length"}
    if (
        any("expect" in word or _near(word, ["expect", "expected"]) for word in words(header))
        or _names_an_answer(header)
        or folded in operators
    ):
        return (
            "looks like a check, but would check nothing. Name it expect.PATH or "
            "expect.PATH.OPERATOR, as in expect.text.contains, or expect for the whole answer."
        )
    if near := _near(folded, list(own_keys())):
        return f"is not a key of a case. Did you mean '{own_keys()[near]}'?"
    if re.search(r"\w\.\w", header):
        return "looks like a path. If it is a check, put 'expect.' before it."
    return None


def _names_an_answer(header: str) -> bool:
    """A number is left out, so that `answer_2` is as `answer`."""
    named = words(re.sub(r"\d+", " ", header))
    folded = "".join(named)
    if _ANSWERS.fullmatch(folded) or _WHAT_IS_WANTED.fullmatch(folded):
        return True
    is_last_an_answer = named and named[0] not in _GIVEN and _ANSWER_NOUNS.fullmatch(named[-1])
    return bool(is_last_an_answer) or any(map(_DEMANDS.fullmatch, named))


def _near(word: str, choices: list[str]) -> str | None:
    near = [] if word in _NOT_SLIPS else get_close_matches(word, choices, n=1, cutoff=0.8)
    return near[0] if near else None
