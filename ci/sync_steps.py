"""Find each synchronising step in the native kernels and their launches, and the ways to take it out or weaken it."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

KERNELS, LAUNCHES = "ep/kernels", "ep/backends/native"
# A call of a function from these modules is a step, if that function synchronises.
_PROTOCOL_MODULES = ("signals.py", "flags.py", "overlap.py")

_WEAKER_KEYWORDS = {
    "sem": {"acq_rel": ("acquire", "release"), "acquire": ("relaxed",), "release": ("relaxed",)},
    "scope": {"sys": ("gpu",), "gpu": ("cta",)},
}
_ATOMIC_DEFAULTS = {"sem": "acq_rel", "scope": "gpu"}
_WEAKER_PTX = {
    "no-release": (r"\.release\b", ".relaxed"),
    "no-acquire": (r"\.acquire\b", ".relaxed"),
    "gpu-scope": (r"\.sys\b", ".gpu"),
    "weak": (r"\b(ld|st)\.(relaxed\.(sys|gpu)|volatile)", r"\1"),
    "no-fence": (r"\b(fence|membar)\.[^;]*;", ""),
    "no-barrier": (r"\bbar(rier)?\.sync[^;]*;", ""),
}
_TRITON_STEPS = ("debug_barrier", "gdc_wait")
_HOST_STEPS = ("wait", "wait_stream", "wait_event", "record_stream", "synchronize", "barrier", "_follow_last_call")
_WAIT_FLAGS = ("wait", "then_wait", "wait_first")


@dataclass(frozen=True, kw_only=True)
class Mutant:
    name: str  # such as signals.signal/no-debug_barrier. It has no line number, so it outlasts other changes.
    path: str  # from the root of the repository
    line: int
    source: str  # the whole file after the change


Change = tuple[str, ast.expr | ast.stmt, str]  # what it is called, the node that goes, and the text in its place


def find_mutants(root: Path) -> list[Mutant]:
    steps = _synchronising_functions(root)
    mutants = []
    for path in sorted([*root.glob(f"{KERNELS}/**/*.py"), *root.glob(f"{LAUNCHES}/**/*.py")]):
        source, relative = path.read_text(), path.relative_to(root).as_posix()
        for function_name, function in _functions(ast.parse(source)):
            is_kernel = relative.startswith(KERNELS)
            changes = list(_kernel_changes(function, steps) if is_kernel else _launch_changes(function))
            changes.sort(key=lambda change: (change[1].lineno, change[1].col_offset))
            totals, seen = Counter(what for what, _, _ in changes), Counter[str]()
            for what, node, text in changes:
                seen[what] += 1
                name = f"{path.stem}.{function_name}/{what}" + (f"-{seen[what]}" if totals[what] > 1 else "")
                mutants.append(Mutant(name=name, path=relative, line=node.lineno, source=_replaced(source, node, text)))
    return mutants


def with_probes(root: Path, mutants: list[Mutant], folder: str) -> dict[str, str]:
    """Sources, by path, that leave a file in `folder` as they come to a mutant's step, named for its position."""
    sources = {}
    for path in {mutant.path for mutant in mutants}:
        tree = ast.parse((root / path).read_text())
        bodies = [getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse", "finalbody")]
        places = [(body, statement) for body in bodies if isinstance(body, list) for statement in body]
        for position, mutant in enumerate(mutants):
            if mutant.path == path:
                around = [(body, each) for body, each in places if each.lineno <= mutant.line <= each.end_lineno]
                body, innermost = around[-1]
                body.insert(body.index(innermost), ast.parse(f"open('{folder}/{position}', 'w').close()").body[0])
        sources[path] = ast.unparse(tree)
    return sources


def _functions(tree: ast.Module | ast.If | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """All but the stand-ins that only the plain interpreter runs."""
    body = tree.body
    if isinstance(tree, ast.If):
        body = tree.orelse if ast.unparse(tree.test).startswith("INTERPRETED") else tree.body + tree.orelse
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{node.name}.")
        elif isinstance(node, ast.If):
            yield from _functions(node, prefix)


def _synchronising_functions(root: Path) -> set[str]:
    """The protocol's functions that hold a step, or call one that does."""
    trees = [ast.parse((root / KERNELS / module).read_text()) for module in _PROTOCOL_MODULES]
    functions = dict(function for tree in trees for function in _functions(tree))
    found: set[str] = set()
    while more := {name for name in functions.keys() - found if any(_kernel_changes(functions[name], found))}:
        found |= more
    return found


def _called(node: ast.AST) -> str:
    """The last part of the name that a call calls. Empty for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    return ast.unparse(node.func).rpartition(".")[2]


def _phase(call: ast.Call) -> str:
    """Tells the calls of one function apart by their phase, which is the first constant among the arguments."""
    constants = [ast.unparse(argument) for argument in call.args if ast.unparse(argument).isupper()]
    return "".join(f"-{name}" for name in constants[:1] if name not in ("PDL", "RANKS"))


def _kernel_changes(function: ast.FunctionDef, steps: set[str]) -> Iterator[Change]:
    # Not the decorators, which may hold a stand-in for the plain interpreter.
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    statements = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if not isinstance(node, ast.Call):
            continue
        name = _called(node)
        if name in (*steps, *_TRITON_STEPS) and id(node) in statements:
            yield f"no-{name}{_phase(node)}", node, "pass"
        elif name == "wait":  # its result says that the peers have come
            yield f"no-wait{_phase(node)}", node, "tl.full((), 1, tl.int1)"
        if name == "store_release":
            yield "relaxed-store", node.func, "store_relaxed"
        if name.startswith("atomic_"):
            yield from _weaker_atomics(node)
        if name == "inline_asm_elementwise":
            text = ast.unparse(node.args[0])
            for what, (pattern, replacement) in _WEAKER_PTX.items():
                if re.search(pattern, text):
                    yield what, node.args[0], re.sub(pattern, replacement, text)
        for keyword in node.keywords:
            if keyword.arg == "volatile":
                yield "not-volatile", keyword.value, "False"
    yield from _early_admission(function)


def _weaker_atomics(call: ast.Call) -> Iterator[Change]:
    given = {keyword.arg: keyword for keyword in call.keywords}
    for name, weaker in _WEAKER_KEYWORDS.items():
        value = ast.literal_eval(given[name].value) if name in given else _ATOMIC_DEFAULTS[name]
        for weakened in weaker.get(value, ()):
            others = [keyword for keyword in call.keywords if keyword.arg != name]
            changed = ast.Call(call.func, call.args, [*others, ast.keyword(name, ast.Constant(weakened))])
            yield f"{_called(call)}-{weakened}", call, ast.unparse(changed)


def _early_admission(function: ast.FunctionDef) -> Iterator[Change]:
    """Leaving `admit_next` out only loses time. What it guards is weakened by calling it at once, in every launch."""
    calls = {_called(node): node for node in ast.walk(function) if isinstance(node, ast.Call)}
    if "admit_next" in calls and "await_earlier" in calls:
        first = calls["await_earlier"]
        yield "early-admit_next", first, f"{ast.unparse(first)}; {ast.unparse(calls['admit_next'])}"


def _launch_changes(function: ast.FunctionDef) -> Iterator[Change]:
    for node in ast.walk(function):
        if isinstance(node, ast.Expr) and _called(node.value) in _HOST_STEPS:
            yield f"no-{_called(node.value)}", node, "pass"
        elif isinstance(node, ast.Call):
            if _called(node) == "allows":  # the limit on blocks that spin
                yield "any-grid-spins", node, "True"
            for keyword in node.keywords:
                if keyword.arg in _WAIT_FLAGS and ast.unparse(keyword.value) != "False":
                    yield f"no-{keyword.arg}", keyword.value, "False"


def _replaced(source: str, node: ast.expr | ast.stmt, text: str) -> str:
    assert node.end_lineno
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return before.decode() + text + after.decode()
