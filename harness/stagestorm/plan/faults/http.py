"""Faults on single HTTP calls to a dependency."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stagestorm.plan.faults.base import DependencyFault, Family, Share
from stagestorm.plan.fields import PositiveSeconds, Seconds, Whole


def _path(text: str) -> str:
    if not text.startswith(("/", "*")):
        raise ValueError(f"{text!r} is not a path. Write one like /v1/chat or */query.")
    if "?" in text:
        raise ValueError("is matched against the path alone. Leave out the query.")
    return text


def _method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z-]+", text):
        raise ValueError(f"{text!r} is not an HTTP method. Write one like POST.")
    return text.upper()


def _whole_seconds(value: float) -> float:
    if not value.is_integer() or value > 1e9:
        raise ValueError("must be whole seconds, up to a billion: a Retry-After holds no others.")
    return value


class _Http(DependencyFault):
    family: ClassVar[Family] = "http"

    share: Share = 1.0
    path: Annotated[str, AfterValidator(_path)] | None = None
    method: Annotated[str, AfterValidator(_method)] | None = None


class _Refusal(_Http):
    status: Whole = Field(ge=400, le=599)
    retry_after_s: Annotated[Seconds, AfterValidator(_whole_seconds)] | None = None
    retry_after_as: Literal["seconds", "date", "malformed"] = "seconds"

    @model_validator(mode="after")
    def _has_a_time_to_give(self) -> Self:
        form = self.retry_after_as if "retry_after_as" in self.model_fields_set else None
        if form in ("seconds", "date") and self.retry_after_s is None:
            raise ValueError(f"has `retry_after_as: {form}`, so it needs `retry_after`, like 2s.")
        return self


class HttpStatus(_Refusal):
    """Answers with `status`. The dependency never sees the call."""

    type: Literal["http_status"]


class FailFirst(_Refusal):
    """Answers the first `attempts` of each call with `status`, and lets the next one through."""

    type: Literal["fail_first"]
    attempts: Whole = Field(ge=1)
    status: Whole = Field(503, ge=400, le=599)


class RateLimit(_Http):
    """Lets `limit` calls through in each `window`, and answers the rest with 429."""

    type: Literal["rate_limit"]
    limit: Whole = Field(ge=1, le=10**9)
    window_s: PositiveSeconds = 1.0
    algorithm: Literal["token_bucket", "fixed_window", "sliding_window"] = "token_bucket"
    burst: Whole | None = Field(None, ge=1, le=10**9)

    @model_validator(mode="after")
    def _only_a_bucket_bursts(self) -> Self:
        if self.burst and self.algorithm != "token_bucket":
            raise ValueError(f"has `burst`, the size of a token_bucket, but is a {self.algorithm}.")
        return self


class HttpDelay(_Http):
    """Holds the call for `delay`, give or take `jitter`, before the dependency sees it."""

    type: Literal["http_delay"]
    delay_s: PositiveSeconds
    jitter_s: Seconds = 0.0


class HttpTruncated(_Http):
    """Drops the connection partway through the reply's body."""

    type: Literal["http_truncated"]


class HttpMalformed(_Http):
    """The reply arrives whole, but its body does not parse."""

    type: Literal["http_malformed"]


class HttpEmpty(_Http):
    """The reply keeps its status and its JSON's shape, but its lists and strings are empty."""

    type: Literal["http_empty"]


BodyFault = HttpTruncated | HttpMalformed | HttpEmpty
HttpFault = HttpStatus | FailFirst | RateLimit | HttpDelay | BodyFault
