"""The summary that NCCL EP's ep_bench prints, in its low-latency and high-throughput forms."""

from collections import Counter
from typing import Any

from ep.contract.errors import InputError
from ep.perf.importers.launches import Part, Timing, checked_time_us
from ep.perf.importers.log_lines import line_pattern, log_lines

_SETTINGS = {"Tokens": "tokens", "Hidden": "hidden", "Top-k": "top_k", "Experts": "experts", "SMs": "num_sms"}
_SETTING = line_pattern(rf"\b({'|'.join(_SETTINGS)}): (<i>)")
_LAYOUT = line_pattern(r"\bLayout: ([\w-]{1,20})")
_SUMMARY = line_pattern(
    r"=== Summary (?:\[(?P<library>[\w-]{1,40})\] )?\((?P<mode>Low Latency|High Throughput)"
    r"(?: (?:recipe )?(?P<dtype>[\w-]{1,40}))?[^()]{0,80}?, across (?P<ranks><i>) ranks\)"
)
_SECTION = line_pattern(r"--- (Host-observed|Kernel-only|BW based on total|BW based on kernel)")
_RESULT = line_pattern(
    r"(?<![+\w])(?P<phase>Dispatch|Combine|Total \(D\+C\))(?: \((?P<dtype>\w{1,16})\))?: "
    r"(?P<kind>avg|total|kernel)=(?P<mean><n>) us(?:,? \(?min=[^,]{1,40}, max=(?P<slowest><n>)(?: us|\)))?"
)
_OF_ONE_RANK = line_pattern(r"\[Rank <i>\] (?:Dispatch|Combine)")


def read_nccl_ep(text: str, part: Part) -> None:
    if not any(mark in text for mark in (" avg=", " total=")):
        return
    shape: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    mode, section, backend = "", "", "nccl-ep"
    timings: list[Timing] = []
    for line in log_lines(text):
        shape |= {_SETTINGS[name]: int(value) for name, value in _SETTING.findall(line.text)}
        if found := _LAYOUT.search(line.text):
            shape["layout"] = found[1].lower()
        if found := _SUMMARY.search(line.text):
            mode, section, backend = "_".join(found["mode"].lower().split()), "", found["library"] or "nccl-ep"
            summary = {"ranks": int(found["ranks"])}
            if found["dtype"] not in (None, "none"):
                summary["dtype"] = found["dtype"].lower()
        if found := _SECTION.search(line.text):
            section = "kernel" if "kernel" in found[1].lower() else "host"
        found = _RESULT.search(line.text)
        if not found or _OF_ONE_RANK.search(line.text):
            continue
        where = f"{part.source}, line {line.number}"
        phase = "round_trip" if "+" in found["phase"] else found["phase"].lower()
        if phase == "round_trip" and section == "kernel":
            continue  # only the sum of the two lines above
        if not found["slowest"] and found["kind"] != "kernel":
            if not (mode or timings):
                continue  # some other program's line
            raise InputError(f"{where}: the NCCL EP result is cut off before its max")
        if phase == "dispatch" and found["dtype"]:  # the later lines of this summary are filed under it too
            summary["dtype"] = found["dtype"].lower()
        times = {"": found["slowest"]}
        if section == "host" or found["kind"] == "kernel":
            times["mean"] = found["mean"]
        for statistic, time in times.items():
            if time:
                name = "_".join(filter(None, (mode, phase, "kernel" if section == "kernel" else "", statistic)))
                time_us = checked_time_us(float(time), where)
                timings.append(Timing(backend=backend, name=name, time_us=time_us, settings=shape | summary))
    part.timings += timings
    if max(Counter((timing.backend, timing.case) for timing in timings).values(), default=0) > 1:
        part.notes.append(f"{part.source} has several summaries that state the same settings: they were pooled")
