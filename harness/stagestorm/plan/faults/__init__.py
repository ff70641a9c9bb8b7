"""The faults that a plan can schedule, one module for each family."""

from typing import Annotated

from pydantic import Field

from stagestorm.plan.faults.http import HttpFault
from stagestorm.plan.faults.process import ProcessFault
from stagestorm.plan.faults.stage import StageFault
from stagestorm.plan.faults.tcp import TcpFault

Fault = Annotated[TcpFault | HttpFault | StageFault | ProcessFault, Field(discriminator="type")]
