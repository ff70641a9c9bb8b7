"""Python imports this at start-up, because the run puts this folder first on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120
_PACKAGE = "_stagestorm_guard"


def _guard() -> None:
    """Loads the guard by path and under another name, as this Python may not have Stagestorm."""
    spec = importlib.machinery.ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [_HERE.rsplit(os.sep, 3)[0]]
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(_PACKAGE + ".outbound.inprocess.install").install()


def _give_way() -> None:
    """Imports the `sitecustomize` that this one hides, such as OpenTelemetry's."""
    sys.path[:] = [path for path in sys.path if path != _HERE]
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)


if sys.version_info >= (3, 9):  # noqa: UP036
    _guard()
_give_way()
