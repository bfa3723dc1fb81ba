"""How each kernel's work is cut into blocks and tiles.

On a GPU the compile-time sizes are rounded up to a few common values, so that most shapes share their kernels.
The interpreter pays for each operation rather than each element, so there one block takes everything in big tiles.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from triton import next_power_of_2

from ep.contract.rounding import ceil_div
from ep.kernels.direct import BY_PARTS
from ep.kernels.plan import WORD_RANKS
from ep.kernels.signals import MAX_SHARES

MAX_PARTS = 128  # in a segment; one block sums them
PLAN_CELLS = 64  # counts that each thread of that block holds at once
SPIN_DIVISOR = 8  # a kernel that waits for peers holds at most an eighth of the SMs
SIGNAL_WARPS = 4  # in a kernel that only signals or waits: a thread for each flag
RESIDENT_GATHER_BLOCKS = 8  # that one SM holds at once without a limit on registers
SHORT_ROW = 2048  # in elements
MEDIUM_ROW = 4096

# A call in one kernel saves 5 to 7 us, but its few blocks move rows 5 to 10% slower. The limits are where that evens
# out. Bytes are counted as if every token had all of its rows.
DIRECT_BYTES = 48 << 20
DIRECT_QUANTISED_VALUES = 3 << 19  # beyond these, the arithmetic needs more SMs
GATHER_BYTES = 64 << 20
GATHER_TOKENS = 16  # for each block and each of a token's addresses, of which at least two count and at most four
DIRECT_STEPS = (1, 2, 4, 16, 32, 64)  # a block's tokens are rounded up to one of these
MOST_SLOTS_AT_ONCE = 2048  # that one block of the direct kernel counts by itself
LEAST_PART_TOKENS = 8  # with more for each block, the blocks count their own
_INTERPRETER_BLOCKS = 2  # of the direct kernel

# What is brought into L2 while memory would otherwise idle. More than 20 MB in all no longer stays there until its use.
DIRECT_AHEAD_BYTES = 160 << 10  # by each block
GATHER_AHEAD_BYTES = 112 << 10
BURST_BYTES = 7 << 20  # of tokens that a large scatter reads together


class Tile(NamedTuple):
    warps: int
    rows: int
    columns: int
    blocks_per_sm: int  # for this rank's grid
    registers: int | None = None  # for a thread. Left to itself, ptxas saves them by issuing loads one at a time.
    step: int | None = None  # tokens whose addresses are worked out at once; by default, a slot for each thread
    ahead: int = 0  # in scatter, the blocks for which each first one of a burst prefetches; in gather, 1 if any does
    unroll: int | None = 8  # addresses that are used at once; None fits it to the tokens


# The tiles of each kernel, by the case that they are for:
#   many      fills the GPU with small blocks, as do all down to `single`
#   narrow    for rows of up to SHORT_ROW elements
#   medium    for rows of up to MEDIUM_ROW elements
#   light     for longer rows with few bytes to write, of which an SM must hold more at once
#   quantise  where the arithmetic sets the pace, so that four tokens share the work of routing
#   alone     for longer rows where no other rank shares the GPU
#   pair      where a token has two addresses, and `quad` up to four. A thread still has eight loads in flight.
#   single    where a token has one address, and so needs more tokens in flight
#   few       a token to each block, where all blocks wait for peers and every extra warp repeats the bookkeeping
#   several   the same with more tokens to each block
#   split     the same with fewer tokens than blocks, which share out each token's columns
#   capped    gets the most from each SM under `num_sms`
# The plan has a tile for each kind of bucket, whose `columns` is the most parts that a segment is cut into.
# A large scatter is fastest with the fewest tokens in each block, since the rows in flight then lie close together.
# On an H100, reading in bursts saves 4% in BF16 and nothing in FP8, where a block prefetches only its own tokens.
# Small calls have at most one block on each SM, since more could starve a slow rank on the same GPU.
TILES = {
    ("plan", "rank"): Tile(8, 64, 64, 1),
    ("plan", "expert"): Tile(4, 16, 128, 1),
    ("scatter", "many"): Tile(8, 1, 8192, 1024, registers=128, step=1, ahead=4),
    ("scatter", "alone"): Tile(16, 1, 8192, 1024, step=1, ahead=4),
    ("scatter", "narrow"): Tile(4, 4, 1024, 1024, step=4, ahead=4),
    ("scatter", "medium"): Tile(4, 1, 4096, 1024, step=1, ahead=4),
    ("scatter", "light"): Tile(4, 1, 4096, 1024, step=1, ahead=1),
    ("scatter", "quantise"): Tile(4, 4, 1024, 1024, registers=96, step=4, ahead=1, unroll=None),
    ("scatter", "single"): Tile(4, 4, 1024, 8),
    ("scatter", "few"): Tile(4, 1, 8192, 1, step=1),
    ("scatter", "capped"): Tile(16, 1, 8192, 1),
    ("scatter", "split"): Tile(4, 1, 1024, 1, step=1),
    ("direct", "few"): Tile(4, 1, 8192, 1),
    ("direct", "several"): Tile(8, 8, 1024, 1, registers=255),
    ("direct", "split"): Tile(4, 1, 1024, 1),
    ("gather", "many"): Tile(4, 1, 1024, 32),
    ("gather", "narrow"): Tile(4, 1, 1024, 16, step=2),
    ("gather", "pair"): Tile(4, 1, 4096, 32, registers=64, step=1, unroll=2),
    ("gather", "quad"): Tile(4, 2, 1024, 32, registers=64, unroll=4),
    ("gather", "single"): Tile(4, 2, 2048, 8, registers=64),
    ("gather", "few"): Tile(8, 1, 4096, 1, registers=128, step=1, ahead=1),
    ("gather", "several"): Tile(16, 4, 1024, 1, registers=128, ahead=1),
    ("gather", "split"): Tile(4, 1, 1024, 1, registers=128, step=1, ahead=1),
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
    splits: int  # blocks that have the same tokens, and share out their pieces
    tile: Tile
    constants: dict[str, int]
    ahead: int = 0  # this and the next are the fields of `Tokens`
    burst: int = 1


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
        if ranks <= WORD_RANKS.value:
            return max(1, min(cells // 8, 2 * cells // slots))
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
        self,
        kernel: str,
        tokens: int,
        hidden: int,
        *,
        itemsize: int,
        fan_out: int,
        slots: int,
        aligned: bool,
        quantised_bits: int = 0,
    ) -> Grid:
        """The grid of scatter or gather, for tokens with up to `fan_out` addresses each.

        `quantised_bits` is the width of the values that a scatter makes, or 0 if it only copies.
        """
        if self.sms is None:
            rows = min(next_power_of_2(max(tokens, 1)), 64, max(1, 4096 // slots**2))
            tile = _interpreter_tile(rows, hidden)
            unroll = min(next_power_of_2(fan_out), 8)
            step = rows
            blocks = self.limit(ceil_div(tokens, 64))
        else:
            name = self._tile_name(kernel, tokens, hidden, itemsize, fan_out, quantised_bits)
            tile = TILES[kernel, name] if aligned else UNALIGNED_TILE
            unroll = 1 if fan_out == 1 and aligned else tile.unroll or min(next_power_of_2(fan_out), 8)
            step = tile.step if tile.step and not self.num_sms else max(1, tile.warps * 32 // slots)
            blocks = self.limit(self.sms * tile.blocks_per_sm)
        grid = self._share_out(tile, blocks, tokens, hidden, step=step, unroll=unroll)
        if kernel == "gather":
            return grid._replace(ahead=tile.ahead * ceil_div(GATHER_AHEAD_BYTES, hidden * itemsize))
        burst = max(1, BURST_BYTES // (grid.block_tokens * hidden * itemsize))
        # Under a limit, a block has so many tokens that they would not stay in L2.
        return grid._replace(ahead=0 if self.num_sms else tile.ahead * grid.block_tokens, burst=burst)

    def small_gather_grid(self, tokens: int, hidden: int, *, itemsize: int, fan_out: int, slots: int) -> Grid | None:
        """A gather whose few blocks do both phases themselves, or None if the call is too large for that."""
        part = self.spinning_part()
        if part.sms is None or tokens <= part.sms:
            return part.token_grid(
                "gather", tokens, hidden, itemsize=itemsize, fan_out=fan_out, slots=slots, aligned=True
            )
        # Reads from peers need many in flight, so the limits shrink with the share of the GPU that the blocks have.
        shrink = max(1, SPIN_DIVISOR // self.sharers)
        moved_bytes = tokens * (1 + fan_out) * hidden * itemsize
        # A thread has eight loads in flight: fewer addresses for each token leave room for more pieces.
        unroll = min(max(2, next_power_of_2(fan_out)), 8)
        most_tokens = GATHER_TOKENS * part.sms * min(unroll, 4)
        if tokens * shrink > most_tokens or moved_bytes * shrink > GATHER_BYTES or self.num_sms:
            return None
        tile = TILES["gather", "several"]
        tile = tile._replace(rows=tile.rows * 8 // unroll)
        step = max(1, tile.warps * 32 // slots)
        # Whole tokens would be shared out unevenly: 17 of them would take as long as 32.
        choices = [(ceil_div(tokens, part.sms // splits), splits) for splits in (1, 2, 4) if splits <= part.sms]
        choices = [choice for choice in choices if choice[0] <= step] or choices[:1]
        block_tokens, splits = min(choices, key=lambda choice: choice[0] / choice[1])
        grid = _grid(tile, tokens, block_tokens, splits, step=step, unroll=unroll)
        return grid._replace(ahead=ceil_div(GATHER_AHEAD_BYTES, hidden * itemsize))

    def packed_grid(self, tokens: int, hidden: int, *, fan_out: int, slots: int, aligned: bool) -> Grid:
        """The grid that sums the packed rows of an FP8 combine. It never waits for peers, so one tile serves."""
        if self.sms is None:
            return self.token_grid("gather", tokens, hidden, itemsize=1, fan_out=fan_out, slots=slots, aligned=aligned)
        tile = TILES["packed", "many"] if aligned else UNALIGNED_TILE
        return self._share_out(tile, self.limit(self.sms * tile.blocks_per_sm), tokens, hidden, step=1, unroll=8)

    def _tile_name(
        self, kernel: str, tokens: int, hidden: int, itemsize: int, fan_out: int, quantised_bits: int
    ) -> str:
        if hidden > SHORT_ROW and self.num_sms is not None:
            return "capped"
        if tokens * self.sharers <= (self.sms or 1) and self.num_sms is None:
            return "split" if hidden <= SHORT_ROW or self._can_split(tokens) else "few"
        if kernel == "gather":
            return _large_gather_tile(hidden, itemsize, fan_out)
        if quantised_bits:
            writes_most = quantised_bits == 8 and fan_out > 4 and hidden > SHORT_ROW
            return "light" if writes_most else "quantise"
        if fan_out == 1 and self.sharers == 1:
            return "single"
        if hidden <= SHORT_ROW:
            return "narrow"
        if hidden <= MEDIUM_ROW:
            return "medium"
        if fan_out <= 4:
            return "light"
        return "alone" if self.sharers == 1 else "many"

    def _can_split(self, tokens: int) -> bool:
        return 4 * tokens * self.sharers <= (self.sms or 1)

    def direct_grid(
        self, tokens: int, hidden: int, *, itemsize: int, fan_out: int, slots: int, by_parts: bool, quantises: bool
    ) -> Grid | None:
        """The sending blocks of the kernel that plans and sends in one, or None if the call is too large for it.

        One block counts a few tokens by itself. For more, each counts its own, if the layout allows that `by_parts`.
        """
        all_tokens = next((size for size in (16, 32, 64, 128) if tokens <= size), BY_PARTS.value)
        has_large_parts = by_parts and tokens > LEAST_PART_TOKENS * (self.sms or _INTERPRETER_BLOCKS)
        if has_large_parts or all_tokens * slots > MOST_SLOTS_AT_ONCE:
            all_tokens = BY_PARTS.value
        if tokens > 128 and (
            tokens * (1 + fan_out) * hidden * itemsize > DIRECT_BYTES
            or (quantises and tokens * hidden > DIRECT_QUANTISED_VALUES)
        ):
            return None
        if self.sms is None:
            tile, blocks, unroll = _interpreter_tile(1 if tokens <= 2 else 16, hidden), _INTERPRETER_BLOCKS, 1
        else:
            if tokens > self.limit(self.sms):
                tile = TILES["direct", "several"]
            elif hidden <= SHORT_ROW or self._can_split(tokens):
                tile = TILES["direct", "split"]
            else:
                tile = TILES["direct", "few"]
            blocks, unroll = self.sms, 1 if fan_out == 1 else 8
        least_tokens = 1 if self.sms else None
        grid = self._share_out(
            tile, self.limit(blocks), tokens, hidden, step=1, unroll=unroll, least_tokens=least_tokens
        )
        steps = DIRECT_STEPS if by_parts and self.sms and not self.num_sms else DIRECT_STEPS[:4]
        step = next((step for step in steps if grid.block_tokens <= step), None)
        if step is None or (all_tokens == BY_PARTS.value and not by_parts):
            return None
        if all_tokens == BY_PARTS.value:  # a part is a block's tokens
            grid = grid._replace(blocks=grid.blocks // grid.splits, splits=1)
        constants = grid.constants | {"TOKENS": step, "ALL_TOKENS": all_tokens}
        return grid._replace(constants=constants, ahead=ceil_div(DIRECT_AHEAD_BYTES, hidden * itemsize))

    def has_spare_sm(self, blocks: int) -> bool:
        """Whether one more block still has an SM to itself. If two senders share one, a call takes 10% longer."""
        return self.limit(blocks + 1) > blocks and (blocks + 1) * self.sharers <= (self.sms or 2)

    def _share_out(
        self,
        tile: Tile,
        blocks: int,
        tokens: int,
        hidden: int,
        *,
        step: int,
        unroll: int,
        least_tokens: int | None = None,
    ) -> Grid:
        """At most `blocks` blocks. Tokens are split by column only while the GPU has room."""
        least_tokens = least_tokens or tile.rows
        block_tokens = max(1, ceil_div(tokens, blocks * least_tokens)) * least_tokens
        groups = max(1, ceil_div(tokens, block_tokens))
        room = min(blocks, (self.sms or 1) * min(8, tile.blocks_per_sm) // self.sharers)
        splits = max(1, min(ceil_div(block_tokens * ceil_div(hidden, tile.columns), tile.rows), room // groups))
        return _grid(tile, tokens, block_tokens, splits, step=step, unroll=unroll)

    def with_gather_registers(self, grid: Grid, weighted: bool, itemsize: int) -> Grid:
        """A large gather with just the registers for its loads. With more, an SM holds a block fewer."""
        if grid.tile not in (TILES["gather", "many"], TILES["gather", "narrow"]) or itemsize > 2:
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


def _grid(tile: Tile, tokens: int, block_tokens: int, splits: int, *, step: int, unroll: int) -> Grid:
    blocks = max(1, ceil_div(tokens, block_tokens)) * splits
    constants = {"TOKENS": step, "UNROLL": unroll, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
    return Grid(blocks, block_tokens, splits, tile, constants | {"AHEAD": tile.ahead > 0})


def _large_gather_tile(hidden: int, itemsize: int, fan_out: int) -> str:
    if fan_out > 4 or itemsize > 2:
        return "narrow" if hidden <= SHORT_ROW else "many"
    if fan_out > 2 or hidden <= SHORT_ROW:
        return "quad"
    return "pair" if fan_out == 2 else "single"


def _interpreter_tile(rows: int, hidden: int) -> Tile:
    # At least four scale groups, which is one packed UE8M0 word; or the whole of a shorter row.
    columns = 1024 if hidden > 512 else 512
    return Tile(warps=1, rows=rows, columns=columns, blocks_per_sm=1)
