"""Cases that a target would not be sent."""

from collections.abc import Iterator

from stagestorm.errors import Problem
from stagestorm.plan.case_source import CaseSource
from stagestorm.plan.target import TargetKind


def unreached_cases(kind: TargetKind, source: CaseSource) -> Iterator[Problem]:
    return kind.problems_with_cases(source.raw, source.generator)
