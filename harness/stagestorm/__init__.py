"""Load and chaos testing that also checks the answers.

The public Python surface is the three names here, `stagestorm.stages` and `stagestorm.plugins`.
Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stagestorm.api import Result, run
    from stagestorm.errors import SetupError
else:
    _HOMES = {"run": "api", "SetupError": "errors", "Result": "api"}

    # On first use, so that production code that imports `stagestorm.stages` gets nothing else.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'stagestorm' has no attribute {name!r}")
        return getattr(import_module(f"stagestorm.{_HOMES[name]}"), name)


__all__ = ["Result", "SetupError", "run"]
