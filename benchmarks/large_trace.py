"""Times `ep trace` on a generated trace, and checks its total: python benchmarks/large_trace.py [GB]

Every second event is a kernel and the events are short, which is harder than a real trace of the same size.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_S_PER_GB, LIMIT_BYTES = 60, 2e9
KERNELS, KERNEL_US, PERIOD_US = 500, 7.5, 10
NAMES = ("ep_dispatch_scatter", "fused_moe_kernel", "ep_combine_gather", "flash_fwd_kernel", "nvjet_tst_128x8")


def event(category: str, name: str, start_us: float, duration_us: float, number: int) -> str:
    return (
        f'{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": 0, "tid": 7, "ts": {start_us:.3f},'
        f' "dur": {duration_us:.3f}, "args": {{"External id": {number}, "correlation": {number}}}}},\n'
    )


def write_trace(path: Path, size_bytes: float) -> int:
    steps = 0
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        while file.tell() < size_bytes:
            first = steps * KERNELS
            name = "execute_context_0(0)_generation_4(4)"
            file.write(event("gpu_user_annotation", name, first * PERIOD_US, KERNELS * PERIOD_US - 1, first))
            for number in range(first, first + KERNELS):
                file.write(event("cuda_runtime", "cudaLaunchKernel", number * PERIOD_US - 5, 3, number))
                file.write(event("kernel", NAMES[number % len(NAMES)], number * PERIOD_US, KERNEL_US, number))
            steps += 1
        file.write("{}]}\n")
    return steps


def main() -> None:
    size_gb = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        steps = write_trace(path, size_gb * 1e9)
        limit_s, start = LIMIT_S_PER_GB * max(size_gb, 1), time.monotonic()
        command = [sys.executable, "-m", "ep", "trace", str(path), "--json"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=10 * limit_s).stdout
        wall_s = time.monotonic() - start
    busy, usage = json.loads(output)["ranks"][0]["gpu_kernel_busy"], resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{size_gb:g} GB, {steps * KERNELS:,} kernels: {wall_s:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU),"
        f" {peak_bytes / 1e6:.0f} MB at the peak"
    )
    if busy["n"] != steps or abs(busy["mean_ms"] - KERNELS * KERNEL_US / 1000) > 1e-9:
        sys.exit(f"wrong total: {busy}")
    if wall_s > limit_s or peak_bytes > LIMIT_BYTES * max(size_gb, 1):
        sys.exit("over the limit of a minute and 2 GB of memory for each GB")


if __name__ == "__main__":
    main()
