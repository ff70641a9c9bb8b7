"""The built-in faults as one union, for the plan's model."""

from typing import Annotated, Union

from pydantic import Field

from stagestorm.plan.fault import fault_classes

Fault = Annotated[Union[*fault_classes()], Field(discriminator="type")]
