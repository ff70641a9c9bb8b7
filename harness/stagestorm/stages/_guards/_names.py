"""Finds people's names without a model: by a title, by the words around them, or by their own.

A name made of everyday words, with no cue, is missed. That is what the NER pass is for.
"""

import re
from collections.abc import Iterator

from stagestorm.stages._guards._identifiers import Span
from stagestorm.stages._guards._lexicon import sort_of

_NOT_NAMES = (
    "the|this|that|these|those|a|an|and|or|but|if|in|on|at|to|for|from|with|of|by|is|was|are|has"
    "|had|have|i|we|you|he|she|it|they|my|our|your|his|her|their|please|thanks|thank|hi|hello|dear"
    "|not|no|yes|so|when|what|where|who|why|how|can|could|would|did|does|do|ask|call|tell|send"
    "|contact|email|patient|name|mr|mrs|ms|dr|dob|ssn|mrn|id|sir|madam|all|everyone|there|here"
    "|customer|team|support|service|services|sales|billing|manager|department|portal|care"
    "|(?:mon|tues|wednes|thurs|fri|satur|sun)day|today|yesterday|tomorrow"
)
_WORD = (
    rf"(?!(?i:{_NOT_NAMES})\b)[A-Z](?:[A-Za-z]{{1,24}}|(?='[A-Z]))"
    rf"(?:(?:-|'(?!s\b))[A-Za-z]{{1,24}}){{0,2}}\b"
)
_PARTICLE = r"(?:van|von|de|der|den|del|della|di|da|dos|du|la|le|bin|ibn|al|el)[ -]"
_NEXT = rf"(?: {{1,3}}(?:[A-Z]\.? )?(?:{_PARTICLE}){{0,2}}{_WORD})"
_INITIALS = r"(?:[A-Z]\. ?){1,3}"
_NAME = rf"(?:{_INITIALS})?(?:{_PARTICLE}){{0,2}}{_WORD}{_NEXT}{{0,3}}"
_FULL_NAME = rf"(?:{_INITIALS}{_WORD}|{_WORD}{_NEXT}){_NEXT}{{0,2}}"
_ROLE = (
    "patient|pt|wife|husband|partner|son|daughter|mother|father|mum|mom|dad|brother|sister|friend"
    "|colleague|neighbou?r|aunt|uncle|cousin|grand(?:mother|father|son|daughter)|child|spouse"
    "|nurse|doctor|physician|guardian|cardholder|holder|applicant|tenant|employee|client|customer"
    "|landlord|niece|nephew|baby|carer|surgeon|attending|witness|caller|buyer|owner|student"
)
_AS_SUBJECT = (
    "said|says|called|phoned|asked|wrote|told|complained|signed|presented|presents|lives|emailed"
    "|reported|reports|was (?:admitted|born|discharged|diagnosed|seen|prescribed)|is allergic"
)
_THEIRS = f"{_ROLE}|prescription|results|chart|records?|account|address|phone|email|appointment"
_BY_CONTEXT = [
    re.compile(pattern)
    for pattern in (
        rf"\b(?:Mr|Mrs|Ms|Mx|Miss|Dr|Prof|Professor|Rev|MR|MRS|DR)\b\.? ?({_NAME})",
        rf"(?<![A-Za-z])(?<!Dear )(?<!(?i:product|company) )(?<!(?i:file|host|plan) )"
        rf"(?i:{_ROLE}|(?:sur|first.?|last.?|full.?)?name|attn|signed|next of kin"
        rf"|contact|author|recipient|sender|guest|passenger)"
        rf"(?i: is| was)?[\"']?(?: ?[:=,] ?| )[\"']?({_NAME}(?:, {_NAME}(?![:\w]))?)",
        rf"\b(?i:dear|regards|sincerely|cheers|call me|ask for|named)[,:]?\s{{1,3}}({_NAME})",
        rf"\b(?i:i am|i'm|this is|(?:spoke|speak|talked|talk) (?:to|with)|met|contact|behalf of"
        rf"|seen by|signed by|referred by|reviewed by|written by|belongs to|is under"
        rf"|addressed to|c/o|thanks,|from:|to:|cc:)\s({_FULL_NAME})",
        rf"\b({_FULL_NAME})(?: (?:{_AS_SUBJECT}|here|speaking)\b|'s (?:{_THEIRS})\b"
        rf"| \((?:{_ROLE})\)|,? \(?(?:aged? \d|\d\d?[,)]|DOB|born|MD\b|RN\b))",
        rf"(?m)^(?:-{{1,2}}|~) ?({_FULL_NAME})\Z",
        r"\b([A-Z][A-Z' -]{1,30}, [A-Z]{2,20})\b(?=.{0,30}(?i:ward|bed|room|dob|mrn))",
        rf"(?i:\bmy name(?: is|'s) ([a-z'-]{{2,24}}(?: (?!(?:{_NOT_NAMES})\b)[a-z'-]{{2,24}})?))",
    )
]
_SURE = re.compile(r"(?i)(?:mrs?|ms|dr|(?:my |sur|first.?|last.?|full.?)name)\b")
_RUN = re.compile(rf"(?<![\w'])(?:{_INITIALS})?{_WORD}{_NEXT}{{0,4}}")
_AND = re.compile(r"(?: and|,| &) ([A-Z][a-z]{1,20})")
_SURNAME = re.compile(
    r"Brown|White|Black|Gr[ae]y|Green|Young|King|Hill|Hall|Wood|Stone|Cook|Bell|Price|Long|Fox|Ward"
    r"|West|Reed|Lane|Rice|Hunt|Banks|Rivers|Fields|Brooks|Wells|Bird|Frost|Snow|\w{2,12}(?:er|man)"
)
_WORDS = re.compile(r"[A-Za-z][A-Za-z'-]+")
_LOWER = re.compile(r"(?<![\w'./@-])(?=([a-z]{3,20})\b(?: ([a-z][a-z'-]{2,24})\b)?)")
_SPELT = re.compile(
    r"(?i:\b(?:mrs?|ms|dr|(?:sur)?name|spel[lt]\w{0,3})\b)[^\n]{0,20}?"
    r"\b([A-Za-z](?:[ .,-]{1,3}[A-Za-z]\b){3,40})"
)
_THING = re.compile(
    r"(?i)\b(?:street|road|avenue|park|square|station|airport|bridge|island|lake|falls|bay|city|day"
    r"|hospital|clinic|university|college|school|museum|cent(?:er|re)|inc|ltd|llc|plc|gmbh|bank"
    r"|foundation|rail|air(?:lines|ways)|group|company|corp|drive|cloud|office|news|times|council"
    r"|hotel|institute|library|theat(?:re|er)|gallery|stadium|arena|tower|building|prize|award|cup"
    r"|act|trust|motors|labs?|systems|software|studio|store|market|cafe|river|valley|mount|county"
    r"|pro|plus|ultra|mini|series|edition|express|scale|score|appendix|week|festival|line"
    r"|memorial)\b"
)
_THING_AFTER = re.compile(
    r"(?i)(?:'s?)? (?:disease|syndrome|lymphoma|sarcoma|palsy|sign|reflex|scale|score|criteria|law"
    r"|theorem|principle|algorithm|method|test|catheter|virus|effect|equation|model|app|chair|sofa"
    r"|font|sauce|salad|cake|tea|brand|range|collection|& |\d{1,4} ?mg|v?\d\.\d)\b"
)
_THING_BEFORE = re.compile(
    r"(?i)\b(?:the|an?|in|san|santa|st\.?|saint|new|los|las|fort|port|lake|mount|hurricane|storm"
    r"|from [A-Z]\w{2,20} to|near|model|brand|using|install|(?:flew|fly|flights?|moved|trip"
    r"|ship\w{0,4}) (?:to|from)) $"
)
_PERSON_BEFORE = re.compile(
    rf"(?i)\b(?:{_ROLE}|ask|asked|tell|told|thanks?|thank you|hi|hello|hey|morning|met|meet|cc|ping"
    r"|(?:chat|spoke|speak|talk|meeting|appointment|call|left|lives?|check)\w{0,3} (?:it )?with"
    r"|i'm|i am|it's|this is|call|called|remind|invite|put|add|see|saw|phoned|emailed|let|by|for"
    r"|to:|from:|bed \d\d?|love|best|wishes|boss|manager"
    r"|(?:give|gave|pass|forward|hand|sen[dt])\w{0,3} (?:\w{1,12} ){0,2}to)[,:]?\s$"
)
_PERSON_AFTER = re.compile(
    rf"(?: (?:{_AS_SUBJECT}|here|speaking|and (?:I|me|her|his)|who|wants|needs|thinks"
    r"|(?:will|can|is going to) (?:call|pick|collect|come|sign|meet|visit|attend|pay|bring|drop)"
    r"|paid|ordered|bought|arrived|visited|mentioned|forgot|agreed|attended|(?:and|but) s?he"
    rf"|from (?:accounts|billing|sales|HR)|left|came|rang|took|feels|denies|turned|is off)\b"
    rf"|'s [a-z]| <|, (?:who|my|our|can you)\b)"
)


def find_names(text: str) -> Iterator[Span]:
    spans = [*_by_context(text), *_by_capitals(text), *_in_lower_case(text)]
    spans += [match.span(1) for match in _SPELT.finditer(text)]
    # A word that is a name in one place is a name in the rest.
    named = {word for start, end in spans for word in _WORDS.findall(text, start, end)}
    named = {word for word in named if sort_of(word) != "ordinary"}
    spans += [match.span() for match in _WORDS.finditer(text) if match[0] in named]
    return ((start, end, "NAME") for start, end in spans)


def _by_context(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _BY_CONTEXT:
        for match in pattern.finditer(text):
            sorts = set(map(sort_of, _WORDS.findall(match[1])))
            is_likely = bool(sorts - {"ordinary", "proper"}) or sorts == {"proper"}
            if _SURE.match(match[0]) or (is_likely and not _THING.search(match[1])):
                yield match.span(1)


def _by_capitals(text: str) -> Iterator[tuple[int, int]]:
    for run in _RUN.finditer(text):
        words = list(_WORDS.finditer(text, *run.span()))
        while words and sort_of(words[0][0]) == "ordinary":
            del words[0]
        if not words or _THING.search(run[0]) or _THING_AFTER.match(text, run.end()):
            continue
        has_initial = run[0][1] == "."
        start, end = run.start() if has_initial else words[0].start(), run.end()
        before, sorts = text[max(start - 40, 0) : start], [sort_of(word[0]) for word in words]
        if _THING_BEFORE.search(before) and not (sorts[0] == "given" and "rare" in sorts):
            continue
        is_cued = bool(_PERSON_BEFORE.search(before) or _PERSON_AFTER.match(text, end))
        if len(words) > 1 or has_initial:
            is_name = sorts[0] in ("given", "either") or "given" in sorts[1:]
            # A rare word before an everyday one is more often a product, unless a cue says not.
            is_name |= "rare" in sorts and ("ordinary" not in sorts or is_cued)
            is_name |= sorts[0] == "rare" and bool(_SURNAME.fullmatch(words[-1][0]))
        elif run[0].isupper() or re.match(r"\W{1,2}\d", text[end : end + 3]):
            is_name = sorts == ["given"] and len(run[0]) > 3
        else:
            is_month = words[0][0] in ("April", "May", "June", "Jan")
            is_name = not is_month and (sorts == ["given"] or (is_cued and sorts != ["proper"]))
        if is_name or (len(words) == 1 and _is_beside_a_name(text, end, sorts[0])):
            # A surname may come first, as in "Okafor, Ada".
            surname = re.search(r"\b([A-Z][\w'-]{1,24}), ?$", before)
            is_surname = surname and sort_of(surname[1]) == "rare"
            if not is_name and (other := _AND.match(text, end)):
                yield other.span(1)
            yield start - (len(surname[0]) if surname and is_surname else 0), end


def _is_beside_a_name(text: str, end: int, sort: str) -> bool:
    other = _AND.match(text, end)
    if not other or sort not in ("rare", "either"):
        return False
    is_listed = other[0][0] == "," and text[end - 1].isupper()  # As in "OKAFOR, Adaeze".
    return sort_of(other[1]) == "given" or (is_listed and sort_of(other[1]) == "rare")


def _in_lower_case(text: str) -> Iterator[tuple[int, int]]:
    for match in _LOWER.finditer(text):
        first = sort_of(match[1])
        if first in ("ordinary", "proper"):
            continue
        is_full = bool(match[2]) and sort_of(match[2]) in ("given", "rare", "proper")
        before = text[max(match.start() - 40, 0) : match.start()]
        is_introduced = re.search(
            rf"(?i)\b(?:{_ROLE}|i'?m|i am|this is|it'?s|for|from|with|name\W?) $", before
        )
        if is_full and (first == "given" or (is_introduced and len(match[1] + match[2]) > 9)):
            yield match.start(), match.end(2)
        elif first == "given" and _PERSON_BEFORE.search(before):
            yield match.span(1)
