"""The alignment cos θ₁ under a null model that preserves every degree and has no group structure."""

from collections.abc import Iterable
from contextlib import ExitStack
from math import sqrt

import numpy as np
from scipy.special import stdtrit

from popbias_spark.analysis.block_matrix import BlockMatrix
from popbias_spark.analysis.gram_operator import build_matrix_pass
from popbias_spark.execution.local_engine import LocalEngine
from popbias_spark.kernels.block_rows import stack_blocks
from popbias_spark.kernels.curveball import ShuffledBlock, generate_block_shuffles
from popbias_spark.kernels.products import accumulate_gram_vector_product, build_vector_buffer
from popbias_spark.maths.degrees import DegreeHistogram
from popbias_spark.maths.quadrature import SpectralMeasure, compute_spectral_measures
from popbias_spark.maths.saturation import compute_null_model_shifts
from popbias_spark.schema.log_report import ShuffledBaselineMetrics

_BURN_IN_SWEEPS = 4
# Later samples need fewer sweeps, since each starts from a matrix that is already shuffled.
_SWEEPS_BETWEEN_SAMPLES = 2
# The shuffles of a large log barely differ, so their number is this budget over the edge count, clipped to the range.
_SHUFFLED_EDGE_BUDGET = 4_000_000
_SHUFFLE_COUNT_RANGE = (3, 10)
# A log with at most this many edges is shuffled as one block on the driver, since job overhead would dominate.
_MAX_DRIVER_EDGES = 200_000
# Trades within a block preserve that block's item popularity, which biases the result if blocks have few users.
# Such a log is shuffled on the driver up to a higher limit.
_SMALL_BLOCK_USERS = 1000
_MAX_DRIVER_EDGES_FOR_SMALL_BLOCKS = 4_000_000
# The error of a cosine is about the square of this tolerance.
_TOLERANCE = 3e-4


def compute_shuffled_baseline(matrix: BlockMatrix, seed: int) -> ShuffledBaselineMetrics:
    """Compute cos θ₁ for Curveball shuffles of `matrix`, with one job per Lanczos step, or one job for a small log."""
    catalogue = matrix.catalogue
    n_items = len(catalogue)
    edge_count = catalogue.n_edges
    shuffle_count = int(np.clip(_SHUFFLED_EDGE_BUDGET // edge_count, *_SHUFFLE_COUNT_RANGE))
    sweep_counts = [_BURN_IN_SWEEPS, *[_SWEEPS_BETWEEN_SAMPLES] * (shuffle_count - 1)]
    blocks = matrix.binary_blocks
    has_small_blocks = matrix.user_counts_by_block.mean() < _SMALL_BLOCK_USERS
    if edge_count <= (_MAX_DRIVER_EDGES_FOR_SMALL_BLOCKS if has_small_blocks else _MAX_DRIVER_EDGES):
        blocks = LocalEngine().parallelize([stack_blocks(blocks.collect())])
    with ExitStack() as scope:
        shuffled_blocks = blocks.flat_map(lambda block: generate_block_shuffles(block, n_items, sweep_counts, seed))
        operator = build_matrix_pass(
            shuffled_blocks, _multiply_shuffles, n_items, shuffle_count * edge_count, scope, persist=True
        )
        initial_vectors = np.tile(catalogue.popularity.astype(np.float32), (shuffle_count, 1)).T
        measures = compute_spectral_measures(operator, initial_vectors, _TOLERANCE)
    shifts = compute_null_model_shifts(matrix.user_degrees, DegreeHistogram.from_degrees(catalogue.popularity))
    return _summarize_shuffles(measures, shifts)


def _multiply_shuffles(blocks: Iterable[ShuffledBlock], columns: np.ndarray) -> np.ndarray:
    """Multiply column i of `columns` by the Gram matrix of shuffle i."""
    buffer = build_vector_buffer(columns.T)
    for block in blocks:
        accumulate_gram_vector_product(block.indptr, block.items, buffer[block.shuffle_index])
    return buffer["output"].astype(columns.dtype).T


def _summarize_shuffles(measures: list[SpectralMeasure], null_model_shifts: list[float]) -> ShuffledBaselineMetrics:
    """Return the mean cosine, with Student's 95% prediction interval widened to cover the other null models."""
    cosines = np.array([measure.alignment for measure in measures])
    shuffle_count = len(measures)
    mean = float(cosines.mean())
    standard_deviation = float(cosines.std(ddof=1))
    converged = all(measure.has_converged(_TOLERANCE) for measure in measures)
    if converged:
        t_quantile = float(stdtrit(shuffle_count - 1, 0.975))
        margin = t_quantile * standard_deviation * sqrt(1 + 1 / shuffle_count) + _TOLERANCE**2
    else:
        margin = 1.0
    return ShuffledBaselineMetrics(
        cos_theta_1_shuffled=mean,
        cos_theta_1_shuffled_sd=standard_deviation,
        cos_theta_1_shuffled_low=max(mean + min(0, *null_model_shifts) - margin, 0.0),
        cos_theta_1_shuffled_high=min(mean + max(0, *null_model_shifts) + margin, 1.0),
        shuffles=shuffle_count,
        shuffles_converged=converged,
    )
