"""What a package needs to add its own kind of target or fault. See docs/design.md."""

from stagestorm.errors import Problem
from stagestorm.judge.grammar import Observable
from stagestorm.plan.fields import Model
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
    "CallResult",
    "Failure",
    "Model",
    "Observable",
    "OpenTarget",
    "Problem",
    "ServerKind",
    "TargetCall",
    "TargetContext",
    "TargetKind",
]
