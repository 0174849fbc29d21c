"""Products of a sparse block Y with tall, skinny dense matrices."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from popbias_spark.kernels.block import Block
from popbias_spark.kernels.jit import (
    PREFETCH_DISTANCE,
    SIMD_WIDTH,
    add_scaled_vector,
    compile_kernel,
    create_zero_vector,
    load_vector,
    prefetch,
    store_vector,
)

if TYPE_CHECKING:
    from popbias_spark.kernels.thinning import ThinnedBlock

_CACHE_LINE_BYTES = 64


def _allocate_aligned_zeros(row_count: int, width: int, dtype: np.dtype) -> np.ndarray:
    """Allocate zeros, with `width` rounded up to a multiple of SIMD_WIDTH.

    The array is aligned to a cache line, since a row that straddles two lines causes two cache misses.
    """
    padded_width = -(-width // SIMD_WIDTH) * SIMD_WIDTH
    memory = np.zeros(row_count * padded_width * dtype.itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray((row_count, padded_width), dtype, memory, -memory.ctypes.data % _CACHE_LINE_BYTES)


def _build_interleaved_buffer(columns: np.ndarray) -> np.ndarray:
    """Return a buffer of shape (rows, vectors, 2, SIMD_WIDTH): each input vector, then its zeroed output vector.

    One cache miss then loads both the input and the output.
    """
    vector_count = -(-columns.shape[1] // SIMD_WIDTH)
    buffer = _allocate_aligned_zeros(len(columns), 2 * SIMD_WIDTH * vector_count, columns.dtype)
    buffer = buffer.reshape(len(columns), vector_count, 2, SIMD_WIDTH)
    for index in range(vector_count):
        vector_columns = columns[:, index * SIMD_WIDTH : (index + 1) * SIMD_WIDTH]
        buffer[:, index, 0, : vector_columns.shape[1]] = vector_columns
    return buffer


def _extract_output(buffer: np.ndarray, width: int) -> np.ndarray:
    """Copy the first `width` output columns from an interleaved buffer."""
    # A contiguous array is serialized without another copy.
    output = np.empty((len(buffer), width), buffer.dtype)
    for index in range(buffer.shape[1]):
        vector_columns = output[:, index * SIMD_WIDTH : (index + 1) * SIMD_WIDTH]
        vector_columns[:] = buffer[:, index, 1, : vector_columns.shape[1]]
    return output


def pad_columns(columns: np.ndarray) -> np.ndarray:
    """Return `columns` C-contiguous, cache-line aligned and zero-padded to a multiple of SIMD_WIDTH columns.

    An array in that layout is not copied, so pad an array once before passing it to several kernel calls.
    """
    is_aligned = columns.ctypes.data % _CACHE_LINE_BYTES == 0
    if columns.flags.c_contiguous and columns.shape[1] % SIMD_WIDTH == 0 and is_aligned:
        return columns
    padded = _allocate_aligned_zeros(len(columns), columns.shape[1], columns.dtype)
    padded[:, : columns.shape[1]] = columns
    return padded


def compute_gram_product(blocks: Iterable[Block], columns: np.ndarray) -> np.ndarray:
    """Return Σ YᵀY · `columns` over `blocks`, in the dtype of `columns`, which has one row per item."""
    buffer = _build_interleaved_buffer(columns)
    stride = 2 * SIMD_WIDTH * buffer.shape[1]
    for block in blocks:
        _accumulate_gram_product(block.indptr, block.items, block.values, buffer.ravel(), stride)
    return _extract_output(buffer, columns.shape[1])


def project_block(block: Block, columns: np.ndarray) -> np.ndarray:
    """Return Y · `columns`, with one row per user of `block`."""
    source = pad_columns(columns)
    output = _allocate_aligned_zeros(block.n_users, source.shape[1], source.dtype)
    _project_rows(block.indptr, block.items, block.values, source.ravel(), output.ravel(), source.shape[1])
    return output[:, : columns.shape[1]]


def compute_masked_gram_product(blocks: Iterable["ThinnedBlock"], columns: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return a Gram product in which column c uses only the edges whose level has `masks[level, c]` = 1."""
    buffer = _build_interleaved_buffer(columns)
    masks = pad_columns(masks.astype(columns.dtype))
    # For each level, the number of columns up to the last one that uses its edges.
    active_widths = np.max(np.arange(1, masks.shape[1] + 1) * (masks != 0), axis=1)
    for block in blocks:
        _accumulate_masked_gram_product(
            block.indptr, block.items, block.values, block.levels, masks, active_widths, buffer.ravel()
        )
    return _extract_output(buffer, columns.shape[1])


@compile_kernel
def _accumulate_gram_product(
    indptr: np.ndarray, items: np.ndarray, weights: np.ndarray | None, buffer: np.ndarray, stride: int
) -> None:
    """Add YᵀY · input to the output of a flattened interleaved buffer with `stride` elements per item."""
    last_edge = len(items) - 1
    for user in range(len(indptr) - 1):
        edges = range(np.uintp(indptr[user]), np.uintp(indptr[user + 1]))
        for column in range(0, stride, 2 * SIMD_WIDTH):
            projection = create_zero_vector(buffer)
            for edge in edges:
                prefetch_item = items[min(int(np.intp(edge)) + PREFETCH_DISTANCE, last_edge)]
                prefetch_offset = np.intp(prefetch_item) * stride + column
                prefetch(buffer, prefetch_offset)
                if buffer.itemsize == 8:  # float64 input and output vectors occupy one cache line each
                    prefetch(buffer, prefetch_offset + SIMD_WIDTH)
                weight = 1 if weights is None else weights[edge]
                input_offset = np.intp(items[edge]) * stride + column
                projection = add_scaled_vector(projection, load_vector(buffer, input_offset), weight)
            for edge in edges:
                output_offset = np.intp(items[edge]) * stride + column + SIMD_WIDTH
                weight = 1 if weights is None else weights[edge]
                total = add_scaled_vector(load_vector(buffer, output_offset), projection, weight)
                store_vector(buffer, output_offset, total)


@compile_kernel
def _project_rows(
    indptr: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray | None,
    source: np.ndarray,
    output: np.ndarray,
    width: int,
) -> None:
    """Write Y · `source` to `output`. Both are flattened, with `width` elements per row."""
    last_edge = len(items) - 1
    for user in range(len(indptr) - 1):
        for column in range(0, width, SIMD_WIDTH):
            projection = create_zero_vector(source)
            for edge in range(np.uintp(indptr[user]), np.uintp(indptr[user + 1])):
                prefetch_item = items[min(int(np.intp(edge)) + PREFETCH_DISTANCE, last_edge)]
                prefetch(source, np.intp(prefetch_item) * width + column)
                weight = 1 if weights is None else weights[edge]
                input_offset = np.intp(items[edge]) * width + column
                projection = add_scaled_vector(projection, load_vector(source, input_offset), weight)
            store_vector(output, user * width + column, projection)


@compile_kernel
def _accumulate_masked_gram_product(
    indptr: np.ndarray,
    items: np.ndarray,
    weights: np.ndarray | None,
    levels: np.ndarray,
    masks: np.ndarray,
    active_widths: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Add one block's masked Gram product to the output of a flattened interleaved buffer."""
    # A user's edges are summed by level, so the masks are applied once per user instead of once per edge.
    n_levels, width = masks.shape
    level_sums = np.empty(n_levels * width, buffer.dtype)
    projection = np.empty(width, buffer.dtype)
    last_edge = len(items) - 1
    for user in range(len(indptr) - 1):
        level_sums[:] = 0
        for edge in range(indptr[user], indptr[user + 1]):
            prefetch_edge = min(edge + PREFETCH_DISTANCE // 4, last_edge)
            for column in range(0, active_widths[levels[prefetch_edge]], SIMD_WIDTH):
                prefetch(buffer, 2 * (np.intp(items[prefetch_edge]) * width + column))
            item_offset = np.intp(items[edge]) * width
            level_offset = np.intp(levels[edge]) * width
            weight = 1 if weights is None else weights[edge]
            for column in range(0, active_widths[levels[edge]], SIMD_WIDTH):
                level_sum = load_vector(level_sums, level_offset + column)
                input_vector = load_vector(buffer, 2 * (item_offset + column))
                store_vector(level_sums, level_offset + column, add_scaled_vector(level_sum, input_vector, weight))
        projection[:] = 0
        for level in range(n_levels):
            for column in range(width):
                projection[column] += masks[level, column] * level_sums[np.uintp(level * width + column)]
        for level in range(n_levels):
            for column in range(width):
                level_sums[np.uintp(level * width + column)] = masks[level, column] * projection[column]
        for edge in range(indptr[user], indptr[user + 1]):
            item_offset = np.intp(items[edge]) * width
            level_offset = np.intp(levels[edge]) * width
            weight = 1 if weights is None else weights[edge]
            for column in range(0, active_widths[levels[edge]], SIMD_WIDTH):
                output_offset = 2 * (item_offset + column) + SIMD_WIDTH
                output_vector = load_vector(buffer, output_offset)
                masked_projection = load_vector(level_sums, level_offset + column)
                store_vector(buffer, output_offset, add_scaled_vector(output_vector, masked_projection, weight))


def build_vector_buffer(vectors: np.ndarray) -> np.ndarray:
    """Return records with the shape of `vectors`: each element as `input`, beside a zeroed float64 `output`."""
    buffer = np.zeros(vectors.shape, [("input", vectors.dtype), ("output", np.float64)])
    buffer["input"] = vectors
    return buffer


@compile_kernel
def accumulate_gram_vector_product(indptr: np.ndarray, items: np.ndarray, buffer: np.ndarray) -> None:
    """Add YᵀY · input to the output of one vector from `build_vector_buffer`, for Y in CSR form."""
    last_edge = len(items) - 1
    for user in range(len(indptr) - 1):
        edges = range(np.uintp(indptr[user]), np.uintp(indptr[user + 1]))
        score = 0.0
        for edge in edges:
            prefetch(buffer, np.intp(items[min(int(np.intp(edge)) + PREFETCH_DISTANCE, last_edge)]))
            score += buffer[items[edge]]["input"]
        for edge in edges:
            buffer[items[edge]]["output"] += score
