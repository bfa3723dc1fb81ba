"""ep import on the variants of each tool's output, and on users' own formats. The figures are made up."""

import json
from pathlib import Path

import pytest

from ep.perf.importers import mapped
from ep.perf.results import read_results
from tests.gate.support import ep, field_file
from tests.history.test_import import DRESSINGS, LOGS, NCCL, V2_CASE, attempt, launches

LATENCY = "[rank {}] {} Dispatch bandwidth: 10.00 GB/s, avg_t={} us | bf16 Combine bandwidth: 9.00 GB/s, avg_t=70 us\n"
NO_TIME = "[tuning] Best combine: SMs 20, NVL chunk 2, RDMA chunk 8: {} GB/s (RDMA), 90.00 GB/s (NVL)\n"
RANK = "#  Rank {:2} Group  0 Pid 11 on host device  0 [0x18] GPU\n"
ONE_SIDE = "#  {}\n# size count type redop root time algbw busbw #wrong\n4096 512 float sum -1 20.5 10.00 17.50 0\n"
END = "# Out of bounds values : 0 OK\n"
START = "# Collective test starting: all_reduce_perf\n"
NCCL_EP = """  Tokens:          64
[Rank 0] Dispatch:         avg=1.00 us, min=1.00 us, max=999.00 us, throughput=1.00 GB/s
=== Summary (Low Latency, across 4 ranks) ===
--- Host-observed performance ---
Dispatch (FP8):  avg=30.00 us, min=20.00 us, max=45.00 us
                  throughput: avg=40.00 GB/s, min=39.00 GB/s (rank 2), max=41.00 GB/s (rank 1)
--- Kernel-only performance ---
Dispatch:    avg=25.00 us, min=24.00 us, max=27.00 us
Total (D+C): avg=60.00 us (dispatch avg + combine avg)
"""
KINDS = {
    "one data type": (
        LATENCY.format(0, "fp8", 30),
        {"low_latency_dispatch_r1": [30], "low_latency_combine_r1": [70]},
    ),
    "two data types, padded ranks": (
        LATENCY.format(" 0", "fp8", 30) + LATENCY.format("00", "nvfp4", 20),
        {"low_latency_dispatch_r1_fp8": [30], "low_latency_dispatch_r1_nvfp4": [20], "low_latency_combine_r1": [70]},
    ),
    "v2, padded": (LOGS["v2"][0].replace("/4 |", "/  4 |").replace(" bytes", ".0 bytes"), {V2_CASE: [54]}),
    "no time": (NO_TIME.format(40), {"internode_combine_sm20_bf16_per_gb": [25_000]}),
    "no time, one node": (
        "[tuning] Best dispatch (FP8): SMs 20, NVL chunk 4, 100.00 GB/s (NVL)\n",
        {"intranode_dispatch_sm20_fp8_per_gb": [10_000]},
    ),
    "one side, shortened": (
        START + RANK.format(0) + "...\n" + RANK.format(7) + ONE_SIDE.format("out-of-place") + END,
        {"all_reduce_r8_float_sum_4096B_out_of_place": [20.5]},
    ),
    "hybrid-ep": (
        "=== Torch API Benchmark (FP8, 4 ranks) ===\n"
        "fused combine+unpermute:   10.00 GB/s (NVL), t: 90.0 us [min=80.0, max=95.0], combine_send_bytes: 1 MB\n"
        "dispatch kernel (FP8)(NVL):   10.00 GB/s, avg_t=50.0 us [min=40.0, max=55.0]\n"
        "dispatch kernel (FP8)(RDMA):   5.00 GB/s, avg_t=50.0 us [min=40.0, max=55.0]\n",
        {"fused_combine_unpermute_r4_fp8": [95], "dispatch_kernel_r4_fp8": [55]},
    ),
    "early hybrid-ep": (
        "[rank 0] HybridEP dispatch kernel(NVL) (BF16): 9.00 GB/s, avg_t=50.00 us | "
        "HybridEP combine kernel(NVL): 9.00 GB/s, avg_t=60.00 us\n",
        {"dispatch_kernel_r1_bf16": [50], "combine_kernel_r1_bf16": [60]},
    ),
    "NCCL EP": (
        NCCL_EP,
        {
            "low_latency_dispatch_r4_t64_fp8": [45],
            "low_latency_dispatch_mean_r4_t64_fp8": [30],
            "low_latency_dispatch_kernel_r4_t64_fp8": [27],
        },
    ),
    "NCCL EP, high throughput": (
        "=== Summary (High Throughput recipe none, across 8 ranks) ===\n--- BW based on total time ---\n"
        "Combine:     total=500.00 us (min=450.00, max=560.00)\n--- BW based on kernel time ---\n"
        "Combine:     kernel=480.00 us\nTotal (D+C): kernel=900.00 us\n",
        {
            "high_throughput_combine_r8": [560],
            "high_throughput_combine_mean_r8": [500],
            "high_throughput_combine_kernel_mean_r8": [480],
        },
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_log(kind):
    text, wanted = KINDS[kind]
    for dressing in ("plain", "srun", "time stamps"):
        assert launches(attempt(DRESSINGS[dressing](text))) == wanted


@pytest.mark.parametrize("log", LOGS)
def test_no_break_spaces(log):
    text, wanted = LOGS[log]
    assert launches(attempt(text.replace(" ", "\xa0"))) == wanted


def test_data_types_in_different_files_are_not_launches_of_one_case():
    found = launches(attempt(LATENCY.format(0, "fp8", 30), LATENCY.format(0, "nvfp4", 20)))
    assert (found["low_latency_dispatch_r1_fp8"], found["low_latency_dispatch_r1_nvfp4"]) == ([30], [20])


def test_a_lower_bandwidth_is_a_regression():
    attempt(*map(NO_TIME.format, (40.0, 40.1, 40.2)))
    Path("results.json").rename("base.json")
    attempt(*map(NO_TIME.format, (35.0, 35.1, 35.2)))
    assert ep("gate", "results.json", "--base", "base.json").status == 1


def test_a_list_of_ranks_that_lost_its_end_needs_the_count():
    text = START + RANK.format(0) + RANK.format(1) + "...\n" + ONE_SIDE.format("in-place") + END
    refused = attempt(text)
    assert (refused.status, "pass --ranks" in refused.err) == (2, True)
    assert launches(attempt(text, options=["--ranks", 8])) == {"all_reduce_r8_float_sum_4096B_in_place": [20.5]}


@pytest.mark.parametrize(
    "text",
    [
        LATENCY.format(0, "", 30).partition("70")[0],
        LOGS["v2"][0] + "   @ EP: 0/4 | combine: 9 GB/s (SO), 2",
        LOGS["v1 intranode"][0].partition(", t: 150")[0],
        NCCL_EP.partition("7.00 us")[0],
        KINDS["hybrid-ep"][0].partition("max=55")[0],
    ],
)
def test_a_cut_line_does_not_drop_its_case(text):
    finished = attempt(text)
    assert (finished.status, "cut off" in finished.err) == (2, True)


def test_nccl_tests_json_has_the_cases_of_its_table():
    row = {"size": 4096, "type": "float", "redop": "none", "out_of_place": {"time": 20.5, "nwrong": 0.0}}
    report = {
        "args": ["/opt/alltoall_perf"],
        "nccl_version": 22803,
        "config": {"ngpus": 2, "nthreads": 1, "devices": [{"rank": 0}]},
        "results": [row | {"in_place": {"time": 21.25, "nwrong": None}}],
        "out_of_bounds": {"count": 0, "okay": "true"},
    }
    assert launches(attempt(json.dumps(report))) == launches(attempt(NCCL))
    assert attempt(json.dumps(report).replace('"nwrong": 0.0', '"nwrong": 3.0')).status == 1
    assert attempt(json.dumps(report).replace('"true"', '"false"')).status == 1
    assert attempt(json.dumps(report | {"out_of_bounds": None})).status == 1


def test_google_benchmarks_aggregates_are_no_cases():
    runs = [{"name": "a", "run_name": "a", "real_time": time, "time_unit": "ms"} for time in (1, 2, 9)]
    runs += [{"name": "a_stddev", "run_name": "a", "aggregate_name": "stddev", "real_time": 4.0}]
    assert launches(attempt(json.dumps({"context": {}, "benchmarks": runs}))) == {"a": [2000]}


def test_whole_numbers_with_a_point():
    benchmark = {"name": "a", "stats": {"median": 0.5}, "extra_info": {"logical_bytes": 310000000.0}}
    attempt(json.dumps({"benchmarks": [benchmark]}))
    path = Path("results.json")
    path.write_text(path.read_text().replace("310000000", "310000000.0"))
    assert repr(read_results(path).measurements[0].logical_bytes) == "310000000"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "ll_two_dtypes.log",
            {"low_latency_dispatch_r2_fp8": 100, "low_latency_dispatch_r2_nvfp4": 60, "low_latency_combine_r2": 200},
        ),
        (
            "nccl_shortened_ranks.log",
            {"all_reduce_r16_float_sum_2097152B_out_of_place": 200, "all_reduce_r16_float_sum_2097152B_in_place": 210},
        ),
        (
            "nccl_in_place_only.log",
            {"all_reduce_r2_float_sum_2097152B_in_place": 210, "all_reduce_r2_float_sum_4194304B_in_place": 400},
        ),
        (
            "v1_no_time.log",
            {
                "internode_dispatch_t1024_h2048_k4_g2_sm16_bf16_per_gb": 1e6 / 30,
                "internode_combine_t1024_h2048_k4_g2_sm16_bf16_per_gb": 1e6 / 31,
            },
        ),
        ("hybrid_ep.log", {"dispatch_kernel_r4_bf16": 520, "combine_kernel_r4_bf16": 640}),
        ("nccl_ep_bench.log", {"dispatch": 58, "combine": 90}),
        ("nccl_report.json", {"alltoall_float_4096B_out_of_place": 20, "alltoall_float_4096B_in_place": 21}),
        ("google_benchmark.json", {"BM_toy": 2.5}),
    ],
)
def test_field_logs(name, wanted):
    found = launches(ep("import", field_file(f"failing/{name}"), "--runner", "r"))
    assert found == {case: [pytest.approx(time_us)] for case, time_us in wanted.items()}


def test_the_field_log_with_an_assertion_fails_the_gate():
    assert ep("import", field_file("failing/deepep_assertion.log"), "--runner", "r").status == 1
    assert ep("gate", "results.json", "--baselines", "none").status == 1


TABLE = 'time = {dispatch = "D (ms)", combine = "C (ms)"}\nunit = "ms"\nsweep = "Tokens"\n'
LOG = r"""pattern = ['tokens=(?P<tokens>\d+)', 'rank (?P<rank>\d+) (?P<op>\w+) took (?P<t>\S+) us']
time = "t"
unit = "us"
case = "op"
sweep = ["tokens"]
"""
LINES = "tokens=8\nrank 0 send took 5 us rank 1 send took 7.5 us\ntokens=16\nrank 1 send took 9 us\n"
LAST_LINE = "rank 0 send took 11 us\n"


def with_mapping(mapping, *texts):
    Path("pyproject.toml").write_text(f"[tool.ep.mappings.mine]\n{mapping}")
    return attempt(*texts, options=["--mapping", "mine"])


def test_a_mapped_table_has_a_case_for_each_swept_value():
    first, second = "Tokens,D (ms),C (ms)\n8,0.5,1\n16,2,3\n", "Run 2\nC (ms);tokens;D (ms)\n1,5;8,0;0,25\n4;16,0;2,5\n"
    assert launches(with_mapping(TABLE, first, second)) == {
        "dispatch/tokens=8": [500, 250],
        "combine/tokens=8": [1000, 1500],
        "dispatch/tokens=16": [2000, 2500],
        "combine/tokens=16": [3000, 4000],
    }
    assert read_results("results.json").measurements[0].backend == "mine"


def test_a_swept_value_with_a_thousands_mark():
    found = launches(with_mapping(TABLE, 'Tokens,D (ms),C (ms)\n"4,096",0.5,1\n16\xa0384,2,3\n'))
    assert (found["dispatch/tokens=4096"], found["dispatch/tokens=16384"]) == ([500], [2000])


def test_a_mapped_log():
    assert launches(with_mapping(LOG, LINES + LAST_LINE)) == {"send/tokens=8": [7.5], "send/tokens=16": [11]}


def test_a_mapped_bandwidth_and_rows_that_were_pooled():
    finished = with_mapping('time = "bw"\nunit = "GB/s"', "size,bw\n1,10\n2,50\n4,100\n")
    assert launches(finished) == {"bw/per_gb": [20_000]}
    assert "list its column under sweep" in finished.err


def test_a_mapped_run_can_fail():
    assert with_mapping(LOG, LINES + LAST_LINE + "Segmentation fault\n").status == 1
    assert with_mapping(TABLE, "Tokens,D (ms),C (ms),status\n8,1,1,failed\n").status == 1


@pytest.mark.parametrize(
    ("mapping", "text", "cause"),
    [
        (TABLE, "Size,D (ms),C (ms)\n8,1,1\n", "no column 'tokens'"),
        (TABLE, "Tokens,D (ms),C (ms),unit\n8,1,1,us\n", "the mapping's unit is ms"),
        (TABLE, "a,b\n1,2\n", "no header"),
        (TABLE.replace('unit = "ms"', ""), "", "unit is missing"),
        (TABLE + 'swep = "x"', "", "did you mean sweep"),
        (LOG, LAST_LINE, "no value for tokens"),
        (LOG, LINES, "ranks missing"),
        (LOG, "hello\n", "finds no row"),
        (LOG.replace("<t>", "<u>"), LINES, "the group (?P<t>"),
        (LOG.replace("us'", "(us'"), LINES, "not a regular expression"),
    ],
)
def test_a_mapping_that_does_not_fit_names_the_cause(mapping, text, cause):
    finished = with_mapping(mapping, text)
    assert finished.status == 2
    assert cause in finished.err


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(mapped, "PATTERN_SECONDS", 1)
    finished = with_mapping('pattern = "(?P<t>(1+)+)x"\ntime = "t"\nunit = "us"', "1" * 80)
    assert (finished.status, "took over 1 s" in finished.err) == (2, True)
