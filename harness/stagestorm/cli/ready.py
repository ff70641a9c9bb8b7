"""`stagestorm list`."""

import shutil
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from stagestorm.plan.document import parse_yaml
from stagestorm.plan.ready import ready_plans, ready_profiles, shipped

_NARROWEST_TEXT = 30


def list_command() -> None:
    top = shipped("chaos")
    groups: defaultdict[Path, dict[str, Path]] = defaultdict(dict)
    for name, path in ready_plans().items():
        groups[path.parent][name] = path
    _list(f"Plans, for `stagestorm run NAME` (in {top}):", groups.pop(top))
    for folder, plans in sorted(groups.items()):
        group = folder.relative_to(top)
        print()
        _list(f"The group `{group}`: `stagestorm run {group}` runs all {len(plans)}.", plans)
    print()
    _list(f"Load profiles, for `--load NAME` (in {shipped('loadprofiles')}):", ready_profiles())


def _list(title: str, files: dict[str, Path]) -> None:
    """On a terminal, a long description wraps under itself. Piped, each keeps to one line."""
    print(title)
    indent = max(map(len, files)) + 2
    room = max(shutil.get_terminal_size().columns - indent, _NARROWEST_TEXT)
    for name, path in files.items():
        content = parse_yaml(path.read_text(encoding="utf-8"), str(path)).data
        text = " ".join(content.get("description", "").split())
        lines = textwrap.wrap(text, room) if sys.stdout.isatty() else [text]
        print(f"{name:<{indent}}" + f"\n{'':<{indent}}".join(lines))
