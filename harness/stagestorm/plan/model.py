"""A whole plan. Rules that span its sections are in `crosschecks`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from stagestorm.plan.allowed_hosts import checked_host
from stagestorm.plan.cases import Checks
from stagestorm.plan.dependencies import Dependency, Service
from stagestorm.plan.faults import Fault
from stagestorm.plan.faults.menu import RandomFaults
from stagestorm.plan.faults.process import MemoryBytes
from stagestorm.plan.fields import Model, Name, PositiveSeconds, Reference, Text, Whole
from stagestorm.plan.load import Load
from stagestorm.plan.remote import Endpoint, Http, OpenAI
from stagestorm.plan.stream import StreamKeys

TARGET_KINDS = ("pipeline", "function", "http", "openai")


class Target(Model):
    pipeline: Reference | None = None
    function: Reference | None = None
    http: Http | None = None
    openai: OpenAI | None = None
    args: dict[str, Any] = {}
    interceptors: Reference | None = None
    actors: Whole = Field(2, ge=1, le=256)
    timeout_s: PositiveSeconds = 30.0
    memory_limit: MemoryBytes | None = None
    on_timeout: Literal["cancel", "abandon"] = "cancel"
    event_loop: Literal["uvloop", "asyncio"] = "uvloop"
    degraded_when: Checks = {}
    stream: StreamKeys = StreamKeys()
    reply: Text | None = None
    record_parts: bool = False

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if [self.pipeline, self.function, self.http, self.openai].count(None) < 3:
            raise ValueError(f"needs exactly one of {', '.join(TARGET_KINDS)}.")
        if self.args and (self.http or self.openai):
            raise ValueError("has args, which only a pipeline or a function can take.")
        if self.interceptors and not self.pipeline:
            raise ValueError("has interceptors, which only a pipeline can take.")
        if self.openai and self.stream.model_fields_set:
            raise ValueError("has stream, but an openai target's layout is known. Leave it out.")
        return self


class Folders(Model):
    """For a plan that is kept away from what it names. Each is from the plan's own folder."""

    plan: Text | None = None
    working: Text | None = None


class Outbound(Model):
    """How the run guards against calls to other machines."""

    expect_refused: list[Annotated[Text, AfterValidator(checked_host)]] = []
    probes: Whole = Field(3, ge=0, le=100)


class Plan(Model):
    name: Text = Field(min_length=1)
    description: Text = ""
    seed: Whole = Field(0, ge=0, lt=2**63)
    folders: Folders = Folders()
    target: Target = Target()
    load: Load
    services: dict[Name, Service] = {}
    dependencies: dict[Name, Dependency] = {}
    outbound: Outbound = Outbound()
    cases: Any = None
    """Checked one at a time, by `case_source`, as there may be a million."""
    faults: list[Fault] = []
    random_faults: RandomFaults | None = None
    expect: list[str] = []
    steady: list[str] = []
    abort: list[str] = []
    check: Reference | None = None
    metrics: dict[Name, Reference] = {}
    before_run: Reference | None = None
    consistent: bool = False

    @property
    def probes(self) -> int:
        """How many single requests come first. None go to a server that the run did not start."""
        is_watched = bool(self.services) or not self.endpoint
        return self.outbound.probes if is_watched and not self.load.locustfile else 0

    @property
    def endpoint(self) -> Endpoint | None:
        """The server that the load goes to, if it goes to one."""
        if self.load.host or self.load.service:
            where = {"url": self.load.host} if self.load.host else {"service": self.load.service}
            return Endpoint.model_construct(None, **where)
        return self.target.http or self.target.openai
