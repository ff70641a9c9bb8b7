"""What identifiers look like once a text is normalised.

Every repetition here is bounded, so time is linear in the length of the text.
"""

import re

_GAP = r"[\s.\-_/*~|,]{1,3}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_YEAR = r"(?:\d{4}|'?\d\d)"
_DATE = (
    rf"(?:\d{{1,4}} ?[-/. ] ?\d{{1,2}} ?[-/. ] ?\d{{1,4}}|\d{{8}}|\d{{6}}|\d\d?/\d\d?"
    rf"|{_DAY}(?: of |[ \-/.]?){_MONTH}(?:,?[ \-/.]?{_YEAR})?"
    rf"|(?:the )?(?:(?:twenty|thirty)[ -])?[a-z]{{2,9}}(?:st|nd|rd|th) of {_MONTH}(?:,? {_YEAR})?"
    rf"|{_MONTH} (?:the )?{_DAY}(?:,? {_YEAR})?|{_MONTH} \d{{4}})\b"
)
_AT = r"(?: ?@ ?| ?[\[({<] ?(?:at?|@) ?[\])}>] ?| ?[_-]at[_-] ?)"
_DOT = r"(?:\.| \. | ?[\[({<] ?(?:dot|\.) ?[\])}>] ?| dot | ?[_-]dot[_-] ?)"
_LOCAL = rf"(?<![\w+'%-])[\w+'%-]{{1,64}}?(?:{_DOT}[\w+'%-]{{1,64}}?){{0,4}}"
_STREET = (
    "street|st|avenue|ave|road|rd|lane|ln|drive|dr|boulevard|blvd|court|ct|way|place|pl|terrace"
    "|close|crescent|square|sq|circle|highway|hwy|parkway|pkwy|trail|row|gardens|mews|grove|alley"
    "|walk|hill|rise|loop|plaza|parade|quay|wharf|green|path|pike|ridge|cove|crossing|ter|cir|cres"
)
_UNIT = r"(?:(?i:apt|apartment|suite|ste|unit|flat)\.? ?#?|#)\w{1,5}"
_POSTCODE = r"[A-Z]{1,2}\d[A-Z\d]? ?\d[A-Z]{2}|[A-Z]\d[A-Z] ?\d[A-Z]\d"
_TOWN = (
    rf"(?:(?:,\s|\n)(?:[A-Z][a-z]{{1,20}},? ?){{1,3}}"
    rf"(?:[A-Z]{{2}} )?(?:\d{{5}}(?:-\d{{4}})?|{_POSTCODE})?)?"
)
_OCTET = r"(?:25[0-5]|2[0-4]\d|[01]?\d?\d)"

SHAPES = [
    (kind, re.compile(pattern))
    for kind, pattern in [
        (
            "IP",
            rf"(?<![\w.])(?<!version )(?<!grade from )(?<!grade to )(?<!firmware )(?<!build )"
            r"(?<!release )(?<!section )(?!255\.|127\.0\.0\.1\b|0\.0\.0\.0)"
            rf"{_OCTET}(?:{_DOT}{_OCTET}){{3}}(?!\.?\d)",
        ),
        ("IP", r"(?i)(?<![\w:])(?:[0-9a-f]{1,4}:){2,7}(?::[0-9a-f]{1,4}){1,6}\b"),
        ("IP", r"(?i)\b(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}\b"),
        ("DEVICE", r"(?i)\b[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5}\b"),
        ("SSN", rf"(?<![\w-])\d{{3}}({_GAP})\d\d\1\d{{4}}(?!-?\d)"),
        ("ID", r"\b[A-Z]{2} ?\d\d ?\d\d ?\d\d ?[A-D]\b"),
        ("ADDRESS", rf"\b(?:{_POSTCODE})\b|(?<=, )[A-Z]{{2}} \d{{5}}(?:-\d{{4}})?\b"),
        ("ADDRESS", rf"\b(?i:p\.? ?o\.? box) \d{{1,6}}{_TOWN}"),
        (
            "ADDRESS",
            rf"(?:\b{_UNIT},? )?\b\d{{1,5}}[A-Za-z]?,? "
            rf"(?:(?:[A-Z][\w']{{0,20}}\.?|\d{{1,3}}[a-z]{{2}}) ){{1,4}}"
            rf"(?=[A-Z])(?i:{_STREET})\b(?: [NSEW]{{1,2}}\b)?(?:\.?,? {_UNIT})?(?:\.(?=,))?{_TOWN}",
        ),
        (
            "ADDRESS",
            r"\b(?:[A-Z]\w{2,24}(?:strasse|str\.|weg|platz|gasse|straat|laan|gatan|vej)"
            r" \d{1,4}[a-z]?|(?:\d{1,4},? (?i:rue|avenue|chemin)|Calle|Via|Rua|Avenida)"
            r"(?: [a-z']{1,5}){0,2}(?: [A-Z][\w-]{1,20}){1,3}(?:,? \d{1,3}\b)?)"
            r"(?:,? \d{4,5} [A-Z][\w-]{1,24})?",
        ),
        ("ADDRESS", r"-?\b\d\d?\.\d{4,8}\W{0,2}[NS]?, ?-?\d{1,3}\.\d{4,8}(?:\W{0,2}[EW]\b)?"),
        ("ID", r"\b(?=[A-Z\d]{0,16}\d{4})(?=\d{0,3}[A-Z]{2})[A-HJ-NPR-Z\d]{17}\b"),
        (
            "ID",
            r"(?<![\w@.])(?<!Use )@(?!media|import|param|override)[A-Za-z]\w{0,20}[_.\d]\w{1,20}",
        ),
        ("SSN", r"(?i)(?<=[x*]{3}-[x*]{2}-)\d{4}\b"),
        ("PHONE", r"(?<![\d,])[2-9]\d\d, ?\d{3}, ?\d{4}\b"),
        ("CARD", r"(?i)(?:(?<=exp )|(?<=exp: )|(?<=expiry )|(?<=expires ))\d\d/\d\d\b(?!/)"),
        ("ID", r"(?i)(?:(?<=user=)|(?<=username: )|(?<=username is ))[\w.-]{2,40}\w"),
        ("ID", r"(?i)(?:(?<=linkedin\.com/in/)|(?<=/users/)|(?<=/profile/))[\w.-]{3,60}"),
        (
            "AGE",
            r"(?i)\b(?:9\d|1[01]\d)(?=[ -]?(?:(?:years?|yrs?)[ -]old|y[/.]?o[mf]?|years of age"
            r"|(?:th|st|nd|rd) birthday)\b(?! (?:build|house|tree|oak|bridge|compan|firm|recipe)))",
        ),
        (
            "AGE",
            r"(?i)(?:(?<=he is )|(?<=he's )|(?<=turned )|(?<=turns )|(?<=ther is )|(?<=age of ))"
            r"(?:9\d|10\d)\b(?! ?(?:%|kg|cm|lb|deg))",
        ),
        ("AGE", r"(?i)(?:(?<=aged )|(?<=age )|(?<=age: ))(?:9\d|1[01]\d)\b"),
        (
            "CARD",
            r"(?i)(?:(?<=ending in )|(?<=ending )|(?<=ends in )|(?<=ends )|(?<=[*x]{4})"
            r"|(?<=[*x]{4}[ -]))\d{4}\b",
        ),
        (
            "CARD",
            r"(?i)(?<=cv[vc] )\d{3,4}\b|(?<=cv[vc]: )\d{3,4}\b|(?<=security code is )\d{3,4}\b",
        ),
    ]
]
EMAIL = re.compile(
    rf"{_LOCAL}(?:{_AT}[\w-]{{1,63}}?(?:{_DOT}[\w-]{{1,63}}?){{0,3}}{_DOT}"
    rf"| at (?!(?:the|an?|this|that|each|every|one) )"
    rf"(?:[\w-]{{1,63}}(?:(?!\.\w){_DOT})){{1,3}})[a-z]{{2,24}}\b"
    r"|(?<!\S)(?:[\w.+-] ){2,64}@(?: [\w.-](?!\w)){4,64}",
    re.I,
)
EMAIL_CUE = re.compile(r"@|dot|[\[({<_-] ?a[t)\]]| \. |\[\.\]", re.I)
BARE_EMAIL = re.compile(r"(?<![\w.])([\w.+-]{2,64}) (?:at|AT) (?:[\w-]{1,63}\.){1,3}[a-z]{2,24}\b")
BASE64 = re.compile(r"(?<![A-Za-z\d+/])[A-Za-z\d+/]{12,400}+={0,2}")
CODE = re.compile(
    r"(?<![\w./-])(?:[A-Za-z]{1,6}[-/]?)?\d[A-Za-z\d]{0,20}(?:[-/][A-Z\d]{1,12}){0,5}\b"
)
OWNED = re.compile(
    r"(?i)\b(?:id|identifier|number|no|num|nr|pin)\b(?: is| was)?\W{1,4}$|\b(?!is"
    r"|pr)[a-z]{2,12} ?# ?$"
)
JOINING = re.compile(
    "number|no|num|id|code|is|was|are|s|of|my|the|ends?|ending|in|with|last|four|digits|security"
    "|record|card"
)
IBAN = re.compile(r"\b[A-Z]{2}\d\d(?:[ .-]?[A-Z0-9]){11,30}", re.I)

_CODE = (
    r"(?:(?-i:[A-Z]{1,4})[ -])?[a-z-]{0,12}\d[a-z\d]{0,24}"
    r"(?:[ ./_-]{1,3}(?:[a-z]{0,4}\d[a-z\d]{0,12}|(?-i:[A-Z]{1,4})\b)){0,19}"
)
_LINK = r"(?:[^\w\n]{1,6}(?:[a-z']{1,12}[^\w\n]{1,6}){0,4}?|\W{0,6})"
_LABELS = {
    "SSN": "ssn|ss#|social security|social|itin|tax ?(?:payer )?id|national insurance",
    "MEDICAL_ID": "mrn|medical record|(?:patient|record|chart|hospital) ?(?:id|no|number|#)|chart"
    "|nhs|medicare|medicaid|health (?:plan|card)|insurance|subscriber|beneficiary|rx|prescription"
    "|med rec|accession|specimen|encounter|pacemaker|implant|pump|npi|dea"
    "|participant|subject|donor|group|member(?:ship)?|insurer|mbi|chi|ohip|hicn|mr ?#|urn|sample"
    "|stent|defibrillator|icd serial|monitor serial|hearing aid|cpap|admission (?:no|number)",
    "ID": "passport|licen[cs]e|dl|plate|vin|imei|national id|id (?:card|number)"
    "|(?:member|employee|student|customer|user|tax|badge|staff) ?(?:id|no|number|#)|policy|claim"
    "|visa|permit|registration|certificate|identity"
    "|reg|tag|badge|payroll|pension|voter|aadhaar|pan|sin|nino|tfn|cpf|dni|nie|bsn|pps|pesel|utr"
    "|ein|tin|loyalty|frequent flyer|user ?name|login|pin|passcode|password|green card",
    "ACCOUNT": "account|acct|routing|sort code|iban|card|cvv|cvc|a/c|aba|bsb|savings|checking"
    "|amex|mastercard|wallet",
    "PHONE": "phone|tel|telephone|mobile|cell|fax|call|ring|dial|text|sms|whatsapp"
    "|reach me|contact|ph|mob|landline|pager|my number",
    "ADDRESS": "zip|zip code|postcode|postal code",
}
MIN_DIGITS = {"PHONE": 7, "SSN": 4, "ACCOUNT": 6, "ADDRESS": 2}
_LABELLED = [
    *(
        (kind, rf"(?<![a-z])(?:{label})(?![a-z]){_LINK}({_CODE})")
        for kind, label in _LABELS.items()
    ),
    (
        "DATE",
        r"(?<![a-z])(?:dob|d\.o\.b|born|b-?day|dod|dos|passed away|date of service|gave birth"
        r"|birth\w{0,4}|admi(?:tted|ssion)|discharged?|died"
        rf"|death|deceased|diagnosed|surgery|seen|visit|appointment)(?![a-z]){_LINK}({_DATE})",
    ),
    (
        "ADDRESS",
        rf"\b(?:address|lives?|living|resides?|at|to|(?:ship|send|deliver)\w{{0,3}}){_LINK}"
        rf"((?:{_UNIT},? )?\d{{1,5}}[a-z]? "
        rf"(?:(?!(?:the|an?|of|on|in|to|per|min\w*|hours?|miles?|km|[ap]m) )[a-z']{{1,20}} ){{1,3}}"
        rf"(?:{_STREET})\b(?:\.?,? {_UNIT})?(?-i:(?:, [a-z]{{4,20}}\b)?{_TOWN})"
        rf"(?:,? (?:{_POSTCODE}|[a-z]{{2}} \d{{5}}))?)",
    ),
]
AFTER_LABELS = [(kind, re.compile(pattern, re.I)) for kind, pattern in _LABELLED]

# The letters are those that pass for 0 and 1.
NUMBER = re.compile(
    r"(?<![\w+])[+(]{0,2}\d(?:[\s.\-_/*~|()]{0,3}+(?:\d|[OolI](?=[\d-]))){6,40}+"
    r"(?: ?(?:x|ext\.?) ?\d{1,5})?"
)
AS_DIGITS = str.maketrans("OolI", "0011")
IMPERSONAL = re.compile(
    r"(?:\b(?:order|invoice|tracking|parcel|ticket|sku|isbn|ean|upc|barcode|serial|part|model|build"
    r"|version|batch|lot|ref|reference|timestamp|epoch|transaction|case|item|product|error"
    r"|confirmation|booking|receipt|quote|po|rma|shipment|consignment|waybill|job|run|request|trace"
    r"|commit|issue|flight|catalogue|catalog|coupon|voucher|promo|gtin|doi|pmid|issn|ndc|cpt|loinc"
    r"|snomed|population|total|count|reading|value|score|seed|size|checksum|hash|unix|patent)s?"
    rf"\b{_LINK}[a-z]{{0,4}}-?|[$\u20ac\u00a3] ?)$",
    re.I,
)
UNIT_OF_MEASURE = re.compile(
    r" ?(?:euros?|dollars|pounds|usd|eur|gbp|points|units|miles|km|mm|mg|kg|[kmg]b|times|%"
    r"|bytes|bits|rows|records|people|views|items|ms|seconds|steps|tokens|metres|meters|kwh|hz"
    r"|kr)(?!\w)",
    re.I,
)
DATES = re.compile(rf"(?<![\w./-])(?=\S{{6}}|\w+ \w+,? \w){_DATE}", re.I)
ABOUT_HEALTH = re.compile(
    r"\b(?:patient|pt\b|ward\b|stroke|attack|seizure|fractur|infusion|tested|fell\b|referr|icu"
    r"|biopsy|scan|x-ray|mri|ct|labs?|blood|therapy|dose"
    r"|vaccin|symptom|onset|diagnos|prescri|operat(?:ed|ion)|surg|procedure|follow-up|treat|consult"
    r"|presents|injur|pregnan|chemo|dialysis|transplant|hospitali[sz]|(?:to|in|left) hospital"
    r"|[a-z]{3,12}(?:scopy|ectomy|plasty|ogram)|ultrasound|check-?up|relapse|overdose|\d ?mg\b"
    r"|pain\b)",
    re.I,
)
NOT_AN_ID = re.compile(
    r"\d{4}-\d\d-\d\d(?:\D.*)?|\d\d?[/.]\d\d?[/.]\d{4}(?:\D.*)?|\d+\.\d+|\d{1,3}(?:[ .]000)+"
    r"|\d{1,3}(?:\.\d{1,3}){3}|(?:(?:19|20)\d\d\W{0,3}){2,9}|(?:\d\d?\.\d\d?[ /-]{1,3})+[\d.]{1,5}",
    re.S,
)
