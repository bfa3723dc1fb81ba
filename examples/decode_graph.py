"""A decode loop whose MoE step is captured once in a CUDA graph, and replayed with new routing each time.

    torchrun --standalone --nproc-per-node 2 examples/decode_graph.py [--trace DIR]

Without a GPU the same step runs eagerly. `ep trace DIR` reads the traces.
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import ep

EXPERTS, TOP_K, HIDDEN, BATCH, STEPS = 8, 2, 256, 4, 10


class Model:
    """Every rank holds every expert, but only so that `dense` can check the answer."""

    def __init__(self, buffer: "ep.Buffer") -> None:
        self.buffer, group = buffer, buffer.group
        torch.manual_seed(0)
        self.router = torch.randn(HIDDEN, EXPERTS).to(group.device) / HIDDEN**0.5
        self.experts = torch.randn(EXPERTS, HIDDEN, HIDDEN).to(group.device) / HIDDEN**0.5
        self.local = self.experts.tensor_split(group.size)[group.rank]

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores, topk_ids = (x @ self.router).topk(TOP_K)
        return topk_ids, scores.softmax(dim=1)

    def parallel(self, x: torch.Tensor) -> torch.Tensor:
        got = self.buffer.dispatch(x, *self.route(x))  # latency mode: fixed shapes, and no wait on the host
        # Padding rows are computed too. Whatever they hold, combine never reads them.
        return self.buffer.combine(weighted_sum(self.local, got.rows, got.topk_ids, got.topk_weights), got.handle)

    def dense(self, x: torch.Tensor) -> torch.Tensor:
        return weighted_sum(self.experts, x, *self.route(x))


def weighted_sum(experts: torch.Tensor, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    chosen = ids == torch.arange(len(experts), device=ids.device)[:, None, None]
    return ((rows @ experts) * torch.where(chosen, weights, 0).sum(dim=2, keepdim=True)).sum(dim=0)


def decode(model: Model, trace: Path | None) -> None:
    torch.manual_seed(1 + dist.get_rank())
    state = torch.randn(BATCH, HIDDEN).to(model.router.device)

    def step() -> None:
        state.copy_(torch.rms_norm(state + model.parallel(state), [HIDDEN]))

    step()  # loads the kernels, which a capture cannot do
    run = step
    if state.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        run = graph.replay

    with torch.profiler.profile() if trace else nullcontext() as profile:
        for _ in range(STEPS):
            wanted = torch.rms_norm(state + model.dense(state), [HIDDEN])
            with torch.profiler.record_function(f"execute_context_0(0)_generation_{BATCH}({BATCH})"):
                run()
            torch.testing.assert_close(state, wanted, rtol=1e-4, atol=1e-4)
    model.buffer.check()  # a replay cannot raise, so ask whether its kernels flagged anything
    if trace:
        trace.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(trace / f"rank{dist.get_rank()}.json.gz"))
    if dist.get_rank() == 0:
        print(f"{STEPS} steps {'from one CUDA graph' if state.is_cuda else 'run eagerly'} match the dense layer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", type=Path, metavar="DIR", help="write a profiler trace for each rank")
    trace = parser.parse_args().trace
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    dist.init_process_group("gloo")
    config = ep.Config(
        num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=BATCH, mode="latency", dtype=torch.float32
    )
    with ep.Buffer(dist.group.WORLD, config) as buffer:
        decode(Model(buffer), trace)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
