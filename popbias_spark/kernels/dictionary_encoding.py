"""Dictionary encoding of an Arrow array, with fast paths for dense integers, strings and encoded input."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from popbias_spark.kernels.jit import compile_kernel, count_set_bits
from popbias_spark.kernels.string_encoding import encode_strings

# While the value range is at most this multiple of the row count, a bitmap is several times faster than hashing.
_MAX_RANGE_PER_ROW = 64
_WORD_BITS = 64


def encode_dictionary(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values of `column`, including null, and each row's index into them.

    A `column` that is already encoded must have a dictionary of distinct strings.
    """
    if pa.types.is_dictionary(column.type):
        # A filter leaves unused entries in the dictionary.
        used_indices, codes = encode_dictionary(column.indices.cast(pa.int64()))
        return column.dictionary.take(used_indices).cast(pa.large_string()), codes
    if column.type in (pa.string(), pa.large_string()) and len(column):
        encoding = encode_strings(column)
        if encoding:
            return encoding
    if column.type == pa.int64() and len(column) and not column.null_count:
        integers = column.to_numpy()
        minimum = int(integers.min())
        range_size = int(integers.max()) - minimum + 1
        if range_size <= _MAX_RANGE_PER_ROW * len(integers):
            return _encode_with_bitmap(integers, minimum, range_size)
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def _encode_with_bitmap(integers: np.ndarray, minimum: int, range_size: int) -> tuple[pa.Array, np.ndarray]:
    bitmap = np.zeros(range_size // _WORD_BITS + 1, np.uint64)
    ranks = np.empty(len(bitmap), np.int32)
    distinct_integers = np.empty(min(len(integers), range_size), np.int64)
    codes = np.empty(len(integers), np.int32)
    distinct_count = _rank_integers(integers, minimum, bitmap, ranks, distinct_integers, codes)
    # pa.array would import pandas.
    value_buffer = pa.py_buffer(distinct_integers[:distinct_count].copy())
    return pa.Array.from_buffers(pa.int64(), distinct_count, [None, value_buffer]), codes


@compile_kernel
def _rank_integers(
    integers: np.ndarray,
    minimum: int,
    bitmap: np.ndarray,
    ranks: np.ndarray,
    distinct_integers: np.ndarray,
    codes: np.ndarray,
) -> int:
    """Write the sorted `distinct_integers` and each row's index into them to `codes`, and return their count.

    `bitmap` has a zeroed bit for each value from `minimum`, and `ranks` receives the set bits before each word. Both
    together take 1.5 bits per value, so they stay in the CPU cache where a lookup table would not.
    """
    one = np.uint64(1)
    word_bits = np.uint64(_WORD_BITS)
    for integer in integers:
        offset = np.uint64(integer - minimum)
        bitmap[offset // word_bits] |= one << (offset % word_bits)
    distinct_count = 0
    for index in range(len(bitmap)):
        ranks[index] = distinct_count
        word = bitmap[index]
        while word:
            distinct_integers[distinct_count] = minimum + _WORD_BITS * index + count_set_bits((word - one) & ~word)
            distinct_count += 1
            word &= word - one
    for row in range(len(integers)):
        offset = np.uint64(integers[row] - minimum)
        lower_bits = bitmap[offset // word_bits] & ((one << (offset % word_bits)) - one)
        codes[row] = ranks[offset // word_bits] + count_set_bits(lower_bits)
    return distinct_count
