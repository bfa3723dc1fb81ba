"""The output of hybrid-ep's test_hybrid_ep.py: a summary over the ranks or, in early versions, a line for each rank."""

import re
from typing import Any

from ep.contract.errors import InputError
from ep.perf.importers.launches import Part, Timing, bytes_moved, checked_time_us
from ep.perf.importers.log_lines import line_pattern, log_lines

_HEADER = line_pattern(r"=== [\w\s]{1,40}\((\w{1,16}), (<i>) ranks\) ===")
_RANK = line_pattern(r"\[rank (<i>)\s{0,16}\] HybridEP")
_RESULT = line_pattern(
    r"(?P<label>(?:fused )?(?:dispatch|combine)(?:\+\w{1,16})?(?: kernel)?)(?: torch API)?"
    r"(?P<tags>(?:\s?\(\w{1,16}\)){0,2}): (?P<rate><n>) GB/s(?P<link> \(\w{1,16}\))?, (?:avg_t=|t: )(?P<mean><n>) us"
    r"(?: \[min=<n>, max=(?P<slowest><n>)\])?"
)
_OTHER_LINKS = {"rdma", "ib"}  # their lines repeat the time of the NVL line


def read_hybrid_ep(text: str, part: Part) -> None:
    if "[min=" not in text and "HybridEP" not in text:
        return
    settings: dict[str, Any] = {}
    for line in log_lines(text):
        if header := _HEADER.search(line.text):
            settings = {"dtype": header[1].lower(), "ranks": int(header[2])}
        where = f"{part.source}, line {line.number}"
        for found in _RESULT.finditer(line.text):
            tags = set(re.findall(r"\w+", f"{found['tags']} {found['link'] or ''}".lower()))
            if tags & _OTHER_LINKS:
                continue
            if dtypes := tags - {"nvl"}:  # a combine is filed under the type of the dispatch before it
                settings = settings | {"dtype": min(dtypes)}
            ranks = _RANK.findall(line.text, 0, found.start())
            if not ranks and not found["slowest"]:
                raise InputError(f"{where}: the hybrid-ep result is cut off before its slowest rank's time")
            part.timings.append(
                Timing(
                    backend="hybrid-ep",
                    name="_".join(re.findall(r"\w+", found["label"])),
                    time_us=checked_time_us(float(found["slowest"] or found["mean"]), where),
                    settings=settings,
                    logical_bytes=bytes_moved(found["rate"], found["mean"]),
                    rank=int(ranks[-1]) if ranks else None,
                )
            )
