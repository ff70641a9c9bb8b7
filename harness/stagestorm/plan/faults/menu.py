"""`random_faults`: a menu that the seed draws from."""

from typing import Any

from pydantic import Field

from stagestorm.plan.fields import Model, Name, PositiveSeconds, Seconds


class RandomFaults(Model):
    """Each item of the menu is a fault with no name and no times."""

    menu: list[dict[str, Any]] = Field(min_length=1)
    duration_s: PositiveSeconds
    every_s: PositiveSeconds
    """The mean time from the start of one to the start of the next."""
    during: Name | None = None
    start_s: Seconds | None = None
    until_s: PositiveSeconds | None = None
