"""Finds identifiers by their shape, their check digits, or the label before them."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress

from stagestorm.stages._guards import _identifier_patterns as patterns
from stagestorm.stages._guards._lexicon import sort_of

Span = tuple[int, int, str]
"""Start, end and kind."""


def find_identifiers(text: str) -> Iterator[Span]:
    if patterns.EMAIL_CUE.search(text):
        yield from ((*match.span(), "EMAIL") for match in patterns.EMAIL.finditer(text))
    for match in patterns.BARE_EMAIL.finditer(text):
        if sort_of(match[1]) in ("given", "rare"):
            yield *match.span(), "EMAIL"
    yield from _encoded(text)
    if not any(map(str.isdigit, text)):
        return
    for kind, pattern in patterns.SHAPES:
        yield from ((*match.span(), kind) for match in pattern.finditer(text))
    yield from _ibans(text)
    # Where two find the same thing, the first names its kind.
    numbers = list(_numbers(text))
    yield from (span for span in numbers if span[2] == "CARD")
    yield from _labelled(text)
    yield from numbers
    for match in patterns.CODE.finditer(text):
        # A long code that is called somebody's number, and not an order's or a part's.
        is_owned = patterns.OWNED.search(text, max(match.start() - 24, 0), match.start())
        is_long = sum(map(str.isdigit, match[0])) >= 5 and not patterns.NOT_AN_ID.match(match[0])
        if is_owned and is_long and not _is_impersonal(text, match.start()):
            yield *match.span(), "ID"
    for match in patterns.DATES.finditer(text):
        around = text[max(match.start() - 80, 0) : match.end() + 80]
        if re.search(r"(?:19|20)\d\d|\d/\d\d?/\d", match[0]) and patterns.ABOUT_HEALTH.search(
            around
        ):
            yield *match.span(), "DATE"


def _encoded(text: str) -> Iterator[Span]:
    for match in patterns.BASE64.finditer(text):
        with suppress(ValueError):
            inside = base64.b64decode(match[0] + "==").decode("ascii")
            if inside.isprintable() and (found := next(find_identifiers(inside), None)):
                yield *match.span(), found[2]


def _labelled(text: str) -> Iterator[Span]:
    for kind, pattern in patterns.AFTER_LABELS:
        for match in pattern.finditer(text):
            is_phrase = match[1].count(" ") and kind in ("DATE", "ADDRESS")
            is_long = sum(map(str.isdigit, match[1])) >= patterns.MIN_DIGITS.get(kind, 3)
            is_long |= kind == "ID" and bool(
                re.fullmatch(r"(?=.*[A-Z].*\d)[A-Z\d -]{6,}", match[1])
            )
            if is_phrase or (is_long and (kind == "DATE" or _is_code(text, match))):
                yield *match.span(1), kind


def _is_code(text: str, match: re.Match[str]) -> bool:
    """Not a year, a date, an amount or an order's number that just happens to follow a label."""
    code, between = match[1], text[match.start() : match.start(1)]
    if re.fullmatch(r"\d{1,3}|\d\d?-\d\d?|(?:19|20)\d\d", code) or patterns.NOT_AN_ID.fullmatch(
        code
    ):
        return False
    # A short, bare number needs its label close by: "group 12000", but not "group has 12000".
    _, *link = re.findall("[a-z]+", between.lower())
    if code.isdigit() and len(code) < 6 and not all(map(patterns.JOINING.fullmatch, link)):
        return False
    is_impersonal = _is_impersonal(between.replace("serial", ""), len(between))
    return not (is_impersonal or patterns.UNIT_OF_MEASURE.match(text, match.end()))


def _is_impersonal(text: str, at: int) -> bool:
    return bool(patterns.IMPERSONAL.search(text, max(at - 40, 0), at))


def _numbers(text: str) -> Iterator[Span]:
    """Long numbers, however they are broken up. One with no label is taken to be personal."""
    for match in patterns.NUMBER.finditer(text):
        digits = re.sub(r"\D", "", re.split("[ex]", match[0])[0].translate(patterns.AS_DIGITS))
        if patterns.NOT_AN_ID.fullmatch(match[0]):
            continue
        if 13 <= len(digits) <= 19 and digits[0] in "23456" and _passes_luhn(digits):
            yield *match.span(), "CARD"
        elif _is_impersonal(text, match.start()) or patterns.UNIT_OF_MEASURE.match(
            text, match.end()
        ):
            continue
        elif match[0].lstrip("(").startswith(("+", "00")) or len(digits) in (10, 11):
            yield *match.span(), "PHONE"
        elif len(digits) == 9 or (len(digits) > 15 and not match[0].isdigit()):
            yield *match.span(), "ID"
        elif re.fullmatch(r"[2-9]\d\d-\d{4}", match[0]):
            yield *match.span(), "PHONE"


def _passes_luhn(digits: str) -> bool:
    doubled = (sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (sum(doubled) + sum(map(int, digits[::-2]))) % 10 == 0


def _ibans(text: str) -> Iterator[Span]:
    for match in patterns.IBAN.finditer(text):
        # The match may have run on into the next word, so each shorter one is tried too.
        for end in range(match.end(), match.start() + 14, -1):
            code = re.sub(r"[ .-]", "", text[match.start() : end])
            is_whole = not text[end : end + 1].isalnum() and code.isascii()
            is_whole = is_whole and sum(map(str.isdigit, code)) >= 10
            if is_whole and int("".join(str(int(c, 36)) for c in code[4:] + code[:4])) % 97 == 1:
                yield match.start(), end, "ACCOUNT"
                break
