"""What a process that loads the user's code is told, and how it takes on the user's environment."""

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stagestorm.outbound.inprocess.install import install
from stagestorm.plan.dependencies import Direct, no_dependencies
from stagestorm.plan.model import Plan
from stagestorm.processes.tree import MARK_VARIABLE

if TYPE_CHECKING:  # An actor has no need of what it imports, such as NumPy.
    from stagestorm.plan.draft import Draft


@dataclass(frozen=True)
class Assignment:
    pickled_plan: bytes
    """Unpickling it may import a user's package, which needs the user's environment."""
    search_paths: list[str]
    python_path: list[str]
    folder: str
    case_store: str
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    origin: str | None = None
    proxy_port: int | None = None
    direct: Direct = field(default_factory=no_dependencies)
    log: str = ""

    def import_path(self, own: Sequence[str]) -> list[str]:
        """What the caller put ahead of its libraries stays ahead, as pytest's `pythonpath` does.

        The `search_paths` are left out here: importing the user's code puts them first.
        """
        added = [path for path in self.python_path if path not in self.search_paths]
        ahead = takewhile(lambda path: path not in own, added)
        return list(dict.fromkeys([*ahead, *own, *added]))

    def enter(self) -> Plan:
        """Makes this process look to the target like the shell that the run was started from.

        That gives back the real HOME, and undoes Ray's limits, such as OMP_NUM_THREADS=1.
        """
        for name in os.environ.keys() - self.env.keys():
            if not name.startswith("RAY_") and name != MARK_VARIABLE:
                del os.environ[name]
        os.environ.update({k: v for k, v in self.env.items() if k != MARK_VARIABLE})
        install()
        os.chdir(self.folder)
        sys.path[:] = self.import_path(sys.path)
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(log, descriptor)
            stream = os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)
            setattr(sys, name, stream)
        os.close(log)
        plan: Plan = pickle.loads(self.pickled_plan)
        return plan


class ActorAssignment(NamedTuple):
    assignment: Assignment
    number: int
    mark: str
    """For its environment, so that the node can find all the processes that it starts."""
    runs_before_run: bool


def assignment_for(
    draft: "Draft", case_store: Path | None = None, env: Mapping[str, str] | None = None
) -> Assignment:
    """`env` is added to this process's environment."""
    return Assignment(
        pickled_plan=pickle.dumps(draft.plan),
        search_paths=draft.search_paths,
        python_path=[str(Path(path).absolute()) for path in sys.path],
        folder=str(draft.working),
        case_store=str(case_store or ""),
        env={**os.environ, **(env or {}), **draft.secrets.environment},
        secrets=draft.secrets.values,
    )
