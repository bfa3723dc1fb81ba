"""Split the experts of a Transformers Qwen3-MoE over the ranks, and compare one training step with the unsplit model.

torchrun --standalone --nproc-per-node 2 examples/transformers_moe.py [--compile]

It needs `pip install transformers`. The model is built from a small config, so nothing is downloaded.
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import grouped_mm

import ep

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Transformers imports Triton

from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

TOKENS = 16
MODEL = Qwen3MoeConfig(
    vocab_size=64,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    norm_topk_prob=True,
    initializer_range=0.1,
    use_cache=False,
)


class ParallelExperts(nn.Module):
    """Takes the place of a layer's `mlp.experts`, and keeps only this rank's share of them."""

    def __init__(self, experts: nn.Module, buffer: "ep.Buffer") -> None:
        super().__init__()
        self.buffer = buffer
        self.activation = experts.act_fn
        self.gate_up_proj = nn.Parameter(own_share(experts.gate_up_proj.detach(), buffer.group).clone())
        self.down_proj = nn.Parameter(own_share(experts.down_proj.detach(), buffer.group).clone())

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        got = self.buffer.dispatch(x, topk_ids, topk_weights, exact=False)  # no host sync, so no graph break
        # The rows are grouped by expert. The GEMMs skip the padding after the last group, and combine ignores it.
        group_ends = got.expert_offsets[1:]
        gate, up = grouped_mm(got.rows, self.gate_up_proj.bfloat16().mT, offs=group_ends).chunk(2, dim=1)
        y = grouped_mm(self.activation(gate) * up, self.down_proj.bfloat16().mT, offs=group_ends)
        return self.buffer.combine(y, got.handle)  # it applies the router's weights


def own_share(per_expert: torch.Tensor, group: "ep.Group") -> torch.Tensor:
    return per_expert.tensor_split(group.size)[group.rank]


def training_step(model: nn.Module, tokens: torch.Tensor) -> float:
    with torch.autocast(tokens.device.type, dtype=torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.item()


def gradient_errors(split: nn.Module, unsplit: nn.Module, group: "ep.Group") -> dict[str, float]:
    """The relative error of each parameter's gradient, summed over all ranks' tokens."""
    errors = {}
    for name, parameter in split.named_parameters():
        got, wanted = parameter.grad.cpu(), unsplit.get_parameter(name).grad.cpu()
        dist.all_reduce(wanted)
        if ".experts." in name:  # an expert's gradient already holds every rank's tokens
            wanted = own_share(wanted, group)
        else:
            dist.all_reduce(got)
        errors[name] = ((got - wanted).norm() / wanted.norm()).item()
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--compile", nargs="?", const="inductor", metavar="BACKEND", help="compile each layer as one graph"
    )
    options = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")  # rows do not pass through it, and unlike NCCL it lets ranks share a GPU
    config = ep.Config(
        num_experts=MODEL.num_experts,
        top_k=MODEL.num_experts_per_tok,
        hidden=MODEL.hidden_size,
        max_tokens=TOKENS,
        layout="expert",
        timeout_s=600,  # one rank may finish compiling long before another
    )
    with ep.Buffer(dist.group.WORLD, config) as buffer:  # all layers share it
        group = buffer.group
        torch.manual_seed(0)  # every rank starts with the same weights
        unsplit = Qwen3MoeForCausalLM(MODEL).to(group.device)
        unsplit.set_experts_implementation("eager")
        split = copy.deepcopy(unsplit)
        for layer in split.model.layers:
            layer.mlp.experts = ParallelExperts(layer.mlp.experts, buffer)
            if options.compile:
                layer.compile(fullgraph=True, backend=options.compile)

        torch.manual_seed(1 + group.rank)
        tokens = torch.randint(MODEL.vocab_size, (1, TOKENS)).to(group.device)
        loss, wanted_loss = training_step(split, tokens), training_step(unsplit, tokens)
        buffer.check()
        errors = gradient_errors(split, unsplit, group)
        worst = torch.tensor(list(errors.values())).max()  # unlike Python's max, it keeps a NaN
        print(f"rank {group.rank}: loss {loss:.4f}, unsplit {wanted_loss:.4f}, largest gradient error {worst:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
