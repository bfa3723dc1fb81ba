"""The output of DeepEP's tests: test_ep.py (V2), and test_intranode, test_internode and test_low_latency (V1).

Results are searched for anywhere in a line, because launchers put text before them and ranks share lines.
"""

import re
from typing import Any

from ep.contract.errors import InputError
from ep.perf.importers.launches import GIGABYTE, Part, Timing, bytes_moved, checked_time_us, gigabyte_us
from ep.perf.importers.log_lines import Line, line_pattern, log_lines

_V2_HEADERS = [
    line_pattern(r"> Ranks: (?P<nodes><i>) x <i>"),
    line_pattern(r"> Experts: (?P<top_k><i>)/(?P<experts><i>)"),
    # The first count is the printing rank's own, which differs from node to node.
    line_pattern(r"> Tokens: <i> \(max: (?P<tokens><i>)\), hidden: (?P<hidden><i>)"),
    line_pattern(r"> #SM: (?P<num_sms><i>)"),
]
_V2_MODE = line_pattern(r"\b(expert_alignment|use_fp8_dispatch|num_bias)=(<i>|True|False)")
_V2_PHASE = r"EP:\s{0,16}(?P<rank><i>)/\s{0,16}(?P<ranks><i>) \| (?P<phase>(?:[a-z]{1,20} )?(?:dispatch|combine)): "
_V2_START = line_pattern(_V2_PHASE)
_V2_RESULT = line_pattern(
    _V2_PHASE + r"<n> GB/s \(SO\), <n> GB/s \(SU\), (?P<main><n>) us, (?P<bytes><n>) bytes \| "
    r"(?:copy|reduce): <n> GB/s, (?P<epilogue><n>) us"
)

_V1_SETTINGS = {"num_tokens": "tokens", "hidden": "hidden", "num_topk": "top_k", "num_topk_groups": "top_groups"}
_V1_SETTING = line_pattern(rf"\b({'|'.join(_V1_SETTINGS)})=(<i>)")
_V1_BEST = line_pattern(r"\[tuning\] Best (dispatch|combine)(?: \((\w{1,16})\))?: SMs (<i>)([^\[]{0,300})")
_V1_NVL_RATE = line_pattern(r" (<n>) GB/s \(NVL\)")
_V1_RDMA_RATE = line_pattern(r" (<n>) GB/s \(RDMA\)")
_V1_PART_OF_TIME = re.compile(r"\(NVL\),|\d\s?[mu\xb5\u03bc]s\b")
_V1_TIMES = [
    line_pattern(r" (?P<notify><n>) \+ (?P<transmit><n>) us"),
    line_pattern(r"transmit: (?P<transmit><n>) us, notify: (?P<notify><n>) us"),
    line_pattern(r" t: (?P<transmit><n>) us"),
]

_LATENCY_RANK = line_pattern(r"\[[Rr]ank (<i>)\s{0,16}\]((?:(?!\[[Rr]ank\s).){0,400})")
_DTYPE = r"(?i:\b((?:[a-z]{0,2}fp|bf|int)\d\w{0,8}) )?"
_LATENCY_RATE = line_pattern(
    _DTYPE + r"(Dispatch \+ (?:\w{1,16} )?[Cc]ombine|Dispatch|Combine) bandwidth: (<n>) GB/s, avg_t=\s{0,16}(<n>) us"
)
_LATENCY_START = line_pattern(r"(?<!\+\s)(Dispatch|Combine) bandwidth:")
_LATENCY_HALVES = line_pattern(_DTYPE + r"(Dispatch|Combine) send/recv time: (?:<n> = )?(<n>)(?: \+ (<n>))? us")


def read_deepep(text: str, part: Part) -> None:
    reader = _Reader(part)
    for line in log_lines(text):
        if "> " in line.text:
            reader.v2_header(line)
        if "EP:" in line.text:
            reader.v2_results(line)
        if "[config]" in line.text:
            reader.v1_header(line)
        if "Best" in line.text:
            reader.v1_results(line)
        if "ank" in line.text:
            reader.latency_results(line)
    # A line that another rank's output broke shows as a missing rank. A case that no line gave would not show at all.
    read = {timing.name for timing in part.timings}
    for name, line in reader.begun.items():
        if name not in read:
            raise InputError(f"{part.source}, line {line.number}: the {name} result is cut off, or of an unknown form")
    part.timings += reader.slowest_of_nodes.values()
    if any(timing.node is None for timing in reader.slowest_of_nodes.values()):
        part.may_be_one_node = True


class _Reader:
    def __init__(self, part: Part) -> None:
        self.part = part
        # Nodes' output is buffered apart, so a result belongs to the last header of its own task, if that has one.
        self.v2_shapes: dict[int | None, dict[str, int]] = {None: {}}
        self.v1_shape: dict[str, int] = {}
        self.v1_has_times: set[bool] = set()
        self.begun: dict[str, Line] = {}  # the first line on which each kind of result starts
        self.slowest_of_nodes: dict[tuple[str, int | None], Timing] = {}

    def v2_header(self, line: Line) -> None:
        stated = {}
        for header in _V2_HEADERS:
            if found := header.search(line.text):
                stated.update(found.groupdict())
        if "Testing with" in line.text:
            stated.update(_V2_MODE.findall(line.text))
        if stated:
            shape = self._v2_shape(line) | {name: _count_or_flag(value) for name, value in stated.items()}
            self.v2_shapes[line.task] = shape
            self.v2_shapes[None] = shape  # the latest of any task

    def v2_results(self, line: Line) -> None:
        for found in _V2_START.finditer(line.text):
            self.begun.setdefault("_".join(found["phase"].split()), line)
        for found in _V2_RESULT.finditer(line.text):
            settings: dict[str, Any] = {**self._v2_shape(line), "ranks": int(found["ranks"])}
            fp8, biases = settings.pop("use_fp8_dispatch", None), settings.pop("num_bias", None)
            if found["phase"].endswith("dispatch") and fp8 is not None:
                settings["dtype"] = "fp8" if fp8 else "bf16"
            if found["phase"].endswith("combine") and biases is not None:
                settings["biases"] = biases
            # The caller waits for the copy or reduce step too, which DeepEP's own bandwidth leaves out.
            time_us = self._time_us(line, found["main"], found["epilogue"])
            self.part.timings.append(
                Timing(
                    backend="deepep",
                    name="_".join(found["phase"].split()),
                    time_us=time_us,
                    settings=settings,
                    logical_bytes=round(float(found["bytes"])),
                    rank=int(found["rank"]),
                )
            )

    def v1_header(self, line: Line) -> None:
        if stated := _V1_SETTING.findall(line.text):
            self.v1_shape = {_V1_SETTINGS[name]: int(value) for name, value in stated}

    def v1_results(self, line: Line) -> None:
        where = f"{self.part.source}, line {line.number}"
        for phase, dtype, num_sms, rest in _V1_BEST.findall(line.text):
            times = _v1_times(rest)
            rate = _V1_NVL_RATE.search(rest)
            # Early releases print no time. Then the line ends with this rate, and no other line has a time.
            self.v1_has_times.add(bool(times))
            if not rate or len(self.v1_has_times) > 1 or (not times and _V1_PART_OF_TIME.search(rest)):
                raise InputError(
                    f"{where}: the best {phase} lacks its time or bandwidth, or an earlier one did. "
                    "A line is cut off, or the log holds runs of two DeepEP releases"
                )
            internode = "(RDMA)" in rest
            settings = {**self.v1_shape, "num_sms": int(num_sms), "dtype": dtype.lower() or "bf16"}
            if times:
                time_us, size = self._time_us(line, *times.values()), bytes_moved(rate[1], times["transmit"])
            else:
                rate = _V1_RDMA_RATE.search(rest) or rate
                time_us, size = gigabyte_us(float(rate[1]), where), GIGABYTE
                settings["per"] = "gb"
                self.part.notes.append("this DeepEP prints only bandwidths, so each per_gb case is the time of 1 GB")
            timing = Timing(
                backend="deepep-v1",
                name=f"{'internode' if internode else 'intranode'}_{phase}",
                time_us=time_us,
                settings=settings,
                logical_bytes=size,
                node=line.task if internode else None,
            )
            if internode:
                earlier = self.slowest_of_nodes.setdefault((timing.case, timing.node), timing)
                earlier.time_us = max(earlier.time_us, timing.time_us)
                earlier.logical_bytes = max(earlier.logical_bytes or 0, timing.logical_bytes or 0)
            else:
                self.part.timings.append(timing)

    def latency_results(self, line: Line) -> None:
        for rank, rest in _LATENCY_RANK.findall(line.text):
            phases: list[tuple[str, str, str, int | None]] = []  # name, dtype, time, bytes
            for dtype, phase, rate, time in _LATENCY_RATE.findall(rest):
                phases.append(("round_trip" if "+" in phase else phase, dtype, time, bytes_moved(rate, time)))
            for dtype, phase, send, receive in _LATENCY_HALVES.findall(rest):
                halves = {"send": send, "recv": receive} if receive else {"send_recv": send}
                phases += [(f"{phase}_{half}", dtype, time, None) for half, time in halves.items()]
            for phase in _LATENCY_START.findall(rest):
                self.begun.setdefault(f"low_latency_{phase.lower()}", line)
            self.part.timings += [
                Timing(
                    backend="deepep-v1",
                    name=f"low_latency_{phase.lower()}",
                    time_us=self._time_us(line, time),
                    dtype_if_several=dtype.lower() or None,
                    logical_bytes=size,
                    rank=int(rank),
                )
                for phase, dtype, time, size in phases
            ]

    def _v2_shape(self, line: Line) -> dict[str, int]:
        return self.v2_shapes.get(line.task, self.v2_shapes[None])

    def _time_us(self, line: Line, *steps_us: str) -> float:
        return checked_time_us(sum(map(float, steps_us)), f"{self.part.source}, line {line.number}")


def _count_or_flag(text: str) -> int:
    if text in ("True", "False"):
        return int(text == "True")
    return int(text)


def _v1_times(text: str) -> dict[str, str] | None:
    for pattern in _V1_TIMES:
        if found := pattern.search(text):
            return found.groupdict()
    return None
