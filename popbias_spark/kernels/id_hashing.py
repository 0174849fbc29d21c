"""64-bit hashes of ids. They partition and order ids but never replace them, so collisions do not affect results."""

import numpy as np
import pyarrow as pa

from popbias_spark.kernels.jit import compile_kernel
from popbias_spark.kernels.string_encoding import get_string_buffers


def hash_ids(ids: pa.Array) -> np.ndarray:
    """Return a uint64 hash per id. 17850 and "17850" hash equally, so the layout is the same in every file format."""
    if pa.types.is_integer(ids.type):
        return apply_splitmix64(ids.to_numpy().astype(np.uint64))
    return apply_splitmix64(_hash_strings(*get_string_buffers(ids)))


@compile_kernel
def apply_splitmix64(keys: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finaliser to each uint64 in `keys`, in place, and return `keys`."""
    for index, key in enumerate(keys):
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys[index] = key ^ (key >> np.uint64(31))
    return keys


def assign_block_numbers(user_ids: pa.Array, n_blocks: int) -> np.ndarray:
    """Map each id to a block number below `n_blocks`, by the high 32 bits of its hash."""
    return (((hash_ids(user_ids) >> 32) * n_blocks) >> 32).astype(np.int32)


@compile_kernel
def _hash_strings(offsets: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Return the value of each canonical decimal integer, and the FNV-1a hash of any other string."""
    keys = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(keys)):
        start = offsets[row]
        stop = offsets[row + 1]
        is_negative = stop - start > 1 and text[start] == ord("-")
        first_digit = start + is_negative
        is_integer = 0 < stop - first_digit <= 20 and (text[first_digit] != ord("0") or stop - start == 1)
        magnitude = np.uint64(0)
        fnv_hash = np.uint64(0xCBF29CE484222325)
        for position in range(start, stop):
            fnv_hash = (fnv_hash ^ np.uint64(text[position])) * np.uint64(0x100000001B3)
            if is_integer and position >= first_digit:
                is_integer = ord("0") <= text[position] <= ord("9")
                magnitude = magnitude * np.uint64(10) + np.uint64(text[position] - ord("0"))
        integer = np.uint64(0) - magnitude if is_negative else magnitude
        keys[row] = integer if is_integer else fnv_hash
    return keys
