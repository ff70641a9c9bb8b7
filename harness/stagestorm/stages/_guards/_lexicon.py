"""Sorts a word by how likely it is to be part of a person's name."""

import re
from functools import cache, lru_cache
from typing import Literal

from stagestorm.stages._guards._wording import rows

Sort = Literal["given", "either", "ordinary", "proper", "rare"]
"""`either` is both a name and an everyday word. `proper` is any other well-known proper noun."""

_EITHER = re.compile(
    "mark|grace|will|bill|rose|hope|faith|joy|dawn|frank|pat|sue|rob|ray|holly|ivy|lily|daisy|ruby"
    "|amber|pearl|hazel|violet|olive|iris|poppy|robin|jay|don|grant|miles|dean|chase|hunter|mason"
    "|carter|penny|sandy|gene|guy|earl|wade|drew|cliff|jade|crystal|ginger|willow|april|june|may"
)
_ENDINGS = re.compile(r"(?:s|es|d|ed|ing|ly|er|ers|al|able|ment|ness|ation|ity|ful|less|ive)$")
_TECHNICAL = re.compile(
    r".{2,}(?:cillin|mycin|cycline|oxacin|azole|statin|formin|pril|sartan|olol|[dz][ie]pine|profen"
    r"|amol|phen|azepam|oxetine|traline|pram|[ms]ab|tinib|parin|farin|pirin|isone|olone|odone|mide"
    r"|zide|oxine|pentin|terol|itis|osis|emia|pathy|ectomy|scopy|ology|gram|tion|ware|book|soft)s?"
)


@lru_cache(maxsize=8192)
def sort_of(word: str) -> Sort:
    parts = word.split("-")
    if len(parts) > 1:
        sorts = set(map(sort_of, parts))
        return "given" if "given" in sorts else "rare" if "rare" in sorts else "ordinary"
    lower = word.lower()
    if _EITHER.fullmatch(lower):
        return "either"
    if lower in _listed("given_names.txt"):
        return "given"
    words, stem = _listed("words.txt"), _ENDINGS.sub("", lower)
    if lower.capitalize() in words or re.match(r"(?!Ma?c|D[eiu]|L[ae])[A-Z][a-z]+[A-Z]", word):
        return "proper"
    stems = {lower.removesuffix("s"), stem, f"{stem}e", re.sub("^(?:un|re|pre|non)", "", lower)}
    is_known = lower in words or any(len(one) > 3 and one in words for one in stems)
    is_known = is_known or lower.partition("'")[2] in ("m", "ll", "ve", "d", "t", "re")
    return "ordinary" if is_known or _TECHNICAL.fullmatch(lower) else "rare"


@cache
def _listed(name: str) -> frozenset[str]:
    return frozenset(word for row in rows(name) for word in row)
