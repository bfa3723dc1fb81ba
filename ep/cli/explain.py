"""ep explain: what a shape, a topology and a routing ask of each link, and the least time that follows."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from ep.analysis.model.explanation import Explanation, explain
from ep.analysis.model.links import DEFAULT_RUNNER, Links, RunnerLinks, runner_type
from ep.analysis.model.scenario import Scenario
from ep.cli.explain_measured import find_measurement, measured_facts, measured_scenario
from ep.cli.workload_options import find_variants
from ep.contract.errors import InputError
from ep.contract.layout import LAYOUTS, RANK
from ep.contract.rounding import ceil_div
from ep.contract.row_format import ROW_FORMATS
from ep.files import write_atomic
from ep.overwriting import check_output
from ep.report.explain_text import render_explanation
from ep.workloads.loads_file import read_counts, read_loads
from ep.workloads.model_config import read_model
from ep.workloads.models import MODELS, Model, Scoring
from ep.workloads.own import row_formats_by_name
from ep.workloads.routing import GENERATED, experts_in, gate_routing
from ep.workloads.routing_file import Recording, read_recording
from ep.workloads.routing_name import CHOICES, IDS, MODEL_GATE, ON_THE_GATE, RoutingName
from ep.workloads.routing_records import LoadsTableError
from ep.workloads.workload import DECODE_TOKENS, PREFILL_TOKENS, Workload, usual_skew

_DEFAULT_MODEL = Model(num_experts=256, top_k=8, hidden=7168)
_DEFAULT_RANKS = 8  # in all, and in a node
_DEFAULT_SKEW = 2.0
_MOST_COUNTED_TOKENS = 2**20
_GATED = ("group-limited", *ON_THE_GATE)  # the routings that follow the groups of a model


def _count(panel: str, text: str) -> Any:
    return typer.Option(min=1, max=2**24, help=text, rich_help_panel=panel, show_default=False, metavar="N")


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


def command(
    context: typer.Context,
    results: Annotated[Path | None, typer.Argument(help="A results file, to explain one of its cases.")] = None,
    case: Annotated[str | None, _option("Results", "The case of that file: its name or a glob.")] = None,
    backend: Annotated[str | None, _option("Results", "Whose case, if the file has several backends.")] = None,
    model: Annotated[str | None, _option("Shape", f"Start from a config.json, or {', '.join(MODELS)}.")] = None,
    experts: Annotated[int | None, _count("Shape", "Experts in the layer (256).")] = None,
    top_k: Annotated[int | None, _count("Shape", "Experts that a token chooses (8).")] = None,
    hidden: Annotated[int | None, _count("Shape", "Values in a row (7168).")] = None,
    tokens: Annotated[int | None, _count("Shape", "Tokens on each rank (4096, or a file's, dealt out).")] = None,
    layout: Annotated[str | None, _option("Shape", f"As in ep.Config: {', '.join(LAYOUTS)} (rank).")] = None,
    mode: Annotated[Literal["throughput", "latency"] | None, _option("Shape", "As in ep.Config (throughput).")] = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], _option("Shape", "As in ep.Config.")] = "bfloat16",
    fp8: Annotated[bool, _option("Shape", "Dispatch rows as FP8 with scales.", "--fp8")] = False,
    scale_format: Annotated[str, _option("Shape", f"As in ep.Config: {', '.join(ROW_FORMATS)}.")] = "fp32",
    routing: Annotated[str | None, _option("Routing", f"{CHOICES}, or a file of ids.")] = None,
    groups: Annotated[int | None, _count("Routing", "Equal groups of experts.")] = None,
    top_groups: Annotated[int | None, _count("Routing", "Groups that a token chooses from.")] = None,
    scoring: Annotated[Scoring | None, _option("Routing", "Score a group by its best expert, or best two.")] = None,
    skew: Annotated[float | None, _option("Routing", "Load of each node's first rank over the mean.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of a generated routing.", rich_help_panel="Routing")] = 0,
    ranks: Annotated[int | None, _count("Machine", "Ranks in all (8, or the runner's).")] = None,
    ranks_per_node: Annotated[int | None, _count("Machine", "Ranks in a node (8, or the runner's).")] = None,
    runner: Annotated[str, _option("Machine", "Take rates from this GPU name or runner key.")] = DEFAULT_RUNNER,
    scale_up_gb_per_s: Annotated[float | None, _option("Machine", "A rank's rate inside a node, one way.")] = None,
    scale_out_gb_per_s: Annotated[float | None, _option("Machine", "A rank's rate between nodes, one way.")] = None,
    memory_gb_per_s: Annotated[float | None, _option("Machine", "A GPU's reads plus writes.")] = None,
    scale_up_latency_us: Annotated[float, _option("Machine", "Of one step inside a node.")] = 3.0,
    scale_out_latency_us: Annotated[float, _option("Machine", "Of one step between nodes.")] = 10.0,
    one_gpu: Annotated[bool, _option("Machine", "All ranks share one GPU's memory.", "--one-gpu")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with the load and traffic charts.")] = None,
    named: Annotated[
        str | None, _option("Shape", "Start from this table of tool.ep.workloads, or this case of one.", "--workload")
    ] = None,
    format_name: Annotated[str | None, _option("Shape", "bf16, fp8 or another, as in a workload.", "--format")] = None,
    combine_format: Annotated[str | None, _option("Shape", "fp8 sends rows back as e4m3 with scales.")] = None,
    payload_bytes: Annotated[list[int] | None, _count("Shape", "A token's bytes in a payload. Repeatable.")] = None,
) -> None:
    """Model an exchange's traffic: load, bytes on each link, the least time, and EP against TP. Needs no GPU."""
    rates = _given(
        scale_up_gb_per_s=scale_up_gb_per_s, scale_out_gb_per_s=scale_out_gb_per_s, memory_gb_per_s=memory_gb_per_s
    )
    latencies = {"scale_up_latency_us": scale_up_latency_us, "scale_out_latency_us": scale_out_latency_us}
    _check_range(rates, least=1e-3)
    _check_range(latencies, least=0)
    if scale_format not in ROW_FORMATS:
        raise InputError(f"--scale-format must be one of {', '.join(ROW_FORMATS)}, not {scale_format!r}")
    measured = None
    if results is not None:
        _refuse_shape_options(context)
        check_output("--html", html, inputs=[results])
        measured = find_measurement(results, case, backend)
        if not _is_given(context, "runner") and measured[0].runner != "cpu":
            runner = measured[0].runner
    elif case or backend:
        raise InputError("--case and --backend choose from a results file: ep explain results.json --case CASE")
    machine = runner_type(runner)
    known_rates: dict[str, Any] = {f"{link}_gb_per_s": rate for link, rate in machine.rates_gb_per_s.items()}
    links = Links(source=runner, one_gpu=one_gpu or machine.one_gpu, **(known_rates | rates), **latencies)
    if measured:
        gpus_per_node = None if links.one_gpu else machine.gpus_per_node
        explanation = explain(measured_scenario(measured[1], gpus_per_node=gpus_per_node, routing=routing), links)
        _show(explanation, {"measured": measured_facts(*measured, explanation)}, html, as_json)
        return
    ranks, ranks_per_node = _topology(machine, ranks=ranks, ranks_per_node=ranks_per_node, one_gpu=links.one_gpu)

    start = None if model is None else read_model(model)
    row_format = scale_format if fp8 else None
    notes: list[str] = []
    if named is not None:
        own, notes = _named_workload(named)
        start = start or own.model
        tokens, layout, row_format = tokens or own.tokens, layout or own.layout, row_format or own.row_format
        combine_format, payload_bytes = combine_format or own.combine_format, payload_bytes or list(own.payload_bytes)
        mode = mode or ("latency" if tokens <= DECODE_TOKENS else "throughput")
        if routing is None and own.routing != MODEL_GATE:
            routing = own.routing
    if format_name is not None:
        row_format = _row_format_named(format_name, fp8=fp8)

    gate = _given(groups=groups, top_groups=top_groups, scoring=scoring)
    shape = _choose_model(
        start or _DEFAULT_MODEL, sizes=_given(num_experts=experts, top_k=top_k, hidden=hidden), gate=gate
    )
    routing = _choose_routing(routing, skew, shape, gate_given=bool(gate))
    check_output("--html", html, inputs=[Path(model) if model else None])
    routing_name = RoutingName.parse(routing)
    check_output("--html", html, inputs=[Path(routing_name.file) if routing_name.file else None])
    recorded = None
    whole_file = False
    if routing_name.kind == IDS:
        experts_given, top_k_given = bool(experts or start), bool(top_k or start)
        try:
            recording = read_recording(routing)
        except LoadsTableError:
            if top_k_given:
                raise
            recording, shape = _loads_as_tokens(routing, shape, experts_given=experts_given)
            experts_given = True
            notes.append(
                "the file is a table of loads, so each count is taken as a token with one expert; "
                "for a real top-k, give it as loads:FILE"
            )
        shape, file_notes = _fit_to_file(
            shape, recording.ids, routing, experts_given=experts_given, top_k_given=top_k_given
        )
        notes += file_notes
        recorded, layer = recording.least_balanced_layer()
        if layer is not None:
            notes.append(f"the file has {len(recording.layers)} layers; this is the least balanced, layer {layer[:40]}")
        if tokens is None:
            whole_file, tokens = True, ceil_div(len(recorded), ranks)
        elif tokens * ranks > len(recorded):
            notes.append(f"the file's {len(recorded):,} tokens are repeated to make {tokens * ranks:,}")
    elif routing_name.file and not (experts or start):
        shape = replace(shape, num_experts=len(read_loads(routing_name.file)))
    if routing_name.kind not in _GATED:
        shape = replace(shape, groups=1, top_groups=1, scoring="best")
    if skew is None and named is not None and routing == "skewed":
        skew = usual_skew(shape, ranks, ranks_per_node)  # as it is timed
    elif skew is None:
        skew = _DEFAULT_SKEW if routing == "skewed" else 1.0

    workload = Workload(
        model=shape,
        tokens=tokens or PREFILL_TOKENS,
        routing=routing,
        skew=skew,
        seed=seed,
        layout=RANK.name if layout is None else layout,
        row_format=row_format,
        combine_format=combine_format,
        payload_bytes=tuple(payload_bytes or ()),
    )
    scenario = Scenario(
        workload=workload,
        ranks=ranks,
        exchange=workload.exchange(
            ranks,
            mode=mode or "throughput",
            dtype=dtype,
            scale_format=row_format or scale_format,
            ranks_per_node=ranks_per_node,
        ),
        recorded=recorded,
        whole_file=whole_file,
        notes=notes,
    )
    _show(explain(scenario, links), {}, html, as_json)


def _show(explanation: Explanation, more: dict[str, Any], html: Path | None, as_json: bool) -> None:
    facts = explanation.to_json() | more
    if html is not None:
        from ep.report.pages.explain import explanation_page  # matplotlib takes most of a second to load

        write_atomic(html, explanation_page(explanation, facts))
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print(render_explanation(facts))


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _refuse_shape_options(context: typer.Context) -> None:
    """A measured time says nothing about another shape. The rates, and a routing that is not recorded, may be given."""
    for parameter in context.command.params:
        name, panel = parameter.name or "", getattr(parameter, "rich_help_panel", None)
        is_shape = (panel in ("Shape", "Routing") and name != "routing") or name in ("ranks", "ranks_per_node")
        if is_shape and _is_given(context, name):
            raise InputError(f"the results say what was timed, so {parameter.opts[0]} cannot be given with them")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _check_range(options: dict[str, float], *, least: float) -> None:
    for name, value in options.items():
        if not least <= value <= 1e9:  # NaN fails this too
            raise InputError(f"--{name.replace('_', '-')} must be a positive number up to 1e9, not {value:g}")


def _topology(machine: RunnerLinks, *, ranks: int | None, ranks_per_node: int | None, one_gpu: bool) -> tuple[int, int]:
    """The ranks in all and in a node: as given, or else the runner's, or else the defaults."""
    if machine.nodes and machine.gpus_per_node and not one_gpu:
        ranks = ranks or machine.nodes * machine.gpus_per_node
        ranks_per_node = ranks_per_node or machine.gpus_per_node
    ranks = ranks or _DEFAULT_RANKS
    if ranks_per_node is None:
        ranks_per_node = ranks if one_gpu else _DEFAULT_RANKS
    return ranks, min(ranks, ranks_per_node)


def _named_workload(name: str) -> tuple[Workload, list[str]]:
    """One combination of a project's workload, and a note if it has others."""
    own, variants = find_variants(name)
    first, *others = [own.timed(variant) for variant in variants]
    if not others:
        return first, []
    return first, [f"starting from {first.name}; --workload also takes its others, such as {others[0].name}"]


def _row_format_named(name: str, *, fp8: bool) -> str | None:
    row_formats = row_formats_by_name()
    if fp8:
        raise InputError("give --format or --fp8, not both")
    if name.lower() not in row_formats:
        raise InputError(f"--format takes {', '.join(row_formats)}, not {name!r}")
    return row_formats[name.lower()]


def _choose_model(start: Model, *, sizes: dict[str, Any], gate: dict[str, Any]) -> Model:
    """`start` with the sizes and the gate's options that were given."""
    if gate and start.groups == 1 and not ("groups" in gate and "top_groups" in gate):
        raise InputError("a group-limited gate needs both --groups and --top-groups")
    return replace(start, **sizes, **gate)


def _choose_routing(name: str | None, skew: float | None, shape: Model, *, gate_given: bool) -> str:
    """Flags that a routing would ignore are refused, since the answer would not be to the question asked."""
    if name is None and skew is not None:
        name = "skewed"
    elif name is None or (name.lower() == MODEL_GATE and not Path(name).is_file()):
        name = "group-limited" if gate_given else gate_routing(shape)
    elif name.lower() in GENERATED:
        name = "group-limited" if name.lower() == "uniform" and gate_given else name.lower()
    elif RoutingName.parse(name).kind != IDS:
        name = f"./{name}" if Path(name).is_file() else str(RoutingName.parse(name))
    elif not Path(name).exists():
        raise InputError(f"--routing {name!r} is not a file, nor one of {CHOICES}")
    if skew is not None and name != "skewed":
        raise InputError(f"--skew applies to skewed routing only, not to {name}")
    if gate_given and RoutingName.parse(name).kind not in _GATED:
        raise InputError(f"--groups, --top-groups and --scoring apply to group-limited routing only, not to {name}")
    if name == "group-limited" and shape.groups == 1 and not gate_given:
        raise InputError("group-limited routing needs --groups and --top-groups, or --model deepseek-v3")
    return name


def _loads_as_tokens(path: str, shape: Model, *, experts_given: bool) -> tuple[Recording, Model]:
    """Tokens of one expert each, in random order, with these loads. Shares and very large counts are scaled."""
    counts = read_counts(path)
    if (counts % 1).any() or counts.sum() > _MOST_COUNTED_TOKENS:
        shares = counts / counts.max()
        counts = np.round(shares / shares.sum() * _MOST_COUNTED_TOKENS)
    ids = np.repeat(np.arange(len(counts), dtype=np.int32), counts.astype(np.int64))
    recording = Recording(np.random.default_rng(0).permutation(ids)[:, None])
    return recording, shape if experts_given else replace(shape, num_experts=len(counts))


def _fit_to_file(
    shape: Model, recorded: np.ndarray, path: str, *, experts_given: bool, top_k_given: bool
) -> tuple[Model, list[str]]:
    top_k, largest = recorded.shape[1], int(recorded.max())
    if largest < 0:
        raise InputError(f"{path}: every slot is unused (-1), so nothing moves")
    if top_k_given and shape.top_k != top_k:
        raise InputError(f"{path} has {top_k} ids for each token, but top-k is {shape.top_k}")
    if experts_given:
        if largest >= shape.num_experts:
            raise InputError(f"{path} has expert id {largest}, but there are only {shape.num_experts} experts")
        return replace(shape, top_k=top_k), []
    experts = experts_in(recorded)
    note = f"taking {experts} experts from the file's largest id; give --experts if the layer has more"
    return replace(shape, top_k=top_k, num_experts=experts), [note]
