"""The second step of ingest: partition the rows by user, and pack each partition into a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from popbias_spark.errors import create_source_changed_error
from popbias_spark.kernels.block import Block, compute_offsets, pack_block, select_index_dtype, take_optional
from popbias_spark.kernels.dictionary_encoding import encode_dictionary
from popbias_spark.kernels.event_chunks import EventChunk
from popbias_spark.kernels.id_hashing import assign_block_numbers, hash_ids
from popbias_spark.kernels.jit import PREFETCH_DISTANCE, compile_kernel, prefetch


@dataclass(frozen=True)
class BlockShard:
    """The rows of one chunk that belong to one block. `users` indexes `user_ids`; `items` indexes the ItemIndex."""

    user_ids: pa.Array
    users: np.ndarray
    items: np.ndarray
    values: np.ndarray | None
    weights: np.ndarray | None


@dataclass(frozen=True)
class ItemIndex:
    """All item ids, sorted by hash. Unlike Arrow's hash table, it is built once and not for every chunk.

    Attributes:
        ids: The distinct ids.
        keys: Their hashes, which are uniformly distributed.
        bucket_offsets: For each value of the hashes' leading bits, the index of the first key that is not smaller.
        bucket_shift: The number of other bits.
    """

    ids: pa.Array
    keys: np.ndarray
    bucket_offsets: np.ndarray
    bucket_shift: int

    @classmethod
    def from_ids(cls, ids: pa.Array) -> "ItemIndex":
        """Build the index from distinct ids that are already sorted by `hash_ids`."""
        keys = hash_ids(ids)
        bucket_bits = max(1, len(keys).bit_length() - 1)
        bucket_shift = 64 - bucket_bits
        bucket_sizes = np.bincount((keys >> np.uint64(bucket_shift)).view(np.int64), minlength=2**bucket_bits)
        return cls(ids, keys, compute_offsets(bucket_sizes), bucket_shift)

    def find_indices(self, ids: pa.Array) -> np.ndarray:
        """Return the index of each of `ids`.

        Raises:
            InputError: An id is not in the index, which means that the source changed between two reads.
        """
        keys = hash_ids(ids)
        indices = self.bucket_offsets.take((keys >> np.uint64(self.bucket_shift)).view(np.int64))
        _advance_indices(self.keys, keys, indices)
        indices = indices.astype(select_index_dtype(len(self.ids)))
        if self.ids.take(indices).equals(ids):
            return indices
        # There is a hash collision or an unknown id.
        exact_indices = pc.index_in(ids, self.ids)
        if exact_indices.null_count:
            raise create_source_changed_error()
        return exact_indices.to_numpy().astype(indices.dtype)


@compile_kernel
def _advance_indices(sorted_keys: np.ndarray, keys: np.ndarray, indices: np.ndarray) -> None:
    """Advance each of `indices` to the first of `sorted_keys` that is not below its key, or else to the last one."""
    last_index = len(sorted_keys) - 1
    for row in range(len(keys)):
        prefetch(sorted_keys, np.intp(indices[min(row + PREFETCH_DISTANCE, len(keys) - 1)]))
        index = min(indices[row], last_index)
        while index < last_index and sorted_keys[index] < keys[row]:
            index += 1
        indices[row] = index


def group_indices(labels: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Return, for each label from 0 to `group_count` − 1, the ascending indices at which it occurs in `labels`."""
    # NumPy's stable sort is a radix sort for 8-bit and 16-bit integers.
    order = np.argsort(labels.astype(np.min_scalar_type(group_count)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(labels, minlength=group_count))[:-1])


def split_chunk_by_block(chunk: EventChunk, item_index: ItemIndex, n_blocks: int) -> Iterator[tuple[int, BlockShard]]:
    """Yield (block number, shard) for each block with rows in `chunk`, which must have no missing ids."""
    item_index_by_code = item_index.find_indices(chunk.items.ids)
    block_by_user_code = assign_block_numbers(chunk.users.ids, n_blocks)
    user_offsets, user_order, slot_by_user_code = _sort_users_by_block(block_by_user_code, n_blocks)
    row_offsets, row_order, users, items = _sort_rows_by_block(
        chunk.users.codes.astype(np.uint32),
        chunk.items.codes.astype(np.uint32),
        slot_by_user_code,
        item_index_by_code.astype(np.uint32),
        n_blocks,
    )
    for block_number in np.flatnonzero(np.diff(row_offsets)).tolist():
        user_codes = user_order[user_offsets[block_number] : user_offsets[block_number + 1]]
        rows = slice(row_offsets[block_number], row_offsets[block_number + 1])
        shard = BlockShard(
            chunk.users.ids.take(user_codes),
            users[rows].astype(select_index_dtype(len(user_codes))),
            items[rows].astype(item_index_by_code.dtype),
            take_optional(chunk.values, row_order[rows]),
            take_optional(chunk.weights, row_order[rows]),
        )
        yield block_number, shard


@compile_kernel
def _sort_users_by_block(block_numbers: np.ndarray, n_blocks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run a stable counting sort of the users.

    Returns:
        The offset of each block in the sorted order, that order, and each user's slot: the block number in the high 32
        bits, and the index within that block's users in the low 32 bits.
    """
    offsets = np.zeros(n_blocks + 1, np.int64)
    slots = np.empty(len(block_numbers), np.int64)
    for user, block_number in enumerate(block_numbers):
        slots[user] = np.int64(block_number) << 32 | offsets[block_number + 1]
        offsets[block_number + 1] += 1
    for block_number in range(n_blocks):
        offsets[block_number + 1] += offsets[block_number]
    order = np.empty(len(slots), np.uint32)
    for user, slot in enumerate(slots):
        order[offsets[slot >> 32] + (slot & 0xFFFFFFFF)] = user
    return offsets, order, slots


@compile_kernel
def _sort_rows_by_block(
    user_codes: np.ndarray, item_codes: np.ndarray, user_slots: np.ndarray, item_indices: np.ndarray, n_blocks: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Run a stable counting sort of the rows, by the block in their user's slot.

    Returns:
        The offset of each block in the sorted order, that order, and the user index and item index of each sorted row.
    """
    row_count = len(user_codes)
    offsets = np.zeros(n_blocks + 1, np.int64)
    slots = np.empty(row_count, np.int64)
    for row in range(row_count):
        prefetch(user_slots, np.intp(user_codes[min(row + PREFETCH_DISTANCE, row_count - 1)]))
        slots[row] = user_slots[user_codes[row]]
        offsets[(slots[row] >> 32) + 1] += 1
    for block_number in range(n_blocks):
        offsets[block_number + 1] += offsets[block_number]
    cursors = offsets.copy()
    order = np.empty(row_count, np.uint32)
    users = np.empty(row_count, np.uint32)
    items = np.empty(row_count, np.uint32)
    for row, slot in enumerate(slots):
        position = np.uintp(cursors[slot >> 32])
        cursors[slot >> 32] += 1
        order[position] = row
        users[position] = slot & 0xFFFFFFFF
        items[position] = item_indices[item_codes[row]]
    return offsets, order, users, items


def index_shard_users(shards: Sequence[BlockShard]) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct user ids of `shards`, sorted by hash, and the index in them of each concatenated row."""
    user_ids, user_codes = encode_dictionary(pa.concat_arrays([shard.user_ids for shard in shards]))
    user_order = np.argsort(hash_ids(user_ids))
    row_by_code = np.empty(len(user_order), np.int32)
    row_by_code[user_order] = np.arange(len(user_order))
    shard_boundaries = np.cumsum([len(shard.user_ids) for shard in shards])[:-1]
    row_maps = np.split(row_by_code[user_codes], shard_boundaries)
    rows = np.concatenate([row_map[shard.users] for row_map, shard in zip(row_maps, shards, strict=True)])
    return user_ids.take(user_order), rows


def assemble_block(number: int, shards: Sequence[BlockShard], keep_user_ids: bool) -> Block:
    """Pack `shards` into block `number`. Users are sorted by hash, so the input order does not affect the result."""
    user_ids, rows = index_shard_users(shards)
    items = np.concatenate([shard.items for shard in shards])
    values = _concatenate_optional([shard.values for shard in shards])
    weights = _concatenate_optional([shard.weights for shard in shards])
    block = pack_block(number, rows, items, len(user_ids), values, weights)
    return replace(block, user_ids=user_ids) if keep_user_ids else block


def _concatenate_optional(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present_arrays = [array for array in arrays if array is not None]
    return np.concatenate(present_arrays) if present_arrays else None
