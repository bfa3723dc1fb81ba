"""Find the lines of the backend that an operation comes from, and what their statements do with its result."""

import ast
import contextlib
import linecache
import sys
import threading
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import FrameType

import torch
import triton

import ep.interpreter
from ep.checks.races.events import Line, Site

_MOST_LINES = 5
_EP = Path(ep.interpreter.__file__).parents[1]
_PLUMBING = (
    *(f"{Path(package.__file__ or '').parent}/" for package in (torch, triton, ep.interpreter)),
    f"{_EP}/checks/races/",
    f"{_EP}/kernels/launch.py",
    f"{_EP}/kernels/interpreted.py",
    f"{_EP}/kernels/replayed.py",
    contextlib.__file__,
    threading.__file__,
)
_SUITE = (f"{_EP}/checks/on_rank/", f"{_EP}/verify/", f"{_EP}/ranks/")

_is_plumbing: dict[str, bool] = {}


def current_site() -> Site:
    lines: list[tuple[str, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < _MOST_LINES:
        file = frame.f_code.co_filename
        is_plumbing = _is_plumbing.get(file)
        if is_plumbing is None:
            is_plumbing = _is_plumbing[file] = file.startswith(_PLUMBING)
        if not is_plumbing:
            lines.append((file, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return _site(tuple(lines))


@cache
def _site(places: tuple[tuple[str, int, str], ...]) -> Site:
    # A kernel's `a and b` has been rewritten with a lambda, which stands on its caller's line.
    lines = [Line(*place) for place, caller in pairwise([*places, ("", 0, "")]) if place[:2] != caller[:2]]
    lines = [line for line in lines if not line.file.startswith(_SUITE)] or lines[:1]
    feeds_loop_test = False
    uses_result = True
    for line in lines:
        statement, function = _statement_at(line.file, line.number)
        if statement is None or function is None:
            break
        if line.function == "<lambda>":  # as in `wait_until(lambda: flag.item() == call)`
            continue
        if isinstance(statement, ast.Expr):
            # Only an operation that is the whole statement, or is returned to one, has its result dropped.
            uses_result = sum(map(_is_atomic_call, ast.walk(statement))) > _is_atomic_call(statement.value)
            break
        if statement in _deciding_statements(function, returns=False):
            feeds_loop_test = True
            break
        if statement not in _deciding_statements(function, returns=True):
            break
    return Site(tuple(lines), feeds_loop_test, uses_result)


def _is_atomic_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and "atomic" in ast.unparse(node.func)


@cache
def _tree(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.Module(body=[], type_ignores=[])


@cache
def _statement_at(file: str, number: int) -> tuple[ast.stmt | None, ast.AST | None]:
    """The innermost statement on this line, and the function that it is in."""
    statement, function = None, None
    inside: list[ast.AST] = list(_tree(file).body)
    while inside:
        node = inside.pop()
        if isinstance(node, ast.ExceptHandler | ast.match_case):
            inside += node.body
        elif isinstance(node, ast.stmt) and node.lineno <= number <= (node.end_lineno or 0):
            if isinstance(node, ast.FunctionDef):
                function = node
            else:
                statement = node
            inside = list(ast.iter_child_nodes(node))
    return statement, function


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _targets(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.Assign):
        return set().union(*map(_names, statement.targets))
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        return _names(statement.target)
    return set()


@cache
def _deciding_statements(function: ast.AST, returns: bool) -> set[ast.AST]:
    """Those whose value flows into the test of a loop or, with `returns`, into the function's result."""
    nodes = list(ast.walk(function))
    if returns:
        ends: dict[ast.AST, ast.AST] = {node: node for node in nodes if isinstance(node, ast.Return)}
    else:
        ends = {node: node.test for node in nodes if isinstance(node, ast.While)}
        for loop in nodes:
            if isinstance(loop, ast.While | ast.For):
                ends |= {node: node.test for node in ast.walk(loop) if isinstance(node, ast.If) and _leaves(node)}
    deciding = set(ends)
    names: set[str] = set().union(*map(_names, ends.values()))
    while more := [node for node in nodes if node not in deciding and _targets(node) & names]:
        deciding.update(more)
        names = names.union(*map(_names, more))
    return deciding


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in (*branch.body, *branch.orelse))
