"""Matrix passes. A pass reads every block once, and sums the blocks' products with a few dense columns."""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from popbias_spark.analysis.routed_passes import BlockProduct, RoutedPass
from popbias_spark.execution.engine import Aggregator, Engine, PartitionedCollection
from popbias_spark.execution.planner import can_cache_in_files, can_route_passes, has_shared_memory
from popbias_spark.kernels.block import Block
from popbias_spark.kernels.jit import SIMD_WIDTH
from popbias_spark.kernels.products import compute_gram_product
from popbias_spark.maths.solver import Operator

# The maximum size of the array that one pass sends to, or receives from, one task.
MAX_PASS_BYTES = 2**28
# Below this total, collecting a float32 result from every partition is cheaper than a routed pass's two extra stages.
MIN_ROUTED_BYTES = 2**22
# A routed task loads its entire partition. A partition with more edges references most rows anyway, so it is streamed.
_MAX_ROUTED_PARTITION_EDGES = 32_000_000
# Streaming a partition with fewer edges from the JVM in every pass costs less than the jobs that manage its file.
MIN_FILE_CACHE_EDGES = 1_000_000
# The input columns, the accumulator interleaved with them, and the returned result.
_ARRAY_COPIES_PER_TASK = 3

# (columns, *additional arguments of the block product) -> the sum of the products.
MatrixPass = Callable[..., np.ndarray]


def build_matrix_pass(
    blocks: PartitionedCollection[Any],
    product: BlockProduct,
    size: int,
    edge_count: int,
    scope: ExitStack,
    persist: bool = False,
) -> MatrixPass:
    """Build a reusable pass that sums `product` over the partitions, with routing if that is cheaper than a broadcast.

    Args:
        blocks: The blocks of the matrix.
        product: The function to apply to each partition.
        size: Number of columns in the matrix.
        edge_count: Number of edges in all blocks.
        scope: Data that the pass persists is released when this scope exits.
        persist: Whether `blocks` still needs to be persisted.
    """
    should_route = (
        can_route_passes(blocks.engine)
        and blocks.partition_count > 2
        and blocks.partition_count * size * 4 * SIMD_WIDTH > MIN_ROUTED_BYTES
        and edge_count <= blocks.partition_count * _MAX_ROUTED_PARTITION_EDGES
    )
    if should_route:
        # RoutedPass persists a renumbered copy of the blocks.
        return partial(RoutedPass(blocks, size, scope).sum_products, product)

    def get_persisted_blocks() -> PartitionedCollection[Any]:
        return blocks.persist(scope, nbytes=4 * edge_count) if persist else blocks

    if edge_count >= MIN_FILE_CACHE_EDGES * blocks.partition_count and can_cache_in_files(blocks.engine):
        file_cache = blocks.engine.create_file_cache(blocks, scope, get_persisted_blocks)
        return partial(_run_broadcast_pass, file_cache, product)
    if has_shared_memory(blocks.engine):
        return partial(_run_threaded_pass, get_persisted_blocks(), product)
    return partial(_run_broadcast_pass, get_persisted_blocks(), product)


def _run_broadcast_pass(blocks: Aggregator, product: BlockProduct, columns: np.ndarray, *arguments: Any) -> np.ndarray:
    """Run a pass in which every task receives and returns all rows of `columns`."""
    return blocks.aggregate(product, columns, *arguments, state_bytes=columns.nbytes, combine=operator.iadd)


def _run_threaded_pass(
    blocks: PartitionedCollection[Any], product: BlockProduct, columns: np.ndarray, *arguments: Any
) -> np.ndarray:
    """Run a broadcast pass on as many threads as fit in memory, since each has a separate accumulator."""
    engine = blocks.engine
    max_thread_count = engine.cores * engine.task_bytes // (_ARRAY_COPIES_PER_TASK * columns.nbytes + 1)
    return _run_broadcast_pass(blocks.coalesce(max(1, max_thread_count)), product, columns, *arguments)


def build_gram_operator(
    blocks: PartitionedCollection[Block], size: int, edge_count: int, scope: ExitStack, persist: bool = False
) -> Operator:
    """Build the operator columns -> YᵀY · columns. The parameters are those of `build_matrix_pass`."""
    matrix_pass = build_matrix_pass(blocks, compute_gram_product, size, edge_count, scope, persist)
    return partial(apply_by_panel, blocks.engine, matrix_pass)


def split_column_panels(engine: Engine, columns: np.ndarray, row_count: int) -> list[slice]:
    """Split `columns` into ranges (panels) that each fit in MAX_PASS_BYTES with `row_count` rows.

    A panel has at least one column, or SIMD_WIDTH columns on an in-process engine, even if that exceeds the limit.
    """
    max_width = max(1, MAX_PASS_BYTES // (row_count * columns.itemsize))
    panel_width = max_width // SIMD_WIDTH * SIMD_WIDTH
    if panel_width == 0:
        # A panel narrower than a SIMD vector saves no arithmetic, but a JVM must hold the input and the result.
        panel_width = SIMD_WIDTH if has_shared_memory(engine) else max_width
    return [slice(start, start + panel_width) for start in range(0, columns.shape[1], panel_width)]


def apply_by_panel(
    engine: Engine, matrix_pass: MatrixPass, columns: np.ndarray, *aligned_arrays: np.ndarray
) -> np.ndarray:
    """Run `matrix_pass` on each panel of `columns`, and concatenate the results.

    Each of `aligned_arrays` has as many columns as `columns`, and is split into the same panels.
    """
    panels = split_column_panels(engine, columns, len(columns))
    arrays = (columns, *aligned_arrays)
    products = [matrix_pass(*(array[:, panel] for array in arrays)) for panel in panels]
    return products[0] if len(products) == 1 else np.hstack(products)
