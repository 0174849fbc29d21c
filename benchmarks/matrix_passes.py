"""The time of one solver pass in tasks, with and without routing."""

import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from benchmarks.generated_logs import ensure_log
from benchmarks.process_runner import print_table

_PARTITION_COUNTS = (2, 8, 32)
_REPETITIONS = 5


def measure_routed_passes() -> None:
    """Time both kinds of pass on two cores, with the partitions that a larger cluster would have."""
    from popbias_spark import start_spark
    from popbias_spark.analysis.event_scan import scan_events
    from popbias_spark.analysis.ingest import ingest_events
    from popbias_spark.analysis.routed_passes import RoutedPass
    from popbias_spark.config.audit_settings import AuditSettings
    from popbias_spark.execution.engine_factory import create_engine
    from popbias_spark.execution.local_engine import LocalEngine
    from popbias_spark.kernels.id_normalization import IdRules
    from popbias_spark.kernels.products import compute_gram_product

    engine = create_engine(start_spark({"spark.master": "local[2]"}))
    table = pq.read_table(ensure_log("square")).rename_columns(["user", "item"])
    settings = AuditSettings.from_options({"block_rows": len(table) // max(_PARTITION_COUNTS)})
    rows = []
    with ExitStack() as scope:
        matrix = ingest_events(scan_events(LocalEngine().parallelize([table]), IdRules(), scope), settings, scope)
        assert matrix
        local_blocks = matrix.binary_blocks.collect()
        columns = np.random.default_rng(0).standard_normal((len(matrix.catalogue), 8), np.float32)
        for partition_count in _PARTITION_COUNTS:
            groups = [local_blocks[start::partition_count] for start in range(partition_count)]
            blocks = engine.parallelize(groups).flat_map(iter).persist(scope)
            broadcast_pass = partial(blocks.aggregate, compute_gram_product, columns, state_bytes=columns.nbytes)
            routed_pass = partial(RoutedPass(blocks, len(columns), scope).sum_products, compute_gram_product, columns)
            rows.append([partition_count, time_warm_calls(broadcast_pass), time_warm_calls(routed_pass)])
    title = f"One pass over {matrix.catalogue.n_edges:,} edges on {len(columns):,} items"
    print_table(title, ["partitions", "broadcast, s", "routed, s"], rows)


def time_warm_calls(function: Callable[[], object]) -> float:
    """Return the median seconds of `function`, after a first call."""
    function()
    return median(timeit.repeat(function, number=1, repeat=_REPETITIONS))
