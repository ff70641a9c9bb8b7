"""Imports the code that a plan names, with a clear message if that fails."""

import importlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from stagestorm.errors import suggest

ASSERTS_ARE_OFF = (
    "PYTHONOPTIMIZE is set, which would strip the asserts that check answers. Unset it."
)

_PACKAGE = Path(__file__).resolve().parents[1]
HARNESS_FILES = ("<", *(str(_PACKAGE / name) for name in ("worker", "faults", "targets")))
"""The path prefixes of the frames that call the user's code."""
# Not sys.prefix: that may be /usr, and the user's code in /usr/src/app.
LIBRARY_FILES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class BadCode(Exception):
    """The user's code cannot be used. The message is shown to the user."""

    def __init__(self, message: str, *, certain: bool = True) -> None:
        super().__init__(message)
        self.certain = certain
        """False if it might have worked with the plan's dependencies up."""


def resolve(reference: str, search_paths: Sequence[str]) -> Any:
    """The object at `module:name` or `file.py:name`."""
    source, _, path = reference.rpartition(":")
    if not (source and path):
        raise BadCode(f"{reference!r} does not name code. Write module:name or file.py:name.")
    sys.path[:0] = [folder for folder in search_paths if folder not in sys.path]
    try:
        module = (
            _file(source, search_paths) if source.endswith(".py") else _module(source, search_paths)
        )
    except BadCode:
        raise
    except (Exception, SystemExit) as error:
        raise BadCode(
            f"{source} does not import: {describe(error)}",
            certain=isinstance(error, ImportError | SyntaxError | NameError),
        ) from error
    found: Any = module
    for name in path.split("."):
        if not hasattr(found, name):
            public = [choice for choice in dir(found) if not choice.startswith("_")]
            place = getattr(module, "__file__", None) or "built in"
            raise BadCode(f"{source} ({place}) has no '{name}'. {suggest(name, public)}")
        found = getattr(found, name)
    return found


def describe(error: BaseException) -> str:
    """The error, and the last line of the user's own code that led to it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    frames = traceback.extract_tb(error.__traceback__)[:]
    frames = [frame for frame in frames if not frame.filename.startswith(HARNESS_FILES)]
    frames = [frame for frame in frames if not frame.filename.startswith(LIBRARY_FILES)] or frames
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    hint = " Set target.event_loop to asyncio." if "uvloop.Loop" in str(error) else ""
    return f"{type(error).__name__}: {error}{place}{hint}"


def _module(name: str, search_paths: Sequence[str]) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        parent = (error.name or "").rpartition(".")[0]
        folders = getattr(sys.modules[parent], "__path__", []) if parent else search_paths
        nearby = [m.name for m in pkgutil.iter_modules(folders, f"{parent}." if parent else "")]
        hint = f" {suggest(error.name or name, nearby)}" if nearby else ""
        raise BadCode(
            f"there is no module '{error.name}' beside the plan, in the working folder or "
            f"installed.{hint}"
        ) from None


def _file(name: str, search_paths: Sequence[str]) -> ModuleType:
    paths = [Path(folder, name).resolve() for folder in search_paths]
    path = next((path for path in paths if path.is_file()), None)
    if path is None:
        nearby = [str(Path(name).parent / file.name) for file in paths[0].parent.glob("*.py")]
        hint = f" {suggest(name, nearby)}" if nearby else ""
        raise BadCode(f"there is no file {name} beside the plan or in the working folder.{hint}")
    # Imported by its dotted name where it can be, so that its relative imports work and other
    # modules that import it share its state.
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    dotted = ".".join(parts)
    try:
        spec = importlib.util.find_spec(dotted)
    except (ModuleNotFoundError, ValueError):
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return importlib.import_module(dotted)
    return _under_another_name(path)


def _under_another_name(path: Path) -> ModuleType:
    """For a file whose own name is taken, as `queue.py` is."""
    name = f"stagestorm_user_{abs(hash(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
