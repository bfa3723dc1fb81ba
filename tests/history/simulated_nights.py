"""Writes a store of simulated nightly runs, for the picture in the docs and for timing the report.

python tests/history/simulated_nights.py DIR [CASES]
"""

import hashlib
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from ep.perf.history.store import add_run
from ep.perf.results import Measurement, Results, write_results

NIGHTS = 365
SETTINGS = {f"option_{index}": index for index in range(16)}  # about as many as ep bench records


def main(folder: Path, cases: int) -> None:
    random, nights = np.random.default_rng(0), np.arange(NIGHTS)
    stories = [  # case, time_us, logical_bytes, noise, the change planted in it
        ("combine_prefill", 1000, 310e6, 0.003, 0.04 * (nights >= 120) - 0.06 * (nights >= 300)),
        ("dispatch_decode", 45, 9.7e6, 0.006, 0.05 * np.clip((nights - 150) / 214, 0, 1)),
        ("dispatch_prefill", 950, 310e6, 0.003, 0.03 * (nights >= 230) + 3 * (nights == 60)),
    ]
    for night in range(NIGHTS):
        measurements = []
        for index in range(cases):
            name, time_us, size, noise, planted = stories[index % len(stories)]
            level_us = time_us * (1 + planted[night]) * random.normal(1, noise)
            measurements.append(
                Measurement(
                    backend="example",
                    case=name if index < len(stories) else f"{name}_{index}",
                    launches_us=(level_us * random.normal(1, 0.001, 5)).round(3).tolist(),
                    logical_bytes=int(size),
                    transport="nvlink",
                    settings=SETTINGS,
                )
            )
        run = Results(
            runner="simulated-runner",
            date=(datetime(2025, 1, 1, 3, tzinfo=UTC) + timedelta(days=night)).isoformat(),
            commit=hashlib.sha1(b"%d" % night).hexdigest(),
            software={"driver": "570.86" if night < 230 else "580.65"},
            measurements=measurements,
        )
        add_run(folder / "store", run)
        if night == 0:
            write_results(run, folder / "first.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 3)
