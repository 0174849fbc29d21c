"""Exact butterfly (4-cycle) counts, computed per tile of the item Gram matrix.

Item i belongs to stripe i mod S, and a tile is a pair of stripes. The two items of a butterfly lie in exactly one
tile, so tile counts are additive, and a tile needs only the edges of its two stripes.

Within a tile, a user is processed by enumerating either the pairs of their items (a *light* user) or the users who
share an item with them (a *heavy* user), whichever is cheaper. A crawler therefore costs one scan of the tile, not
the square of the item count.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from popbias_spark.kernels.block import Block, compute_offsets, select_index_dtype
from popbias_spark.kernels.block_rows import take_block_rows
from popbias_spark.kernels.jit import compile_kernel, prefetch

# Rows are short and accessed randomly, so their first _PREFETCH_LINES cache lines are prefetched _LOOKAHEAD rows early.
_LOOKAHEAD = 16
_PREFETCH_LINES = 4


@dataclass(frozen=True)
class Stripe:
    """The edges of one block in one stripe: each user's edge count, and the items renumbered from 0."""

    lengths: np.ndarray
    items: np.ndarray

    @classmethod
    def from_block(cls, block: Block, item_count: int) -> "Stripe":
        """Convert a `block` with indices below `item_count` to arrays of the narrowest dtypes."""
        lengths = block.degrees
        length_dtype = np.min_scalar_type(lengths.max(initial=0))
        return cls(lengths.astype(length_dtype), block.items.astype(select_index_dtype(item_count), copy=False))


# One block's part of a tile: one stripe for a diagonal tile, otherwise two stripes over the same users.
TileShard = tuple[Stripe, ...]


def list_tiles(stripe_count: int) -> list[tuple[int, ...]]:
    """List the stripe indices of each tile. The larger off-diagonal tiles come first, so the last tasks are short."""
    off_diagonal = [(a, b) for a in range(stripe_count) for b in range(a)]
    diagonal = [(a,) for a in range(stripe_count)]
    return [*off_diagonal, *diagonal]


def split_into_tiles(block: Block, stripe_count: int, shared_item_count: int) -> Iterator[tuple[int, TileShard]]:
    """Yield (tile index, shard) for each tile in which `block` can contribute to a butterfly.

    Args:
        block: A block with sorted rows, whose items are indexed by descending popularity.
        stripe_count: Number of stripes.
        shared_item_count: Number of items with more than one user. The other items are in no butterfly.
    """
    if stripe_count == 1:
        yield 0, (Stripe(block.degrees, block.items),)
        return
    # Row u of stripe s is row s · n_users + u of this block.
    indptr = np.zeros(stripe_count * block.n_users + 1, np.int32)
    local_items = np.empty(len(block.items), np.uint32)
    _stack_stripes(block.indptr, block.items, np.uint32(stripe_count), shared_item_count, indptr, local_items)
    stacked_stripes = Block(block.number, indptr, local_items)
    lengths = stacked_stripes.degrees.reshape(stripe_count, block.n_users)
    stripe_width = shared_item_count // stripe_count + 1
    for tile_index, stripe_indices in enumerate(list_tiles(stripe_count)):
        a = stripe_indices[0]
        b = stripe_indices[-1]
        users = np.flatnonzero(lengths[a] > 1 if a == b else (lengths[a] > 0) & (lengths[b] > 0))
        if len(users):
            stripes = (take_block_rows(stacked_stripes, index * block.n_users + users) for index in stripe_indices)
            yield tile_index, tuple(Stripe.from_block(stripe, stripe_width) for stripe in stripes)


@compile_kernel
def _stack_stripes(
    indptr: np.ndarray,
    items: np.ndarray,
    stripe_count: np.uint32,
    shared_item_count: int,
    stacked_indptr: np.ndarray,
    local_items: np.ndarray,
) -> None:
    """Write the CSR rows of each stripe in turn to the zeroed `stacked_indptr` and to `local_items`."""
    user_count = len(indptr) - 1
    cursors = np.zeros(np.intp(stripe_count) + 1, np.intp)
    for item in items:
        cursors[item % stripe_count + 1] += item < shared_item_count
    for stripe in range(stripe_count):
        cursors[stripe + 1] += cursors[stripe]
    for user in range(user_count):
        for item in items[indptr[user] : indptr[user + 1]]:
            if item < shared_item_count:
                local_items[np.uintp(cursors[item % stripe_count])] = item // stripe_count
                cursors[item % stripe_count] += 1
        for stripe in range(stripe_count):
            stacked_indptr[np.intp(stripe) * user_count + user + 1] = cursors[stripe]


class _StripeMatrix(NamedTuple):
    """One stripe over all blocks. `compute_offsets` limits it to under 2³¹ edges, so no kernel sum overflows."""

    indptr: np.ndarray
    items: np.ndarray
    column_offsets: np.ndarray

    @classmethod
    def from_stripes(cls, stripes: Sequence[Stripe]) -> "_StripeMatrix":
        """Concatenate the rows of `stripes`."""
        indptr = compute_offsets(np.concatenate([stripe.lengths for stripe in stripes]))
        items = np.concatenate([stripe.items for stripe in stripes], dtype=np.uint32)
        return cls(indptr, items, _compute_column_offsets(items, int(items.max()) + 1))

    def transpose(self, user_order: np.ndarray) -> np.ndarray:
        """Return the CSC row indices: the users of each item, ordered as in `user_order`."""
        users = np.empty(len(self.items), np.uint32)
        _transpose_csr(self.indptr, self.items, self.column_offsets[:-1].copy(), user_order, users)
        return users


class Tile:
    """A pair of stripes a and b, which are identical on the diagonal. Counting is thread-safe.

    Large arrays are allocated outside the kernels: NumPy requests huge pages, without which random writes are slow.
    """

    def __init__(self, shards: Sequence[TileShard]) -> None:
        matrices = [_StripeMatrix.from_stripes(stripes) for stripes in zip(*shards, strict=True)]
        self._a = matrices[0]
        self._b = matrices[-1]
        self._is_diagonal = len(matrices) == 1
        self._is_heavy = _find_heavy_users(*self._a, *self._b, self._is_diagonal)
        self._transpose_lock = threading.Lock()
        self._transposed: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def count_butterflies(self, task_index: int = 0, task_count: int = 1) -> int:
        """Count the butterflies assigned to task `task_index` of `task_count`. The defaults count all of them."""
        light_count = self._count_light_butterflies(task_index, task_count)
        if not self._is_heavy.any():
            return light_count
        user_order, a_users, b_users = self._transpose_once()
        arrays = (*self._a, a_users, *self._b, b_users, user_order)
        counts_by_user = _count_by_user_pairs(*arrays, self._is_heavy, self._is_diagonal, task_index, task_count)
        return light_count + sum(counts_by_user.tolist())

    def _transpose_once(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the users, light ones first, and the CSC row indices of both stripes in that order.

        They are built late, in the memory that the shards and the count of the light users have released.
        """
        with self._transpose_lock:
            if self._transposed is None:
                user_order = np.argsort(self._is_heavy, kind="stable")
                a_users = self._a.transpose(user_order)
                b_users = a_users if self._is_diagonal else self._b.transpose(user_order)
                self._transposed = (user_order, a_users, b_users)
            return self._transposed

    def _count_light_butterflies(self, task_index: int, task_count: int) -> int:
        a = self._a
        b = self._b
        # No buffer space is allocated for the items of other tasks, or for items with one user.
        user_counts = np.diff(a.column_offsets)
        is_assigned = (np.arange(len(user_counts)) % task_count == task_index) & (user_counts > 1)
        slot_offsets = compute_offsets(user_counts * is_assigned)
        row_ranges = np.zeros(2 * (int(slot_offsets[-1]) + _LOOKAHEAD + 1), np.uint32)
        counts_by_item = _count_by_item_pairs(
            a.indptr,
            a.items,
            slot_offsets,
            b.indptr,
            b.items,
            len(b.column_offsets),
            self._is_heavy,
            self._is_diagonal,
            row_ranges,
        )
        # Python integers cannot overflow.
        return sum(counts_by_item[counts_by_item > 0].tolist())


@compile_kernel
def _compute_column_offsets(items: np.ndarray, width: int) -> np.ndarray:
    """Return the CSC column offsets of a matrix with `width` columns."""
    offsets = np.zeros(width + 1, np.int32)
    for item in items:
        offsets[np.int64(item) + 1] += 1
    for item in range(1, len(offsets)):
        offsets[item] += offsets[item - 1]
    return offsets


@compile_kernel
def _transpose_csr(
    indptr: np.ndarray, items: np.ndarray, cursors: np.ndarray, user_order: np.ndarray, users: np.ndarray
) -> None:
    """Write the CSC row indices to `users`. `cursors` starts as the column offsets, and is overwritten."""
    last_edge = len(items) - 1
    for user in user_order:
        for edge in range(indptr[user], indptr[user + 1]):
            prefetch(cursors, items[min(edge + 2 * _LOOKAHEAD, last_edge)])
            prefetch(users, cursors[items[min(edge + _LOOKAHEAD, last_edge)]])
            users[cursors[items[edge]]] = user
            cursors[items[edge]] += 1


@compile_kernel
def _find_heavy_users(
    a_indptr: np.ndarray,
    a_items: np.ndarray,
    a_offsets: np.ndarray,
    b_indptr: np.ndarray,
    b_items: np.ndarray,
    b_offsets: np.ndarray,
    is_diagonal: bool,
) -> np.ndarray:
    """Return a mask of the users who are cheaper to count by user pairs than by item pairs."""
    is_heavy = np.zeros(len(a_indptr) - 1, np.bool_)
    saved_steps = 0
    for user in range(len(is_heavy)):
        item_pair_count = np.int64(a_indptr[user + 1] - a_indptr[user]) * (b_indptr[user + 1] - b_indptr[user])
        if item_pair_count > 256:
            neighbour_count = 0
            for item in a_items[a_indptr[user] : a_indptr[user + 1]]:
                neighbour_count += a_offsets[np.int64(item) + 1] - a_offsets[item]
            for item in b_items[b_indptr[user] : b_indptr[user + 1]]:
                neighbour_count += b_offsets[np.int64(item) + 1] - b_offsets[item]
            is_heavy[user] = item_pair_count > neighbour_count
            saved_steps += max(int(item_pair_count) - neighbour_count, 0) >> is_diagonal
    # Counting by user pairs requires transposing the tile, which costs more than a small saving.
    if saved_steps < 8 * len(a_items):
        is_heavy[:] = False
    return is_heavy


@compile_kernel
def _count_by_item_pairs(
    a_indptr: np.ndarray,
    a_items: np.ndarray,
    slot_offsets: np.ndarray,
    b_indptr: np.ndarray,
    b_items: np.ndarray,
    b_width: int,
    is_heavy: np.ndarray,
    is_diagonal: bool,
    row_ranges: np.ndarray,
) -> np.ndarray:
    """Return, for each item of stripe a, the number of its butterflies with two light users.

    `row_ranges` is a zeroed scratch buffer with one slot per user of each item, starting at `slot_offsets[item]`. A
    slot holds the start and stop offsets of that user's row in stripe b.
    """
    # Items without slots all write to one dummy slot, which is faster than an unpredictable branch.
    dummy_slot = slot_offsets[-1] + _LOOKAHEAD
    cursors = slot_offsets[:-1].copy()
    for item in range(len(cursors)):
        if slot_offsets[item] == slot_offsets[item + 1]:
            cursors[item] = dummy_slot
    last_edge = len(a_items) - 1
    for user in range(len(is_heavy)):
        if not is_heavy[user]:
            for edge in range(a_indptr[user], a_indptr[user + 1]):
                prefetch(row_ranges, 2 * np.intp(cursors[a_items[min(edge + 2 * _LOOKAHEAD, last_edge)]]))
                slot = cursors[a_items[edge]]
                cursors[a_items[edge]] = slot + (slot != dummy_slot)
                row_ranges[np.uintp(2 * np.intp(slot))] = b_indptr[user]
                row_ranges[np.uintp(2 * np.intp(slot) + 1)] = edge if is_diagonal else b_indptr[user + 1]
    counts_by_item = np.zeros(len(cursors), np.int64)
    # A counter below `floor` was written for an earlier item and is treated as zero, so counters are never reset.
    counters = np.zeros(b_width, np.int32)
    wedge_counts = np.zeros(b_width, np.int32)
    items_per_line = 64 // b_items.itemsize
    for item in range(len(cursors)):
        slots = range(slot_offsets[item], min(cursors[item], slot_offsets[item + 1]))
        floor = slot_offsets[item]
        butterfly_count = np.int64(0)
        step_count = np.int64(0)
        other_item_count = item if is_diagonal else b_width
        for slot in slots:
            step_count += np.int64(row_ranges[2 * slot + 1]) - np.int64(row_ranges[2 * slot])
        # With more steps than other items, it is faster to count the wedges first and then scan all the counts.
        is_dense = step_count > other_item_count
        for slot in slots:
            prefetch_start = np.intp(row_ranges[2 * (slot + _LOOKAHEAD)])
            prefetch_stop = np.intp(row_ranges[2 * (slot + _LOOKAHEAD) + 1])
            for line in range(_PREFETCH_LINES):
                prefetch(b_items, min(prefetch_start + line * items_per_line, prefetch_stop))
            positions = range(np.uint64(row_ranges[2 * slot]), np.uint64(row_ranges[2 * slot + 1]))
            if is_dense:
                for position in positions:
                    wedge_counts[b_items[position]] += 1
                continue
            for position in positions:
                other_item = b_items[position]
                counter = max(counters[other_item], floor)
                butterfly_count += counter - floor
                counters[other_item] = counter + 1
        for index in range(np.uint64(other_item_count * is_dense)):
            butterfly_count += np.int64(wedge_counts[index]) * (wedge_counts[index] - 1) >> 1
            wedge_counts[index] = 0
        counts_by_item[item] = butterfly_count
    return counts_by_item


@register_jitable(inline="always")
def _prefetch_columns(
    items: np.ndarray, edge: int, offsets: np.ndarray, cursors: np.ndarray, users: np.ndarray
) -> None:
    """Prefetch the column bounds for `edge` + 2·_LOOKAHEAD, and the column's users for `edge` + _LOOKAHEAD."""
    far_item = items[min(edge + 2 * _LOOKAHEAD, len(items) - 1)]
    near_item = items[min(edge + _LOOKAHEAD, len(items) - 1)]
    prefetch(offsets, far_item)
    prefetch(cursors, far_item)
    prefetch(users, offsets[near_item])
    prefetch(users, cursors[near_item])


@compile_kernel
def _count_by_user_pairs(
    a_indptr: np.ndarray,
    a_items: np.ndarray,
    a_offsets: np.ndarray,
    a_users: np.ndarray,
    b_indptr: np.ndarray,
    b_items: np.ndarray,
    b_offsets: np.ndarray,
    b_users: np.ndarray,
    user_order: np.ndarray,
    is_heavy: np.ndarray,
    is_diagonal: bool,
    task_index: int,
    task_count: int,
) -> np.ndarray:
    """Count each heavy user's butterflies with the preceding users in `user_order`, which lists light users first."""
    a_cursors = a_offsets[:-1].copy()
    b_cursors = b_offsets[:-1].copy()
    counters: np.ndarray = np.zeros(len(is_heavy), np.int32)
    counts_by_user = np.zeros(is_heavy.sum(), np.int64)
    floor = 0
    output_index = 0
    for user in user_order:
        a_row = a_items[a_indptr[user] : a_indptr[user + 1]]
        b_row = b_items[b_indptr[user] : b_indptr[user if is_diagonal else user + 1]]
        if is_heavy[user] and user % task_count == task_index:
            same_stripe_count = 0
            cross_stripe_count = 0
            for edge in range(a_indptr[user], a_indptr[user + 1]):
                _prefetch_columns(a_items, edge, a_offsets, a_cursors, a_users)
                item = a_items[edge]
                for other_user in a_users[a_offsets[item] : a_cursors[item]]:
                    counter = max(counters[other_user], floor)
                    same_stripe_count += counter - floor
                    counters[other_user] = counter + 1
            for edge in range(b_indptr[user], b_indptr[user] + len(b_row)):
                _prefetch_columns(b_items, edge, b_offsets, b_cursors, b_users)
                item = b_items[edge]
                for other_user in b_users[b_offsets[item] : b_cursors[item]]:
                    cross_stripe_count += max(counters[other_user] - floor, 0)
            counts_by_user[output_index] = same_stripe_count if is_diagonal else cross_stripe_count
            floor += len(a_row)
            output_index += 1
        for item in a_row:
            a_cursors[item] += 1
        for item in b_row:
            b_cursors[item] += 1
    return counts_by_user
