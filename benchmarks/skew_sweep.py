"""Predicted against measured time on one H100, over a sweep of skews. Prints the table of docs/explain.md.

    python benchmarks/skew_sweep.py OUT_DIR [options of ep bench]

Choose BF16 dispatch and combine cases of the shape below with --case. Results already in OUT_DIR are reused.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from ep.analysis.links import runner_type
from ep.analysis.prediction import DIRECTIONS
from ep.perf.results import read_results
from ep.workloads.routing import skewed
from ep.workloads.traffic import Exchange, traffic

SKEWS = (1, 1.5, 2, 3, 4, 6, 8)
RANKS, TOKENS, TOP_K = 8, 4096, 8
EXCHANGE = Exchange(num_experts=256, hidden=7168)
MEMORY_GB_PER_S = runner_type("h100").rates_gb_per_s["memory"]


def measure(ids: np.ndarray, results: Path, options: list[str]) -> None:
    routing = results.with_suffix(".npy")
    np.save(routing, ids)
    arguments = ["--ranks", str(RANKS), "--routing", str(routing), "--out", str(results), *options]
    subprocess.run([sys.executable, "-m", "ep", "bench", *arguments], check=True, stdout=sys.stderr, timeout=600)
    routing.unlink()


def cells(ids: np.ndarray, results: Path) -> list[str]:
    row = []
    measurements = read_results(results).measurements
    for direction in DIRECTIONS:
        moved = traffic(ids, EXCHANGE, direction)
        # The bytes show that the case had this shape and this routing.
        size = moved.busiest()["logical_bytes"]
        found = [one for one in measurements if one.case.startswith(f"{direction}/") and one.logical_bytes == size]
        if len(found) != 1:
            sys.exit(f"{results}: wanted one {direction} case of {size:,} logical bytes, found {len(found)}")
        predicted_us = moved.floor_bytes.sum() / MEMORY_GB_PER_S / 1000
        measured_us = np.median(found[0].launches_us)
        row += [f"{predicted_us:.0f}", f"{measured_us:.0f}", f"{predicted_us / measured_us - 1:+.1%}"]
    return row


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    print("| Skew | Dispatch predicted (us) | Measured | Error | Combine predicted (us) | Measured | Error |")
    print("|---" * 7 + "|")
    for skew in SKEWS:
        ids, results = skewed(RANKS, TOKENS, TOP_K, EXCHANGE.num_experts, skew=skew), folder / f"skew-{skew:g}.json"
        if not results.exists():
            measure(ids, results, sys.argv[2:])
        print(f"| {skew:g} | {' | '.join(cells(ids, results))} |", flush=True)


if __name__ == "__main__":
    main()
