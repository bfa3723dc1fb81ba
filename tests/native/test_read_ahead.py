"""What a large scatter prefetches. No result depends on it, so no other test would notice a wrong address."""

from unittest import mock

import pytest

from ep.ranks import Ranks

ADDRESS, STRIDE_BYTES, HIDDEN = 1 << 40, 20_000, 7168


@pytest.fixture(scope="module")
def rank():
    with Ranks(1, "cpu") as ranks:
        yield ranks


def prefetched(group, first, count, blocks, ahead):
    """The block, token and last byte of each prefetch."""
    import triton.language as tl

    from ep.kernels import launch, rows

    seen = []

    def note(address):
        seen.append(
            (int(tl.program_id(0).handle.data.item()), *divmod(int(address.handle.data.max()) - ADDRESS, STRIDE_BYTES))
        )

    tokens = rows.Tokens(ADDRESS, STRIDE_BYTES, 0, 0, first, first + count, HIDDEN, 8, 1, 1, ahead=ahead, burst=512)
    kernel = launch.Variant(rows.read_ahead, None, 1, None, DTYPE=tl.bfloat16, FORMAT=rows.PLAIN.value)
    with mock.patch.object(rows, "_prefetch", note):
        kernel.bind(blocks, tokens)()
    return seen


@pytest.mark.parametrize(("first", "count", "blocks", "ahead"), [(0, 601, 601, 4), (300, 520, 520, 3), (7, 5, 132, 1)])
def test_each_token_is_read_once_and_no_later_than_by_its_own_block(rank, first, count, blocks, ahead):
    (seen,) = rank.run(prefetched, first, count, blocks, ahead)
    assert [token for _, token, _ in seen] == list(range(count))
    assert all(block <= token and last_byte == 2 * HIDDEN - 1 for block, token, last_byte in seen)
