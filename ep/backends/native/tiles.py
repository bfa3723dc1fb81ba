"""How each kernel's work is cut into blocks and tiles.

On a GPU the compile-time sizes are rounded up to a few common values, so that most shapes share their kernels.
The interpreter pays for each operation rather than each element, so there one block takes everything in big tiles.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton import cdiv, next_power_of_2

PLAN_WARPS = 16
DIRECT_TOKENS = (16, 128)  # the sizes of the kernel that plans and sends in one
MAX_PARTS = 128  # in a segment; one block sums them


class Tile(NamedTuple):
    warps: int
    rows: int
    columns: int
    blocks_per_sm: int  # for this rank's grid


# "many" fills the GPU with small blocks. "single" is the same where a token has one address, and so needs more
# tokens in flight. "wide" gives a block a whole row at once: for few tokens, or few SMs.
TILES = {
    ("scatter", "many"): Tile(4, 1, 2048, 8),
    ("scatter", "single"): Tile(4, 4, 1024, 8),
    ("scatter", "wide"): Tile(16, 1, 8192, 1),
    ("direct", "wide"): Tile(16, 1, 8192, 1),
    ("direct", "narrow"): Tile(16, 4, 1024, 1),
    ("gather", "many"): Tile(4, 1, 1024, 8),
    ("gather", "single"): Tile(4, 4, 1024, 8),
    ("gather", "wide"): Tile(16, 1, 8192, 1),
    ("chains", "many"): Tile(8, 1, 8192, 8),
    ("chains", "narrow"): Tile(4, 1, 1024, 8),
    ("chains", "wide"): Tile(32, 4, 8192, 1),
}


class Grid(NamedTuple):
    blocks: int
    block_tokens: int
    splits: int
    warps: int
    constants: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What tiling needs to know of the device."""

    sms: int | None  # None in the interpreter
    sharers: int = 1  # ranks that run on this GPU at once
    num_sms: int | None = None  # the config's limit on any grid
    fp8_unit: bool = False

    def pad(self, size: int, least_on_gpu: int) -> int:
        return max(next_power_of_2(size), least_on_gpu if self.sms else 1)

    def limit(self, blocks: int) -> int:
        return max(1, min(blocks, self.num_sms or blocks))

    def may_all_spin(self, blocks: int) -> bool:
        """Whether every block of a grid may wait for peers: the last rank must still find an empty SM."""
        return self.sms is None or blocks * (self.sharers - 1) < self.sms

    def plan_step(self, by_expert: bool, slots: int, ranks: int) -> int:
        """The tokens that a block of the plan ranks at once. The expert layout compares all of their slots."""
        return max(1, 128 // slots if by_expert else min(128 if self.sms else 32, 8192 // (slots * max(slots, ranks))))

    def plan_parts(self, tokens: int, step: int) -> tuple[int, int]:
        """The tokens in each part of a segment, and the number of parts."""
        part_tokens = max(1, cdiv(cdiv(tokens, step), min(MAX_PARTS, self.num_sms or MAX_PARTS))) * step
        return part_tokens, max(1, cdiv(tokens, part_tokens))

    def token_grid(self, kernel: str, tokens: int, hidden: int, width: int, slots: int, aligned: bool) -> Grid:
        """The grid of scatter or gather, for tokens with up to `width` addresses each."""
        if self.sms is None:
            rows = min(next_power_of_2(max(tokens, 1)), 64, max(1, 4096 // slots**2))
            tile, unroll, step = Tile(1, rows, _host_columns(hidden), 1), min(next_power_of_2(width), 8), rows
            blocks = self.limit(cdiv(tokens, 64))
        else:
            few = self.num_sms is not None or tokens * self.sharers <= self.sms
            kind = "wide" if few and hidden > 2048 and aligned else "single" if width == 1 and aligned else "many"
            tile = TILES[kernel, kind] if aligned else Tile(4, 1, 512, 8)
            unroll = 1 if width == 1 and aligned else 8
            step = max(1, tile.warps * 32 // slots)
            blocks = self.limit(self.sms * tile.blocks_per_sm)
        return self._share_out(tile, blocks, tokens, hidden, step, unroll)

    def direct_grid(self, tokens: int, hidden: int, width: int, step: int, aligned: bool) -> Grid | None:
        """The grid that plans and sends in one, or None for more tokens than a `step` of the plan."""
        size = next((size for size in DIRECT_TOKENS if tokens <= size <= step), None)
        if size is None or not aligned:
            return None
        if self.sms is None:  # blocks run one after another, so only one may wait for the others
            return self._share_out(Tile(1, size, _host_columns(hidden), 1), 1, tokens, hidden, size, 1)
        tile = TILES["direct", "wide" if hidden > 2048 else "narrow"]
        blocks = self.limit(self.sms // self.sharers)
        return self._share_out(tile, blocks, tokens, hidden, size, 1 if width == 1 else 8)

    def _share_out(self, tile: Tile, blocks: int, tokens: int, hidden: int, step: int, unroll: int) -> Grid:
        block_tokens = max(1, cdiv(tokens, blocks * tile.rows)) * tile.rows
        groups = max(1, cdiv(tokens, block_tokens))
        splits = max(1, min(cdiv(hidden, tile.columns), blocks // (groups * self.sharers)))
        constants = {"TOKENS": step, "UNROLL": unroll, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
        return Grid(groups * splits, block_tokens, splits, tile.warps, constants)

    def row_grid(self, rows: int, hidden: int, slots: int, aligned: bool) -> Grid:
        """The grid of finish or stage, which share out the received rows themselves."""
        if self.sms is None:
            tile = Tile(1, min(next_power_of_2(max(rows, 1)), 128), _host_columns(hidden), 1)
            blocks, step = cdiv(rows, 512), tile.rows
        else:
            tile = TILES["chains", "narrow" if hidden <= 2048 or not aligned else "wide" if self.num_sms else "many"]
            blocks, step = min(rows, self.sms * tile.blocks_per_sm), max(1, tile.warps * 32 // slots)
        constants = {"TOKENS": step, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
        return Grid(self.limit(blocks), 0, 1, tile.warps, constants)


def _host_columns(hidden: int) -> int:
    # At least four scale groups, which is one packed UE8M0 word; or the whole of a shorter row.
    return 1024 if hidden > 512 else 512
