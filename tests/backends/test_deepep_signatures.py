"""The DeepEP adapters' calls against the source of the installed library. It needs no GPU.

DeepEP cannot be imported without a driver, so its source is read instead. The tests skip what is not installed.
"""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

from ep.backends.libraries import deepep, deepep_v1

# How an adapter spells each callee, and the library's method that this is.
V2_CALLS = {
    "getattr(self.library, api.attribute)": "__init__",
    "buffer.dispatch": "dispatch",
    "still_open(self.buffer).combine": "combine",
    "buffer.get_theoretical_num_sms": "get_theoretical_num_sms",
    "estimate": "get_theoretical_num_sms",
    "buffer.get_theoretical_num_qps": "get_theoretical_num_qps",
    "buffer.destroy": "destroy",
}
V1_CALLS = {
    "buffer_class": "__init__",
    "buffer_class.set_num_sms": "set_num_sms",
    "buffer_class.get_dispatch_config": "get_dispatch_config",
    "buffer_class.get_combine_config": "get_combine_config",
    "buffer_class.get_low_latency_rdma_size_hint": "get_low_latency_rdma_size_hint",
    "buffer.get_dispatch_layout": "get_dispatch_layout",
    "buffer.dispatch": "dispatch",
    "still_open(self.buffer).combine": "combine",
    "still_open(self.buffer).low_latency_dispatch": "low_latency_dispatch",
    "still_open(self.buffer).low_latency_combine": "low_latency_combine",
    "buffer.destroy": "destroy",
}
V2_HANDLE = {
    "psum_num_recv_tokens_per_expert",
    "psum_num_recv_tokens_per_scaleup_rank",
}


def classes_in(package):
    spec = find_spec(package)
    if spec is None:
        pytest.skip(f"{package} is not installed")
    trees = [ast.parse(path.read_bytes()) for path in Path(spec.origin).parent.rglob("*.py")]
    return {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}


def keywords_of(call, adapter):
    """With the keys of every dict that the adapter assigns to a name that the call unpacks."""
    names = {keyword.arg for keyword in call.keywords if keyword.arg}
    unpacked = {ast.unparse(keyword.value) for keyword in call.keywords if not keyword.arg}
    for node in ast.walk(adapter):
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Dict)
            and ast.unparse(node.targets[0]) in unpacked
        ):
            names |= {key.value for key in node.value.keys}
    return names


def misfits(adapter_module, callees, buffer_class):
    adapter = ast.parse(inspect.getsource(adapter_module))
    methods = {node.name: node for node in buffer_class.body if isinstance(node, ast.FunctionDef)}
    calls = [node for node in ast.walk(adapter) if isinstance(node, ast.Call) and ast.unparse(node.func) in callees]
    assert {ast.unparse(call.func) for call in calls} == set(callees), "the adapter's calls are now spelled otherwise"
    found = set()
    for call in calls:
        name = callees[ast.unparse(call.func)]
        if name not in methods:
            found.add(f"no method {name}")
            continue
        arguments = methods[name].args
        positional = [argument.arg for argument in arguments.args if argument.arg != "self"]
        keywords = keywords_of(call, adapter)
        accepted = {*positional[len(call.args) :], *(argument.arg for argument in arguments.kwonlyargs)}
        found |= {f"{name} takes no {keyword}" for keyword in keywords - accepted}
        if len(call.args) > len(positional):
            found.add(f"{name} takes only {len(positional)} arguments")
        if ast.unparse(call.func) != "estimate":  # a partial, which has the required ones already
            required = positional[len(call.args) : len(positional) - len(arguments.defaults)]
            found |= {f"{name} needs {argument}" for argument in set(required) - keywords}
    return found


@pytest.mark.parametrize("package", ["deep_ep", "deep_ep_v25"])
def test_the_v2_adapter_fits(package):
    classes = classes_in(package)
    known = [api.attribute for api in deepep.LIBRARY.apis if api.module == package]
    present = [name for name in known if name in classes]
    assert present, f"{package} has none of {known}"
    assert misfits(deepep, V2_CALLS, classes[present[0]]) == set()
    assert {node.attr for node in ast.walk(classes["EPHandle"]) if isinstance(node, ast.Attribute)} >= V2_HANDLE


def test_the_v1_adapters_fit():
    classes = classes_in("deep_ep")
    if "Buffer" not in classes:
        pytest.skip("this DeepEP has dropped V1")
    assert misfits(deepep_v1, V1_CALLS, classes["Buffer"]) == set()


def test_a_changed_signature_is_named():
    changed = """
class EPBuffer:
    def dispatch(self, x, layout, topk_idx=None): ...
    def get_theoretical_num_qps(self): ...
"""
    found = misfits(deepep, V2_CALLS, ast.parse(changed).body[0])
    assert found >= {
        "no method combine",
        "dispatch needs layout",
        "dispatch takes no do_expand",
        "dispatch takes no do_cpu_sync",
        "get_theoretical_num_qps takes only 0 arguments",
    }
    assert "dispatch takes no topk_idx" not in found
