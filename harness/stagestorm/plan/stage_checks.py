"""Which targets a stage fault can reach. Like `crosschecks`, it reads the raw data."""

from collections.abc import Iterator
from typing import Any

from stagestorm.errors import Problem


def stage_faults(plan: dict[str, Any]) -> Iterator[Problem]:
    faults, target, load = (plan.get(key) for key in ("faults", "target", "load"))
    kinds = {key for key, value in target.items() if value} if isinstance(target, dict) else set()
    is_outside = kinds & {"http", "openai"} or (isinstance(load, dict) and "locustfile" in load)
    for index, fault in enumerate(faults if isinstance(faults, list) else ()):
        if not (isinstance(fault, dict) and str(fault.get("type")).startswith("stage_")):
            continue
        if is_outside:
            message = (
                "a stage fault needs a pipeline or a function as the target. "
                "For a server, aim a TCP or HTTP fault at a dependency."
            )
            yield Problem(message, ("faults", index, "type"))
        elif "function" in kinds and fault.get("stage") is not None:
            message = "only a pipeline target has stages. Aim at a function with call: module:name."
            yield Problem(message, ("faults", index, "stage"))
