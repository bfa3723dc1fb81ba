"""The MoE shapes of public models, as their config.json files give them."""

from dataclasses import dataclass
from typing import Literal

Scoring = Literal["best", "best-two"]


@dataclass(frozen=True, kw_only=True)
class Model:
    """One MoE layer. With `groups` above 1 the gate picks `top_groups` groups, then experts inside them."""

    num_experts: int
    top_k: int
    hidden: int
    groups: int = 1
    top_groups: int = 1
    scoring: Scoring = "best"


MODELS = {
    "deepseek-v3": Model(num_experts=256, top_k=8, hidden=7168, groups=8, top_groups=4, scoring="best-two"),
    "qwen3-235b": Model(num_experts=128, top_k=8, hidden=4096),
    "mixtral-8x7b": Model(num_experts=8, top_k=2, hidden=4096),
    "mixtral-8x22b": Model(num_experts=8, top_k=2, hidden=6144),
}
