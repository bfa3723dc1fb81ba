"""How experts are split over ranks: contiguous blocks, the larger ones first."""


def first_expert(rank: int, num_experts: int, ranks: int) -> int:
    """The first expert of `rank`; `num_experts` for `rank == ranks`."""
    share, larger = divmod(num_experts, ranks)
    return rank * share + min(rank, larger)


def local_experts(rank: int, num_experts: int, ranks: int) -> range:
    """The experts that `rank` holds. Empty on the last ranks when there are fewer experts than ranks."""
    return range(first_expert(rank, num_experts, ranks), first_expert(rank + 1, num_experts, ranks))
