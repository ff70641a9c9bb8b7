"""A whole plan. Rules that span its sections are in `crosschecks`."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from stagestorm.plan.allowed_hosts import checked_host
from stagestorm.plan.dependencies import Dependency, Service
from stagestorm.plan.faults import Fault
from stagestorm.plan.faults.menu import RandomFaults
from stagestorm.plan.fields import Model, Name, Reference, Text, Whole
from stagestorm.plan.load import Load
from stagestorm.plan.target import Endpoint, Target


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
