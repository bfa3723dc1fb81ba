"""Traces and routing files in the shapes that other programs write. The figures are made up."""

import json

import pytest

from ep.analysis.trace.file import read_trace
from ep.analysis.trace.kernel_rules import load_rules
from ep.analysis.trace.summary import measure_steps
from ep.workloads.models import Model
from ep.workloads.workload import Workload

DECODE = "execute_context_0(0)_generation_4(4)"


def span(category, name, start_us, duration_us, tid=7, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": tid, "ts": start_us, "dur": duration_us} | {
        "args": args
    }


def launched(name, launch_us, start_us, duration_us, thread=1, stream=7):
    return [
        span("cuda_runtime", "cudaLaunchKernel", launch_us, 1, thread, correlation=launch_us),
        span("kernel", name, start_us, duration_us, stream, correlation=launch_us),
    ]


def measured(path, **options):
    steps = measure_steps(read_trace(path), load_rules(), **options)
    means = {name: round(float(times.mean()), 9) for name, times in steps.times_ms.items()}
    return means | {"steps": steps.steps, "kernels": steps.kernels}


@pytest.fixture
def measure(tmp_path):
    def run(events, **options):
        (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
        return measured(tmp_path / "trace.json", **options)

    return run


def has(found, **wanted):
    assert {name: found[name] for name in wanted} == wanted


def test_a_step_has_the_kernels_of_nested_ranges_and_of_the_backward_pass(measure):
    events = []
    for start in (0, 5000):
        events += [span("user_annotation", DECODE, start, 90, 1), span("gpu_user_annotation", DECODE, start + 200, 100)]
        events += launched("attention", start + 10, start + 100, 100) + launched("gemm", start + 20, start + 200, 100)
        events += launched("moe", start + 30, start + 300, 400, thread=2)
        events += launched("nccl", start + 40, start + 700, 500, stream=8)
    events += launched("gemm", 2000, 2010, 50)  # between the steps
    has(measure(events), steps=2, kernels=8, attention=0.1, moe=0.4, collective=0.5, execute_wall=1.1)


def test_a_step_that_only_one_side_marks_is_kept(measure):
    events = [span("gpu_user_annotation", DECODE, 0, 100), span("kernel", "moe", 0, 100)]
    events += [span("user_annotation", DECODE, 500, 50, 1), *launched("moe", 510, 600, 300)]
    has(measure(events), steps=2, moe=0.2, execute_wall=0.2)


def test_a_notify_belongs_to_the_next_call_on_its_stream(measure):
    names = ["cached_notify<false>(int)", "dispatch<8>(int)", "cached_notify<false>(int)", "combine<8>(int)"]
    events = [span("kernel", f"void x::internode::{name}", 1000 * n, 100 << n) for n, name in enumerate(names)]
    events += [span("kernel", "get_dispatch_layout", 2500, 10, tid=8), span("kernel", events[0]["name"], 5000, 50)]
    has(measure(events, whole=True), dispatch=0.31, combine=1.2, collective=1.56, other=0)


def test_an_activation_belongs_to_the_matmul_before_it(measure):
    names = ["nvjet_tst", "vllm::act_and_mul_kernel", "fused_moe_kernel", "vllm::act_and_mul_kernel"]
    events = [span("kernel", name, 1000 * n, 100 << n) for n, name in enumerate(names)]
    has(measure(events, whole=True), linear_norm_rope=0.3, moe=1.2)


@pytest.mark.parametrize(
    ("kernel", "label"),
    [
        ("void mori::moe::EpCombineInterNodeKernel<float>(mori::moe::EpDispatchCombineArgs<float>)", "combine"),
        ("_ZN4mori3moe24EpCombineIntraNodeKernelIfEEvNS0_21EpDispatchCombineArgsIT_EE", "combine"),
        ("EpDispatchLowLatencyAsyncSendCopy_bf16", "dispatch"),
        ("nccl_ep_jit_ht_dispatch_kernel", "dispatch"),
        ("nccl_ep_jit_ht_local_reduce_kernel", "combine"),
        ("void nixl_ep::ep_kernels::combine<false, 7168>(nixl_ep::dispatch_state*)", "combine"),
        ("void mooncake::dispatch<true, 7168>(void*)", "dispatch"),
        ("mooncake_ep_jit_combine_kernel", "combine"),
        ("void hybrid_ep::dispatch_kernel<unsigned short>(int)", "dispatch"),
        ("void (anonymous namespace)::combineKernel<float>(int)", "combine"),
        ("void a2a_dispatch_recv_kernel<16>(int)", "dispatch"),
        ("void tensorrt_llm::kernels::moeAllToAllKernel<2>(int)", "collective"),
        ("_fwd_kernel_ep_scatter_2", "moe"),
        ("void cutlass::device_kernel<x::grouped_gemm::fp8::GemmKernel>(Params)", "linear_norm_rope"),
        ("void cutlass::device_kernel<x::grouped_gemm::m_grouped_fp8::GemmKernel>(Params)", "moe"),
        ("void cutlass::Kernel<cutlass::gemm::kernel::GemmGrouped<float>>(Params)", "moe"),
    ],
)
def test_other_libraries_kernels(kernel, label):
    assert load_rules().label(kernel) == label


def test_sglangs_steps(measure):
    names = ["step[DECODE bs=2 g_sk=30]", "step[DECODE bs=2 g_sk=32]", *["step[EXTEND bs=1 toks=9]"] * 3]
    events = []
    for n, name in enumerate(names):
        events += [span("user_annotation", name, 1000 * n, 50), *launched("moe", 1000 * n + 1, 1000 * n + 9, 100 + n)]
    has(measure(events), steps=2, moe=0.1005)
    has(measure(events, step="step[EXTEND *]"), steps=3, moe=0.103)


@pytest.mark.parametrize("category", ["Operator", "cpu_op"])
def test_annotations_that_old_releases_file_as_operators(measure, category):
    events = [span(category, "ProfilerStep#1", 0, 50), *launched("moe", 1, 9, 100), *launched("moe", 60, 200, 100)]
    has(measure(events, step="ProfilerStep"), steps=1, moe=0.1)


@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        ("nested_range", {}, {"kernels": 3, "collective": 0.5, "execute_wall": 1.02}),
        ("cached_notify", {"whole": True}, {"collective": 1.2, "combine": 0.8}),
        ("dense_in_grouped_namespace", {"whole": True}, {"linear_norm_rope": 0.2, "moe": 0.6}),
        ("kernels_mori", {"whole": True}, {"dispatch": 0.1, "combine": 0.2}),
        ("kernels_nccl_ep", {"whole": True}, {"dispatch": 0.1, "combine": 0.2}),
        ("kernels_pplx", {"whole": True}, {"dispatch": 0.1, "combine": 0.2}),
        ("sglang_steps", {}, {"steps": 2, "execute_wall": 0.2}),
        ("old_operator_steps", {"step": "ProfilerStep"}, {"steps": 2, "execute_wall": 0.2}),
    ],
)
def test_field_traces(field, name, options, wanted):
    has(measured(field / f"failing/{name}.json", **options), **wanted)


@pytest.fixture
def explain(ep_json, tmp_path):
    def run(text):
        (tmp_path / "routing.txt").write_text(text)
        return ep_json("explain", "--ranks", 2, "--routing", tmp_path / "routing.txt")

    return run


TOKENS = [(0, 1), (0, 2), (0, 3), (2, 3)]


def rows(form):
    return "".join(form.format(*ids, n=n) + "\n" for n, ids in enumerate(TOKENS))


@pytest.mark.parametrize(
    "text",
    [
        '{"type": "meta", "layers": [1], "gpus": ["a"]}\n' + rows('{{"topk_ids": [{}, {}], "weights": [1.0, 0.0]}}'),
        rows('{{"token_ids": [9], "route": [{}.0, {}.0]}}'),
        json.dumps({"layer": 0, "experts": TOKENS}),
        "layer_id,expert_ids\n" + rows("1,{} {}"),
        "token,experts,weights\n" + rows("{n},{}|{},0.5|0.5"),
        "layer,topk_ids,topk_weights\n" + rows('1,"[{}, {}]","[0.5, 0.5]"'),
        "layer;topk_ids\n" + rows("1;{},{}"),
        "token,slot,expert_id,weight\n" + rows("{n},0,{},0.5\n{n},1,{},0.5"),
    ],
)
def test_other_spellings_of_a_routing(explain, text):
    found = explain(text)
    assert (found["tokens_per_expert"], found["scenario"]["top_k"]) == ([3, 1, 2, 2], 2)


@pytest.mark.parametrize(
    "text",
    [
        "layer,e0,e1\n0,0,1\n0,2,3\n5,0,1\n5,0,2\n",
        '[\n{"layer": 0, "ids": [[0, 1], [2, 3]]},\n{"layer": 5, "ids": [[0, 1], [0, 2]]}\n]\n',
        "e0,e1,layer_idx\n0,1,0\n0,1,5\n2,3,0\n0,2,5\n",
        'layer,ids\n0,"[0, 1]"\n0,"[2, 3]"\n5,"[0, 1]"\n5,"[0, 2]"\n',
        "# layer 0\n0,1\n2,3\n# layer 5\n0,1\n0,2\n",
        '{"layer": 0, "ids": [[0, 1], [2, 3]]}\n{"layer": 5, "ids": [[0, 1], [0, 2]]}\n',
    ],
)
def test_the_least_balanced_layer_is_explained_and_timed(explain, tmp_path, text):
    found = explain(text)
    assert found["tokens_per_expert"] == [2, 1, 1, 0]
    assert "the least balanced, layer 5" in str(found["warnings"])
    model = Model(num_experts=4, top_k=2, hidden=128)
    workload = Workload(model=model, tokens=1, routing=str(tmp_path / "routing.txt"))
    assert workload.expert_ids(2, 2).tolist() == [[[0, 1]], [[0, 2]]]


def test_a_layer_that_was_hardly_recorded_is_not_chosen(explain):
    text = "layer,e0,e1\n" + rows("0,{},{}") + rows("1,{},{}") + "2,0,1\n"
    assert explain(text)["tokens_per_expert"] == [3, 1, 2, 2]


def test_a_top_1_routing_may_repeat_a_word(explain):
    assert explain("token_id,expert\n5,0\n9,1\n9,1\n")["tokens_per_expert"] == [1, 2]


@pytest.mark.parametrize(
    "form",
    ["expert,count\n|{0},{1}", "Loads\nstep,expert_id,num_tokens,share\n|last,{0},{1},0.1", "|{0},{1}", "load\n|{1}"],
)
def test_a_table_of_loads_is_not_read_as_ids(ep, explain, tmp_path, form):
    loads = [50, 1, 3, 2, 2, 3, 1, 0]
    header, row = form.split("|")
    text = header + "".join(row.format(*pair) + "\n" for pair in enumerate(loads))
    assert explain(text)["tokens_per_expert"] == loads
    assert "loads:FILE" in ep("explain", "--top-k", 2, "--routing", tmp_path / "routing.txt").err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"ids": [0, 1]}\n{"ids": [0,', "line 2 is cut off"),
        ('{"ids": [0, 1]}\n{"layer": 1}', "line 2 has no list"),
        ('{"ids": [0, 1]}\n{"ids": [0]}', "line 2 has 1 values"),
        ('{"ids": [0, 1.5]}', "whole numbers"),
        ('{"ids": [0, 99999999999]}', "neither an expert id"),
        ('{"ids": [[0, 1], [2, 3]]}', "tokens or layers"),
    ],
)
def test_bad_json_lines(ep, tmp_path, text, cause):
    (tmp_path / "ids.jsonl").write_text(text)
    result = ep("explain", "--routing", tmp_path / "ids.jsonl")
    assert result.status == 2
    assert cause in result.err


@pytest.mark.parametrize(
    ("name", "top_k", "loads", "imbalance"),
    [
        ("expert_counts.csv", 1, [50, 1, 3, 2, 2, 3, 1, 2], 6.25),
        ("two_layers.csv", 2, [4, 4, 0, 0], 2.0),
        ("routes.jsonl", 2, [3, 1, 2, 2], 1.5),
        ("ids_in_one_cell.csv", 2, [3, 1, 2, 2], 1.5),
    ],
)
def test_field_routings(ep_json, field, name, top_k, loads, imbalance):
    found = ep_json("explain", "--ranks", 2, "--routing", field / "failing" / name)
    assert (found["scenario"]["top_k"], found["tokens_per_expert"]) == (top_k, loads)
    assert found["imbalance"]["expert"] == imbalance
