"""What a package needs to add its own kind of target or fault. See docs/design.md."""

from stagestorm.errors import Problem
from stagestorm.faults.http import BodyFault, HttpFault
from stagestorm.faults.http.rules import Refusal
from stagestorm.faults.process import PressureFault
from stagestorm.faults.stage import StageFault
from stagestorm.faults.tcp import ToxicFault
from stagestorm.judge.grammar import Observable
from stagestorm.plan.fault import Hints, Suggestion
from stagestorm.plan.fields import Model, Seconds
from stagestorm.plan.target import ServerKind, TargetKind
from stagestorm.targets.base import (
    Answer,
    Blocked,
    CallResult,
    Failure,
    OpenTarget,
    TargetCall,
    TargetContext,
)

__all__ = [
    "Answer",
    "Blocked",
    "BodyFault",
    "CallResult",
    "Failure",
    "Hints",
    "HttpFault",
    "Model",
    "Observable",
    "OpenTarget",
    "PressureFault",
    "Problem",
    "Refusal",
    "Seconds",
    "ServerKind",
    "StageFault",
    "Suggestion",
    "TargetCall",
    "TargetContext",
    "TargetKind",
    "ToxicFault",
]
