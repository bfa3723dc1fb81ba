"""Rewrite a kernel's source where Python means something else by it than Triton's compiler does.

Triton's interpreter runs kernels as Python. That takes any tensor of several elements as true, cannot part a block's
threads at a branch, and cannot call a builtin that is defined outside `triton.language`.
"""

import ast
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

from ep.interpreter import threads

_PREFIX = "_ep_"


def _has_many_values(value: Any) -> bool:
    return isinstance(value, tl.tensor) and value.handle.data.size > 1


def _both(first: Any, second: Callable[[], Any]) -> Any:
    if _has_many_values(first):
        return interpreter_semantic.logical_and(first, interpreter_semantic.to_tensor(second()))
    return first and second()


def _either(first: Any, second: Callable[[], Any]) -> Any:
    if _has_many_values(first):
        return interpreter_semantic.logical_or(first, interpreter_semantic.to_tensor(second()))
    return first or second()


def _negated(value: Any) -> Any:
    return interpreter_semantic.not_(value) if _has_many_values(value) else not value


def _counted(*bounds: Any) -> Iterator[Any]:
    """A `range`, whose counter is a scalar tensor as in compiled code."""
    scalars = [interpreter_semantic.to_tensor(threads.uniform(bound, "as a bound of a `for` loop")) for bound in bounds]
    dtype = reduce(interpreter_semantic.integer_promote_impl, (scalar.dtype for scalar in scalars))
    for number in range(*(scalar.handle.data.item() for scalar in scalars)):
        yield interpreter_semantic.scalar_constant(number, dtype)


def _callee(function: Any) -> Any:
    return partial(function, _semantic=interpreter_semantic) if tl.core.is_builtin(function) else function


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


_HELPERS: list[Any] = [_both, _either, _negated, _counted, _callee, _unwrapped]
_HELPERS += [threads.sides, threads.Loop, threads.assigned, threads.uniform, threads.diverged]
GLOBALS = {_PREFIX + helper.__name__: helper for helper in _HELPERS}
"""What rewritten source needs among its globals."""


def rewrite(tree: ast.Module) -> ast.Module:
    """`tree` holds one function. Every line keeps its number."""
    function = tree.body[0]
    assert isinstance(function, ast.FunctionDef)
    body = ast.Module(_without_early_returns(function.body), type_ignores=[])
    function.body = _Rewriter().visit(body).body
    return ast.fix_missing_locations(tree)


def _without_early_returns(body: list[ast.stmt]) -> list[ast.stmt]:
    """Turn what follows `if condition: return` into its `else`, so that only some threads may leave."""
    for position, statement in enumerate(body):
        match statement:
            case ast.If(body=[*_, ast.Return(value=None) as leaving], orelse=[]):
                statement.body[-1] = ast.copy_location(ast.Pass(), leaving)
                statement.orelse = _without_early_returns(body[position + 1 :])
                return body[: position + 1]
    return body


def _call(helper: Any, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(_PREFIX + helper.__name__, ast.Load()), list(arguments), keywords=[])


def _statements(source: str, at: ast.stmt) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return tree.body


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._depth = 0  # of branches and `while` loops

    def _visit_inside(self, node: ast.If | ast.While) -> None:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1

    def visit_If(self, node: ast.If) -> ast.stmt:
        returns = any(isinstance(inner, ast.Return) for inner in ast.walk(node))
        self._visit_inside(node)
        sides = ast.copy_location(_call(threads.sides, node.test, ast.Constant(returns)), node.test)
        node.test = ast.Name(f"{_PREFIX}side", ast.Load())
        return ast.copy_location(ast.For(ast.Name(f"{_PREFIX}side", ast.Store()), sides, [node], []), node)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        self._visit_inside(node)
        loop = f"{_PREFIX}loop_{self._depth}"
        goes_on = ast.Attribute(ast.Name(loop, ast.Load()), "goes_on", ast.Load())
        node.test = ast.copy_location(ast.Call(goes_on, [node.test], keywords=[]), node.test)
        return [*_statements(f"{loop} = {_PREFIX}Loop()", node), node]

    def visit_For(self, node: ast.For) -> ast.stmt:
        is_range = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "range"
        self.generic_visit(node)
        if is_range:
            assert isinstance(node.iter, ast.Call)
            steps = [keyword.value for keyword in node.iter.keywords if keyword.arg == "step"]
            node.iter = ast.copy_location(_call(_counted, *node.iter.args, *steps), node.iter)
        return node

    def _visit_assignment(self, node: ast.Assign | ast.AugAssign) -> list[ast.stmt]:
        """Inside a branch, the threads that have not taken it keep their old values."""
        self.generic_visit(node)
        names = [name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)]
        if not self._depth or not names:
            return [node]
        old = f"{_PREFIX}old"
        before = f"{old} = {_PREFIX}diverged() and locals().copy()"
        after = f"if {old}: " + "; ".join(f"{name} = {_PREFIX}assigned({name}, {old}.get({name!r}))" for name in names)
        return [*_statements(before, node), node, *_statements(after, node)]

    visit_Assign = visit_AugAssign = _visit_assignment

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        node.test = _call(threads.uniform, node.test, ast.Constant("in a conditional expression"))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        result = node.values[0]
        for value in node.values[1:]:
            result = _call(_both if isinstance(node.op, ast.And) else _either, result, ast.Lambda(no_arguments, value))
        return ast.copy_location(result, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return ast.copy_location(_call(_negated, node.operand), node) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = _call(_callee, node.func)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        self.generic_visit(node)
        node.value = _call(_unwrapped, node.value)
        return node
