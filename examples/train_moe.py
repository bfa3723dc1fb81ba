"""Train a small MoE layer for a few steps, with its experts split over the ranks.

torchrun --standalone --nproc-per-node 2 examples/train_moe.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import ep

EXPERTS, TOP_K, HIDDEN, TOKENS, STEPS = 8, 2, 64, 32, 12


class MoE(nn.Module):
    def __init__(self, buffer: "ep.Buffer") -> None:
        super().__init__()
        self.buffer = buffer
        rank, ranks = buffer.group.rank, buffer.group.size
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        every_expert = torch.randn(EXPERTS, HIDDEN, HIDDEN) / HIDDEN
        self.experts = nn.Parameter(every_expert.tensor_split(ranks)[rank].clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores, topk_ids = self.router(x).topk(TOP_K)
        got = self.buffer.dispatch(x, topk_ids, scores.softmax(dim=1))
        groups = got.rows.split(got.expert_counts.tolist())  # the expert layout groups rows by expert
        y = torch.cat([rows @ expert for rows, expert in zip(groups, self.experts, strict=True)])
        return self.buffer.combine(y, got.handle)  # it applies the router's weights


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    dist.init_process_group("gloo")  # rows do not pass through it, and unlike NCCL it lets ranks share a GPU
    config = ep.Config(
        num_experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS, layout="expert", dtype=torch.float32
    )
    with ep.Buffer(dist.group.WORLD, config) as buffer:
        torch.manual_seed(0)  # every rank starts with the same router
        layer = MoE(buffer).to(buffer.group.device)
        torch.manual_seed(1 + dist.get_rank())
        x = torch.randn(TOKENS, HIDDEN).to(buffer.group.device)
        for step in range(STEPS):
            loss = (layer(x) - x.roll(1, dims=1)).square().mean()
            loss.backward()
            # An expert's gradient already holds every rank's tokens. The router's holds only this rank's.
            dist.all_reduce(layer.router.weight.grad)
            with torch.no_grad():
                for parameter in layer.parameters():
                    parameter -= 8.0 * parameter.grad
            layer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
