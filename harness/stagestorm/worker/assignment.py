"""What a process that loads the user's code is told, and how it takes on the user's setting."""

import copy
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from stagestorm.outbound.inprocess.install import install
from stagestorm.plan.dependencies import Direct, no_dependencies
from stagestorm.plan.document import Document
from stagestorm.plan.model import Plan
from stagestorm.plan.validation import validate_plan
from stagestorm.processes.tree import MARK_VARIABLE


@dataclass(frozen=True)
class Assignment:
    plan: dict[str, Any]
    search_paths: list[str]
    python_path: list[str]
    folder: str
    env: Mapping[str, str]
    secrets: list[str]
    task: Literal["import", "build", "serve"] = "serve"
    casebook: str = ""
    origin: str | None = None
    proxy_port: int | None = None
    direct: Direct = field(default_factory=no_dependencies)
    consistent: bool = False
    """Whether baselines are to be taken between building and serving."""
    has_baselines: bool = False
    """Whether they have been taken already, on another node."""
    actor: int = 0
    log: str = ""
    requests_address: str = ""

    @property
    def typed_plan(self) -> Plan:
        return validate_plan(Document(copy.deepcopy(self.plan)))[0]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def save(self, scratch: Path, log: Path) -> Path:
        """For a process that is to log to `log`. A command line would show its secrets to all."""
        path = scratch / f"{log.stem}.assignment"
        path.write_text(replace(self, log=str(log)).to_json())
        return path

    @classmethod
    def from_json(cls, text: str) -> "Assignment":
        return cls(**json.loads(text))

    def import_path(self, own: Sequence[str]) -> list[str]:
        """What the caller put ahead of its libraries stays ahead, as pytest's `pythonpath` does.

        The `search_paths` are left for importing the user's code to put ahead of all.
        """
        added = [path for path in self.python_path if path not in self.search_paths]
        ahead = takewhile(lambda path: path not in own, added)
        return list(dict.fromkeys([*ahead, *own, *added]))

    def move_in(self) -> None:
        """Make this process look to the target like the shell that the run was started from.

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
