"""Parts for guards."""

from stagestorm.stages._guards._injection import InjectionGuard
from stagestorm.stages._guards._limits import InputLimitsGuard
from stagestorm.stages._guards._passes import LlmPass, NerPass
from stagestorm.stages._guards._policy import PolicyGuard
from stagestorm.stages._guards._redaction import RedactionStage
from stagestorm.stages._guards._tool_calls import ToolCallGuard
from stagestorm.stages._guards._validating import ValidatingGuard

__all__ = [
    "InjectionGuard",
    "InputLimitsGuard",
    "LlmPass",
    "NerPass",
    "PolicyGuard",
    "RedactionStage",
    "ToolCallGuard",
    "ValidatingGuard",
]
