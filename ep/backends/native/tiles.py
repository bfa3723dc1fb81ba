"""How each kernel's work is cut into blocks and tiles.

On a GPU the compile-time sizes are rounded up to a few common values, so that most shapes share their kernels.
The interpreter pays for each operation rather than each element, so there one block takes everything in big tiles.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from triton import next_power_of_2

from ep.contract.rounding import ceil_div
from ep.kernels.direct import DIRECT_MAX_TOKENS
from ep.kernels.signals import MAX_SHARES

DIRECT_BLOCK_TOKENS = 16  # the most for each block of the kernel that plans and sends in one
MAX_PARTS = 128  # in a segment; one block sums them
PLAN_CELLS = 64  # counts that each thread of that block holds at once
SPIN_DIVISOR = 8  # a kernel that waits for peers holds at most an eighth of the SMs
SIGNAL_WARPS = 4  # in a kernel that only signals or waits: a thread for each flag
RESIDENT_GATHER_BLOCKS = 8  # that one SM holds at once without a limit on registers
SHORT_ROW = 2048  # in elements
MEDIUM_ROW = 4096


class Tile(NamedTuple):
    warps: int
    rows: int
    columns: int
    blocks_per_sm: int  # for this rank's grid
    registers: int | None = None  # for a thread. Left to itself, ptxas saves them by issuing loads one at a time.
    step: int | None = None  # tokens whose addresses are worked out at once; by default, a slot for each thread
    ahead: int = 0  # tokens that a block of scatter prefetches, if it is among the first of a burst


# The tiles of each kernel, by the case that they are for:
#   many     fills the GPU with small blocks, as do the next five
#   narrow   for rows of up to SHORT_ROW elements
#   medium   for rows of up to MEDIUM_ROW elements
#   fp8      for longer rows that are being quantised
#   alone    for longer rows where no other rank shares the GPU
#   single   where a token has one address, and so needs more tokens in flight
#   few      a token to each block, where all blocks wait for peers and every extra warp repeats the bookkeeping
#   several  the same with more tokens to each block
#   split    the same with fewer tokens than blocks, which share out each token's columns
#   capped   gets the most from each SM under `num_sms`
# The plan has a tile for each kind of bucket, whose `columns` is the most parts that a segment is cut into.
# A tile that reads ahead allows so many blocks that each token has its own. On an H100, reading in bursts saves 4%
# in BF16 and nothing with the fp8 tile, which therefore prefetches only its own token.
# The tile `alone` is fastest with 16 warps.
# Small calls have at most one block on each SM, since more could starve a slow rank on the same GPU.
TILES = {
    ("plan", "rank"): Tile(8, 64, 64, 1),
    ("plan", "expert"): Tile(4, 16, 128, 1),
    ("scatter", "many"): Tile(8, 1, 8192, 1024, registers=128, step=1, ahead=4),
    ("scatter", "alone"): Tile(16, 1, 8192, 1024, step=1, ahead=4),
    ("scatter", "narrow"): Tile(4, 1, 2048, 32),
    ("scatter", "medium"): Tile(4, 1, 4096, 32, step=1),
    ("scatter", "fp8"): Tile(4, 1, 4096, 1024, ahead=1),
    ("scatter", "single"): Tile(4, 4, 1024, 8),
    ("scatter", "few"): Tile(4, 1, 8192, 1, step=1),
    ("scatter", "capped"): Tile(16, 1, 8192, 1),
    ("scatter", "split"): Tile(4, 1, 1024, 1, step=1),
    ("direct", "few"): Tile(4, 1, 8192, 1),
    ("direct", "several"): Tile(8, 1, 8192, 1),
    ("direct", "split"): Tile(4, 1, 1024, 1),
    ("gather", "many"): Tile(4, 1, 1024, 32),
    ("gather", "single"): Tile(4, 4, 1024, 8),
    ("gather", "few"): Tile(8, 1, 4096, 1, registers=128, step=1),
    ("gather", "split"): Tile(4, 1, 1024, 1, registers=128, step=1),
    ("gather", "capped"): Tile(32, 1, 8192, 1),
    ("packed", "many"): Tile(4, 1, 2048, 32),
    ("chains", "many"): Tile(8, 1, 8192, 32),
    ("chains", "narrow"): Tile(4, 1, 1024, 8),
    ("chains", "capped"): Tile(32, 4, 8192, 1),
}
UNALIGNED_TILE = Tile(4, 1, 512, 8)  # for scatter and gather, where rows cannot move as whole vectors


class Grid(NamedTuple):
    blocks: int
    block_tokens: int
    splits: int  # blocks that share each token's columns
    tile: Tile
    constants: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What tiling needs to know of the device."""

    sms: int | None  # None in the interpreter
    sharers: int = 1  # ranks that run on this GPU at once
    num_sms: int | None = None  # the config's limit on any grid
    arch: int = 0  # 90 for sm_90

    @staticmethod
    def of(gpu: Any, sharers: int, num_sms: int | None) -> "Machine":
        """`gpu` is torch's device properties."""
        return Machine(sms=gpu.multi_processor_count, sharers=sharers, num_sms=num_sms, arch=10 * gpu.major + gpu.minor)

    def pad(self, size: int, min_on_gpu: int) -> int:
        """A compile-time size that holds `size`."""
        return max(next_power_of_2(size), min_on_gpu if self.sms else 1)

    def limit(self, blocks: int) -> int:
        """`blocks`, but at least one and at most `num_sms`."""
        return max(1, min(blocks, self.num_sms or blocks))

    def spinning_part(self) -> "Machine":
        """The SMs that a kernel may hold while it waits for peers, as a machine on which to lay its grid out.

        What the peers wait for in turn may be on another stream of this GPU, and must find room beside it.
        """
        if self.sms is None:
            return self
        sms = min(self.sms // max(SPIN_DIVISOR, self.sharers), MAX_SHARES.value)
        return replace(self, sms=max(1, sms), sharers=1)

    def signals_by_block(self, blocks: int) -> bool:
        """Whether each block of a grid should signal for itself, rather than a later kernel for them all."""
        return blocks * self.sharers <= (self.sms or 1)

    def plan_step(self, bucket: str, slots: int, ranks: int) -> int:
        """The tokens that a block of the plan ranks at once. To place them by expert, it compares all their slots."""
        cells = 8 * TILES["plan", bucket].rows
        if bucket == "expert":
            return max(1, cells // slots)
        return max(1, min(cells // 8, 8 * cells // (slots * max(slots, ranks))))

    def plan_depth(self, bucket: str, columns: int) -> int:
        """The parts whose counts the plan's last block loads at once."""
        if self.sms is None:
            return 4
        tile = TILES["plan", bucket]
        return max(1, min(PLAN_CELLS * 32 * tile.warps // columns, tile.columns))

    def plan_parts(self, bucket: str, tokens: int, step: int) -> tuple[int, int]:
        """The tokens in each part of a segment, and the number of parts."""
        max_parts = self.limit(TILES["plan", bucket].columns)
        part_steps = max(1, ceil_div(ceil_div(tokens, step), max_parts))
        part_tokens = part_steps * step
        return part_tokens, max(1, ceil_div(tokens, part_tokens))

    def token_grid(
        self, kernel: str, tokens: int, hidden: int, *, fan_out: int, slots: int, aligned: bool, quantises: bool = False
    ) -> Grid:
        """The grid of scatter or gather, for tokens with up to `fan_out` addresses each."""
        if self.sms is None:
            rows = min(next_power_of_2(max(tokens, 1)), 64, max(1, 4096 // slots**2))
            tile = _interpreter_tile(rows, hidden)
            unroll = min(next_power_of_2(fan_out), 8)
            step = rows
            blocks = self.limit(ceil_div(tokens, 64))
        else:
            name = self._tile_name(kernel, tokens, hidden, fan_out, quantises)
            tile = TILES[kernel, name] if aligned else UNALIGNED_TILE
            unroll = 1 if fan_out == 1 and aligned else 8
            step = tile.step or max(1, tile.warps * 32 // slots)
            blocks = self.limit(self.sms * tile.blocks_per_sm)
        return self._share_out(tile, blocks, tokens, hidden, step=step, unroll=unroll)

    def packed_grid(self, tokens: int, hidden: int, *, fan_out: int, slots: int, aligned: bool) -> Grid:
        """The grid that sums the packed rows of an FP8 combine. It never waits for peers, so one tile serves."""
        if self.sms is None:
            return self.token_grid("gather", tokens, hidden, fan_out=fan_out, slots=slots, aligned=aligned)
        tile = TILES["packed", "many"] if aligned else UNALIGNED_TILE
        return self._share_out(tile, self.limit(self.sms * tile.blocks_per_sm), tokens, hidden, step=1, unroll=8)

    def _tile_name(self, kernel: str, tokens: int, hidden: int, fan_out: int, quantises: bool) -> str:
        if hidden > SHORT_ROW and self.num_sms is not None:
            return "capped"
        if hidden > SHORT_ROW and tokens * self.sharers <= (self.sms or 1):
            return "split" if self._can_split(tokens) else "few"
        if fan_out == 1:
            return "single"
        if kernel == "gather":
            return "many"
        if hidden <= SHORT_ROW:
            return "narrow"
        if hidden <= MEDIUM_ROW:
            return "medium"
        if quantises:
            return "fp8"
        return "alone" if self.sharers == 1 else "many"

    def _can_split(self, tokens: int) -> bool:
        return 4 * tokens * self.sharers <= (self.sms or 1)

    def direct_grid(self, tokens: int, hidden: int, fan_out: int) -> Grid | None:
        """The sending blocks of the kernel that plans and sends in one, or None if they would be too few."""
        if self.sms is None:
            tile = _interpreter_tile(1 if tokens <= 2 else DIRECT_BLOCK_TOKENS, hidden)
            blocks = 2
            unroll = 1
        else:
            if hidden <= SHORT_ROW or self._can_split(tokens):
                tile = TILES["direct", "split"]
            elif tokens * self.sharers <= self.sms:
                tile = TILES["direct", "few"]
            else:
                tile = TILES["direct", "several"]
            blocks = max(1, self.sms * tile.blocks_per_sm // self.sharers)
            unroll = 1 if fan_out == 1 else 8
        grid = self._share_out(tile, self.limit(blocks), tokens, hidden, step=DIRECT_BLOCK_TOKENS, unroll=unroll)
        if grid.block_tokens > DIRECT_BLOCK_TOKENS:
            return None
        all_tokens = 16 if tokens <= 16 else DIRECT_MAX_TOKENS
        sizes = {"TOKENS": 1 if grid.block_tokens == 1 else DIRECT_BLOCK_TOKENS, "ALL_TOKENS": all_tokens}
        return grid._replace(constants=grid.constants | sizes)

    def has_spare_sm(self, blocks: int) -> bool:
        """Whether one more block still has an SM to itself. If two senders share one, a call takes 10% longer."""
        return self.limit(blocks + 1) > blocks and (blocks + 1) * self.sharers <= (self.sms or 2)

    def _share_out(self, tile: Tile, blocks: int, tokens: int, hidden: int, *, step: int, unroll: int) -> Grid:
        """At most `blocks` blocks. Tokens are split by column only while the GPU has room."""
        block_tokens = max(1, ceil_div(tokens, blocks * tile.rows)) * tile.rows
        groups = max(1, ceil_div(tokens, block_tokens))
        room = min(blocks, (self.sms or 1) * min(8, tile.blocks_per_sm) // self.sharers)
        splits = max(1, min(ceil_div(hidden, tile.columns), room // groups))
        constants = {"TOKENS": step, "UNROLL": unroll, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
        return Grid(groups * splits, block_tokens, splits, tile, constants | {"AHEAD": tile.ahead})

    def with_gather_registers(self, grid: Grid, weighted: bool, itemsize: int) -> Grid:
        """A large gather with just the registers for its loads. With more, an SM holds a block fewer: 2% at top-2."""
        if grid.tile is not TILES["gather", "many"] or itemsize > 2:
            return grid
        # Where all blocks fit on the GPU at once anyway, the limit only slows an unweighted gather, by up to 2%.
        if not weighted and grid.blocks * self.sharers <= RESIDENT_GATHER_BLOCKS * (self.sms or 1):
            return grid
        return grid._replace(tile=grid.tile._replace(registers=56 if weighted else 48))

    def row_grid(self, rows: int, hidden: int, slots: int, aligned: bool) -> Grid:
        """The grid of finish or stage, which share out the received rows themselves."""
        if self.sms is None:
            tile = _interpreter_tile(min(next_power_of_2(max(rows, 1)), 128), hidden)
            blocks, step = ceil_div(rows, 512), tile.rows
        else:
            if hidden <= SHORT_ROW or not aligned:
                tile = TILES["chains", "narrow"]
            elif self.num_sms is not None:
                tile = TILES["chains", "capped"]
            else:
                tile = TILES["chains", "many"]
            blocks = min(rows, self.sms * tile.blocks_per_sm)
            step = max(1, tile.warps * 32 // slots)
        constants = {"TOKENS": step, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
        return Grid(blocks=self.limit(blocks), block_tokens=0, splits=1, tile=tile, constants=constants)


def _interpreter_tile(rows: int, hidden: int) -> Tile:
    # At least four scale groups, which is one packed UE8M0 word; or the whole of a shorter row.
    columns = 1024 if hidden > 512 else 512
    return Tile(warps=1, rows=rows, columns=columns, blocks_per_sm=1)
