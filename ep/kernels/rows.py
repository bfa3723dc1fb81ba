"""The two loops that move rows: one token to many addresses, and many addresses summed into one token.

Both read a list of up to SLOTS addresses for each token, in which 0 is none. Addresses are 64-bit throughout, since
a row number times a stride passes 2**31 at real sizes.

Tokens are cut into pieces of TILE_COLUMNS values, and a tile is the next TILE_ROWS pieces. So one tile suits short
rows, of which it holds several, and long ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.launch import INTERPRETED
from ep.kernels.numbers import GROUP, narrow, quantise, widen
from ep.kernels.optional.block_formats import MXFP8_GROUP, NVFP4_GROUP, quantise_mxfp8, quantise_nvfp4

# What dispatch does with a row: the values of the constant FORMAT.
PLAIN = tl.constexpr(0)  # copy it
PASS_FP8 = tl.constexpr(1)  # copy FP8 values and their scales
MAKE_FP8 = tl.constexpr(2)  # quantise it, with FP32 scales
MAKE_FP8_UE8M0 = tl.constexpr(3)  # quantise it, with scales that are powers of two
PASS_MXFP8 = tl.constexpr(4)
PASS_NVFP4 = tl.constexpr(5)  # a column is a byte, and so two values
MAKE_MXFP8 = tl.constexpr(6)
MAKE_NVFP4 = tl.constexpr(7)  # plus the FP32 bits of the global scale


class Tokens(NamedTuple):
    """The tokens from `first` up to `last`, and how a grid shares them out."""

    address: tl.int64  # of the row of token `first`
    stride_bytes: tl.int64
    extra: tl.int64  # the same for their scales in dispatch, or their bias in combine; 0 is none
    extra_stride_bytes: tl.int64
    first: tl.int32
    last: tl.int32
    hidden: tl.int32
    fan_out: tl.int32  # the most addresses that a token can have
    block_tokens: tl.int32
    splits: tl.int32  # blocks that have the same tokens, and share out their pieces
    ahead: tl.int32  # rows that a block brings into L2 before it needs them; 0 is none
    burst: tl.int32  # in a large scatter, the blocks whose tokens are read together


@triton.constexpr_function
def comes_quantised(code: int) -> bool:
    return code in (PASS_FP8.value, PASS_MXFP8.value, PASS_NVFP4.value)


@triton.constexpr_function
def group_columns(code: int) -> int:
    """The columns of a token, as dispatch is given it, that share a scale."""
    if code >= MAKE_NVFP4.value:
        return NVFP4_GROUP.value
    if code == PASS_NVFP4.value:
        return NVFP4_GROUP.value // 2
    if code in (PASS_MXFP8.value, MAKE_MXFP8.value):
        return MXFP8_GROUP.value
    return GROUP.value


@triton.jit
def block_range(tokens: Tokens, block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tokens.first + block // tokens.splits * tokens.block_tokens
    return first, tl.minimum(first + tokens.block_tokens, tokens.last)


@triton.jit
def _block_pieces(tokens: Tokens, block: tl.tensor, token_pieces: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's first token, and its range of pieces, counted from that token's first."""
    first, last = block_range(tokens, block)
    piece, end = 0, (last - first) * token_pieces
    if tokens.splits > 1:
        share = (end + tokens.splits - 1) // tokens.splits
        piece = block % tokens.splits * share
        end = tl.minimum(piece + share, end)
    return first, piece, end


@triton.jit
def _tile_pieces(
    first: tl.tensor, piece: tl.tensor, end: tl.tensor, token_pieces: tl.tensor, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of the tile that begins at `piece`: its token, which piece of that it is, and whether it is live."""
    pieces = piece + tl.arange(0, TILE_ROWS)[:, None]
    token = (pieces.to(tl.uint32) // token_pieces.to(tl.uint32)).to(tl.int32)
    return first + token, pieces - token * token_pieces, pieces < end


@triton.jit
def row_pointers(address: tl.tensor, column: tl.tensor, BYTES: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """Pointers to BYTES-wide integers, for [rows, 1] addresses and [1, n] columns. ALIGNED promises 16 bytes."""
    if BYTES == 1:
        pointers = address.to(tl.pointer_type(tl.int8))
    elif BYTES == 2:
        pointers = address.to(tl.pointer_type(tl.int16))
    else:
        pointers = address.to(tl.pointer_type(tl.int32))
    pointers += column
    if ALIGNED:
        # Not on the addresses: the compiler may fold a single one to a scalar, and then fails on the hint.
        pointers = tl.multiple_of(pointers, (16, 16))
    return pointers


@triton.jit
def row_length(hidden: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """`hidden`, in a form that lets the compiler mask whole vectors."""
    if ALIGNED:
        hidden = hidden // 16 * 16
    return hidden


if INTERPRETED:

    def _prefetch(address: tl.tensor) -> None:
        """The interpreter has no cache to fill."""

else:

    @triton.jit
    def _prefetch(address: tl.tensor) -> None:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch_bytes(address: tl.tensor, BYTES: tl.constexpr) -> None:
    _prefetch(address + tl.arange(0, BYTES // 64) * 64)


@triton.jit
def prefetch_rows(
    address: tl.tensor,
    stride_bytes: tl.tensor,
    row_bytes: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    step: tl.tensor,
) -> None:
    """Start a range of rows on their way into L2, while memory would otherwise idle through a wait for peers."""
    byte = tl.minimum(tl.arange(0, 256) * 64, row_bytes - 1)
    while first < last:
        _prefetch(address + first * stride_bytes + byte)
        first += step


@triton.jit
def input_bytes(tokens: Tokens, DTYPE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The size of a token as dispatch is given it."""
    return tokens.hidden * (1 if comes_quantised(FORMAT) else DTYPE.primitive_bitwidth // 8)


@triton.jit
def read_ahead(tokens: Tokens, DTYPE: tl.constexpr, FORMAT: tl.constexpr) -> None:
    """The first blocks of each burst prefetch the tokens of all its blocks, `ahead` tokens each.

    DRAM serves reads faster in bursts than spread among many writes. The writes must be streaming, or they evict it.
    """
    block = tl.program_id(0) // tokens.splits
    in_burst = block % tokens.burst
    burst_start = (block - in_burst) * tokens.block_tokens
    burst_end = tl.minimum(burst_start + tokens.burst * tokens.block_tokens, tokens.last - tokens.first)
    first = burst_start + in_burst * tokens.ahead
    last = tl.minimum(first + tokens.ahead, burst_end)
    prefetch_rows(tokens.address, tokens.stride_bytes, input_bytes(tokens, DTYPE, FORMAT), first, last, 1)


@triton.jit
def send_rows(
    tokens: Tokens,
    block: tl.tensor,
    targets: tl.tensor,
    scale_targets: tl.tensor,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    """Read each of this block's tokens once, quantise it if asked, and write it to all of its targets."""
    IN_BYTES: tl.constexpr = 1 if comes_quantised(FORMAT) else DTYPE.primitive_bitwidth // 8
    OUT_BYTES: tl.constexpr = IN_BYTES if FORMAT == PLAIN else 1
    SCALE_BYTES: tl.constexpr = 1 if FORMAT >= MAKE_FP8_UE8M0 else 4
    TILE_GROUPS: tl.constexpr = TILE_COLUMNS // group_columns(FORMAT)
    hidden = row_length(tokens.hidden, ALIGNED)
    groups = (hidden + group_columns(FORMAT) - 1) // group_columns(FORMAT)
    token_pieces = (hidden + TILE_COLUMNS - 1) // TILE_COLUMNS
    first, piece, end = _block_pieces(tokens, block, token_pieces)
    while piece < end:
        token, tile, live = _tile_pieces(first, piece, end, token_pieces, TILE_ROWS)
        source = tokens.address + (token - tokens.first) * tokens.stride_bytes
        column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = column < hidden
        values = tl.load(
            row_pointers(source, column, IN_BYTES, ALIGNED), live & inside, 0, eviction_policy="evict_first"
        )
        if FORMAT != PLAIN:
            group = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)[None, :]
            if comes_quantised(FORMAT):
                # The host makes the scales contiguous, so their stride is their length.
                scaled = group < tokens.extra_stride_bytes // SCALE_BYTES
                given = tokens.extra + (token - tokens.first) * tokens.extra_stride_bytes
                scales = tl.load(row_pointers(given, group, SCALE_BYTES, False), live & scaled)
            elif FORMAT == MAKE_MXFP8:
                values, scales = quantise_mxfp8(widen(values, DTYPE), FP8_UNIT)
                scaled = group < groups
            elif FORMAT >= MAKE_NVFP4:
                values, scales = quantise_nvfp4(widen(values, DTYPE), FORMAT - MAKE_NVFP4, FP8_UNIT)
                scaled = group < groups
                column = tile * (TILE_COLUMNS // 2) + tl.arange(0, TILE_COLUMNS // 2)[None, :]
                inside = column < row_length((hidden + 1) // 2, ALIGNED)
            else:
                values, scales = quantise(widen(values, DTYPE), FORMAT == MAKE_FP8_UE8M0, FP8_UNIT)
                scaled = group < groups
                if FORMAT == MAKE_FP8_UE8M0:
                    scales = tl.where(scaled, scales >> 23, 0).to(tl.int8)
                    scaled = group < (groups + 3) // 4 * 4
        slot = 0
        while slot < tokens.fan_out:
            # All addresses are loaded before any store, which the compiler must assume could change them.
            rows, scale_rows = (), ()
            for step in tl.static_range(UNROLL):
                rows += (tl.load(targets + token * SLOTS + slot + step, live, other=0),)
                if FORMAT != PLAIN:
                    scale_rows += (tl.load(scale_targets + token * SLOTS + slot + step, live, other=0),)
            for step in tl.static_range(UNROLL):
                target = row_pointers(rows[step], column, OUT_BYTES, ALIGNED)
                tl.store(target, values, (rows[step] != 0) & inside, cache_modifier=CACHE)
                if FORMAT != PLAIN:
                    scale_row = row_pointers(scale_rows[step], group, SCALE_BYTES, False)
                    tl.store(scale_row, scales, (scale_rows[step] != 0) & scaled)
            slot += UNROLL
        piece += TILE_ROWS


@triton.jit
def _load_part(source: tl.tensor, mask: tl.tensor, EVICT_FIRST: tl.constexpr) -> tl.tensor:
    """With EVICT_FIRST, rows that have been read make room for the next ones in L2.

    Otherwise they push out what was there, which must be written back first. That is a third of a small combine's
    traffic. A large one is 3% faster without.
    """
    if EVICT_FIRST:
        part = tl.load(source, mask, other=0, eviction_policy="evict_first")
    else:
        part = tl.load(source, mask, other=0, cache_modifier=".cg")
    return part


@triton.jit
def sum_rows(
    tokens: Tokens,
    sources: tl.tensor,
    factors: tl.tensor,
    DTYPE: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    EVICT_FIRST: tl.constexpr,
) -> None:
    """Sum each of this block's tokens from its sources in FP32, add its bias, and round once."""
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    hidden = row_length(tokens.hidden, ALIGNED)
    token_pieces = (hidden + TILE_COLUMNS - 1) // TILE_COLUMNS
    first, piece, end = _block_pieces(tokens, tl.program_id(0), token_pieces)
    while piece < end:
        token, tile, live = _tile_pieces(first, piece, end, token_pieces, TILE_ROWS)
        out = tokens.address + (token - tokens.first) * tokens.stride_bytes
        column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = column < hidden
        total = tl.full((TILE_ROWS, TILE_COLUMNS), 0.0, tl.float32)
        slot = 0
        while slot < tokens.fan_out:
            # All loads are issued before the first is used, so that they are in flight together.
            rows, parts = (), ()
            for step in tl.static_range(UNROLL):
                rows += (tl.load(sources + token * SLOTS + slot + step, live, other=0),)
            for step in tl.static_range(UNROLL):
                source = row_pointers(rows[step], column, BYTES, ALIGNED)
                parts += (_load_part(source, (rows[step] != 0) & inside, EVICT_FIRST),)
            for step in tl.static_range(UNROLL):
                part = widen(parts[step], DTYPE)
                if WEIGHTED:
                    factor = tl.load(factors + token * SLOTS + slot + step, live, other=0)
                    part *= factor.to(tl.float32, bitcast=True)
                total += part
            slot += UNROLL
        if tokens.extra != 0:
            bias = tokens.extra + (token - tokens.first) * tokens.extra_stride_bytes
            total += widen(tl.load(row_pointers(bias, column, BYTES, ALIGNED), live & inside, other=0), DTYPE)
        tl.store(row_pointers(out, column, BYTES, ALIGNED), narrow(total, DTYPE), live & inside)
        piece += TILE_ROWS
