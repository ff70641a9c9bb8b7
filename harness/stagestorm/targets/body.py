"""The body of a request: its media type decides how placeholders are escaped in it."""

import html
import json
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import uuid4

from stagestorm.plan.template import (
    Template,
    TemplatePart,
    as_json,
    as_text,
    in_header,
    in_json_string,
    in_url,
    json_parts,
    split,
)

JSON = "application/json"
_FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
_NEVER_JSON = ("multipart/", "xml", "msgpack", "protobuf", "cbor")
_FILE_KEYS = {"filename", "content", "content_type"}
_TEXT = "text/plain; charset=utf-8"
_OPENS_LIKE_JSON = re.compile(r"""\s*(\[\s*)*(\{\s*["']|\[\s*")""")
_ESCAPED = re.compile(r"\\.", re.DOTALL)


class RequestBody(NamedTuple):
    template: Template
    content_type: str


def media_type_of(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return media_type.endswith(("/json", "+json"))


def body_of(body: Any, content_type: str | None) -> RequestBody:
    """Raises ValueError, with what would work."""
    media_type = media_type_of(content_type or "")
    if media_type == _FORM:
        return RequestBody(Template(_form_parts(body)), content_type or _FORM)
    if media_type == MULTIPART and isinstance(body, dict):
        boundary = uuid4().hex
        return RequestBody(
            Template(_multipart_parts(body, boundary)), f"{MULTIPART}; boundary={boundary}"
        )
    if media_type == MULTIPART and "boundary=" not in (content_type or "").lower():
        raise ValueError('is multipart, so it must be a mapping of fields, as in {q: "{input}"}.')
    if not isinstance(body, str):
        if any(word in media_type for word in _NEVER_JSON):
            raise ValueError(
                f"would be sent as JSON, but its Content-Type is {media_type}. Write it as text."
            )
        return RequestBody(Template(json_parts(body)), content_type or JSON)
    return _text_body(body, media_type, content_type)


def _text_body(body: str, media_type: str, content_type: str | None) -> RequestBody:
    text, written_json = Template(split(body, as_text)), Template(_written_json_parts(body))
    if is_json(media_type) or "ndjson" in media_type or _OPENS_LIKE_JSON.match(body):
        if not (reason := _why_not_json(written_json)) or "ndjson" in media_type:
            return RequestBody(written_json, content_type or JSON)
        if text.placeholders and (is_json(media_type) or not media_type):
            raise ValueError(
                f"is not valid JSON: {reason}. Write it as a mapping, or if it is not meant "
                "to be JSON, give its Content-Type under headers."
            )
    elif body.lstrip().startswith("[") and not _why_not_json(written_json):
        return RequestBody(written_json, content_type or JSON)
    if media_type.endswith(("xml", "html")):
        text = Template(split(body, lambda value: html.escape(as_text(value))))
    return RequestBody(text, content_type or _TEXT)


def _written_json_parts(text: str) -> Iterator[TemplatePart]:
    """Between quotes a placeholder is part of that string. Elsewhere it is a whole value."""
    quotes = 0
    for part in split(text, as_json):
        if isinstance(part, str):
            quotes += _ESCAPED.sub("", part).count('"')
            yield part
        else:
            yield replace(part, escape=in_json_string) if quotes % 2 else part


def _why_not_json(template: Template) -> str | None:
    try:
        json.loads("".join(p if isinstance(p, str) else p.escape(None) for p in template.parts))
    except json.JSONDecodeError as error:
        return error.msg.lower().removesuffix(" at")
    return None


def _form_parts(body: Any) -> Iterator[TemplatePart]:
    if isinstance(body, str):
        yield from split(body, in_url)
        return
    if not isinstance(body, dict) or any(isinstance(v, dict | list) for v in body.values()):
        raise ValueError(
            "is a form, so it must be text or a mapping of plain values, with any placeholder "
            "in quotes."
        )
    for index, (key, value) in enumerate(body.items()):
        yield f"{'&' if index else ''}{in_url(key)}="
        yield from split(as_text(value), in_url, in_url)


def _multipart_parts(fields: dict[str, Any], boundary: str) -> Iterator[TemplatePart]:
    """A list is the same field several times."""
    for name, given in fields.items():
        for value in given if isinstance(given, list) else [given]:
            yield f'--{boundary}\r\nContent-Disposition: form-data; name="{_in_quotes(name)}"'
            yield from _field_parts(value)
            yield "\r\n"
    yield f"--{boundary}--\r\n"


def _field_parts(value: Any) -> Iterator[TemplatePart]:
    """What follows the field's name. A mapping with a `filename` is a file; others are JSON."""
    content = value
    if isinstance(value, dict) and "filename" in value:
        if not {"content"} <= value.keys() <= _FILE_KEYS:
            raise ValueError("has a file, whose keys must be filename, content and content_type.")
        filename, content = as_text(value["filename"]), value["content"]
        guessed = mimetypes.guess_type(filename)[0] or "application/octet-stream"
        yield from ('; filename="', *split(filename, _in_quotes, _in_quotes), '"')
        yield f"\r\nContent-Type: {in_header(value.get('content_type', guessed))}"
    yield "\r\n\r\n"
    yield from split(content, as_text) if isinstance(content, str) else json_parts(content)


def _in_quotes(value: Any) -> str:
    """Escapes the name of a field or a file as browsers do."""
    return as_text(value).translate({ord('"'): "%22", ord("\r"): "%0D", ord("\n"): "%0A"})
