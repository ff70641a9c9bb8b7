"""Finds the responses that a statement was reading when it raised, without running any of it."""

import ast
import inspect
import linecache
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from stagestorm.load.locustfile.calls import TrackedRequest, request_of

_LIBRARY_PATHS = (
    "<",
    str(Path(__file__).parent),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)
_Span = tuple[tuple[int, int], tuple[int, int]]

ResponseRead = TrackedRequest | int | None
"""A request, the status of another client's response, or None for any other value."""


def responses_read(error: BaseException, requests: Iterable[TrackedRequest]) -> list[ResponseRead]:
    """What the user's statement that raised was reading. It may make a request itself."""
    found, traceback = None, error.__traceback__
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_LIBRARY_PATHS):
            found = traceback
        traceback = traceback.tb_next
    if found is None:
        return [None]
    frame, made = found.tb_frame, list(requests)
    reads: list[ResponseRead] = []
    for part in _parts(frame.f_code, found.tb_lasti):
        reads += [read for source in part for read in _reads(source, frame, made)] or [None]
    # A `finally` may have given a variable another response since.
    return [
        None if isinstance(r, TrackedRequest) and r.handling is error else r for r in reads
    ] or [None]


def _reads(
    node: ast.expr, frame: FrameType, requests: list[TrackedRequest]
) -> Iterator[ResponseRead]:
    file = frame.f_code.co_filename
    for request in requests:
        calls = (_span(*call) for call in request.stack if call[0].co_filename == file)
        if any(_contains(node, call) for call in calls):
            yield request
    variables, own = {**frame.f_globals, **frame.f_locals}, _names(node, ast.Store)

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            return inspect.getattr_static(value_of(node.value), node.attr, None)
        return variables.get(node.id) if isinstance(node, ast.Name) and node.id not in own else None

    for value in map(value_of, _variables(node, ast.Load)):
        for item in value if type(value) in (list, tuple) else [value]:
            if known := request_of(item):
                yield known
            elif type(status := inspect.getattr_static(item, "status_code", None)) is int:
                yield status


@cache
def _parts(code: CodeType, offset: int) -> list[list[ast.expr]]:
    """Each operand of the statement's `and` or `or`, with the expressions that it came from."""
    tree, span = _parse(code.co_filename), _span(code, offset)
    around = [
        node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _contains(node, span)
    ]
    match around:
        case (
            [*_, ast.Assert(test=read) | ast.If(test=read) | ast.For(iter=read)]
            | [*_, ast.Assign(value=read) | ast.Expr(value=read)]
            | [*_, ast.If(test=read), ast.Raise()]
        ):
            scope = next((n for n in reversed(around) if isinstance(n, ast.FunctionDef)), tree)
            return [list(_sources(part, scope, read)) for part in _operands(read)]
    return []


def _operands(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.BoolOp):
        for value in node.values:
            yield from _operands(value)
    else:
        yield node


def _sources(node: ast.expr, scope: ast.AST, statement: ast.expr) -> Iterator[ast.expr]:
    """After `data = r.json()`, to read `data` is to read `r`, unless either is assigned again."""
    yield node
    stores = [(n.lineno, ast.unparse(n)) for n in _variables(scope, ast.Store)]
    counts = Counter(name for _, name in stores)
    assigned_once = {name for name in _names(node, ast.Load) if counts[name] == 1}
    for assignment in ast.walk(scope):
        if isinstance(assignment, ast.Assign | ast.AnnAssign) and (value := assignment.value):
            since = {name for line, name in stores if value.lineno < line <= statement.lineno}
            is_source = assignment.lineno < node.lineno and assigned_once & _names(
                assignment, ast.Store
            )
            if is_source and not since & _names(value, ast.Load):
                yield from _sources(value, scope, statement)


def _variables(node: ast.AST, use: type[ast.expr_context]) -> list[ast.Name | ast.Attribute]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return [each for each in found if isinstance(each.ctx, use)]


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return set(map(ast.unparse, _variables(node, use)))


@cache
def _parse(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # It was edited during the run.
        return ast.Module([], [])


@cache
def _span(code: CodeType, offset: int) -> _Span:
    """Where the instruction at that offset is in the source."""
    position = next(islice(code.co_positions(), offset // 2, None))
    line, end_line, column, end_column = (sys.maxsize if n is None else n for n in position)
    return (line, column), (end_line, end_column)


def _contains(node: ast.expr | ast.stmt, span: _Span) -> bool:
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= span[0] and span[1] <= end
