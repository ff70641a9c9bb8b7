"""Whether a Python check that returns None has passed.

It has if it is made of asserts, or returns only to complain. But `return re.search(…)` and
`if good: return True` give None for a wrong answer, and if every answer is wrong they give
nothing else. So only the source can tell the two apart.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def passes_in_silence(check: Callable[..., Any]) -> bool:
    while isinstance(check, partial):
        check = check.func
    try:
        source = inspect.getsource(check if inspect.isroutine(check) else type(check).__call__)
        definition = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(definition, _FUNCTIONS):
        return False
    returned = list(_returned(definition))
    complains = any(ast.unparse(value) != "None" for value in returned)
    # A check that has no way to object has most likely lost its `return`.
    can_object = complains or any(map(_raises, ast.walk(definition)))
    return can_object and all(map(_never_approves, returned))


def _raises(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func).lower()
    return isinstance(node, ast.Assert | ast.Raise)


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, _FUNCTIONS):
            yield from _returned(child)


def _never_approves(value: ast.expr) -> bool:
    if isinstance(value, ast.IfExp):
        return _never_approves(value.body) and _never_approves(value.orelse)
    if isinstance(value, ast.Constant):
        return value.value is not True
    return isinstance(value, ast.JoinedStr)
