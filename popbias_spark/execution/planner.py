"""Decide how an audit runs: which reader, where its blocks are stored, and how its slices are scheduled.

This is the only module that reads an engine's capability flags. `plan_execution` makes the decisions for a whole
audit. The functions after it apply a plan, or make one decision for a single pass.
"""

import os
from dataclasses import dataclass, replace
from typing import Literal

from popbias_spark.config.solver_settings import SolverSettings
from popbias_spark.execution.engine import MAX_COLLECT_BYTES, MAX_PARALLELIZE_BYTES, Engine, PartitionedCollection, T
from popbias_spark.execution.local_engine import LocalEngine
from popbias_spark.execution.matrix_cost import MatrixSize
from popbias_spark.spark.available_memory import get_machine_memory_bytes

Location = Literal["driver", "executors"]

# Up to this row count, the overhead of an audit's roughly 40 Spark jobs exceeds its computation on any core count.
DEFAULT_WHOLE_ROWS = 4_000_000
# The driver's threads share one butterfly tile, whose edges have 31-bit indices.
MAX_SHARED_TILE_EDGES = 2_000_000_000
# With more audits than this on the driver's threads, GIL contention costs more than starting Spark's workers.
MAX_AUDITS_IN_THREADS = 32
# The peak memory of an audit on the driver is twice the encoded events, plus this many bytes per row.
_DRIVER_BYTES_PER_ROW = 16
# The fraction of machine memory for that peak. The remainder is for the JVM, the solver and each thread's block.
_DRIVER_MEMORY_FRACTION = 0.4
# The fraction of the driver's free memory for an audit of collected blocks. Its threads' accumulators may use as much
# as half of the remainder.
_FREE_MEMORY_FRACTION = 0.5
# The peak memory of an audit inside one task, which processes all its blocks at once.
_TASK_BYTES_PER_ROW = 60
# A batch of snapshots is stored after about this many rows of work per core.
_BATCH_ROWS_PER_CORE = 30_000_000
# The threads to use in a cluster's driver, whose container has few cores.
_CLUSTER_DRIVER_CORES = 2


@dataclass(frozen=True)
class InputSize:
    """The size of the rows to audit.

    Attributes:
        row_count: The number of rows.
        nbytes: Their size after dictionary encoding.
        largest_partition_bytes: The size of the largest Spark partition, or 0 before the scan.
        audit_count: The number of slices and periods to audit from these rows. 0 is one audit of all rows.
        arrow_readable: Whether the Arrow reader supports the source.
    """

    row_count: int
    nbytes: int
    largest_partition_bytes: int = 0
    audit_count: int = 0
    arrow_readable: bool = False


@dataclass(frozen=True)
class DriverResources:
    """The CPU count and the memory of the machine or container that runs the driver."""

    cpu_count: int
    memory_bytes: int

    @classmethod
    def detect(cls) -> "DriverResources":
        """Return the resources of this process's machine or container."""
        return cls(os.cpu_count() or 1, get_machine_memory_bytes())


@dataclass(frozen=True)
class ExecutionPlan:
    """How one audit runs.

    Attributes:
        reader: The reader that scans the source.
        scan_location: Where it runs. The Spark reader always runs on the executors.
        block_location: Where the blocks of the full snapshot are packed. `choose_matrix_engine` may move them later.
        slice_location: Where the slices and periods that fit in one task run concurrently.
        max_task_rows: The largest slice or period that runs in one task. Larger ones run in sequence, on all cores.
        max_batch_rows: The rows of work after which a backfill stores a batch of snapshots.
        driver_cores: The thread count for work on the driver.
        driver_task_bytes: The memory of each of those threads.
    """

    reader: Literal["spark", "arrow"]
    scan_location: Location
    block_location: Location
    slice_location: Location
    max_task_rows: int
    max_batch_rows: int
    driver_cores: int
    driver_task_bytes: int

    def __str__(self) -> str:
        slices = f"slices of up to {self.max_task_rows:,} rows: concurrently on the {self.slice_location}"
        return (
            f"reader: {self.reader}, on the {self.scan_location}; blocks: on the {self.block_location};"
            f" {slices if self.max_task_rows else 'slices: in sequence'}"
        )


def plan_execution(engine: Engine, size: InputSize, settings: SolverSettings, driver: DriverResources) -> ExecutionPlan:
    """Plan an audit. This is a pure function of its arguments.

    Args:
        engine: The engine that holds the rows, or that would read them. Only its capabilities are used.
        size: The size of the input.
        settings: Provides `whole_rows`, which overrides the row limits, and `solver`. MLlib always runs on Spark.
        driver: The driver's resources.

    Returns:
        The plan.
    """
    has_enough_cores = engine.shares_driver or (engine.has_client and engine.cores <= driver.cpu_count)
    on_driver = engine.in_process or _fits_on_driver(size, settings, driver, has_enough_cores)
    driver_cores = engine.cores if has_enough_cores else _CLUSTER_DRIVER_CORES

    # Rows that several audits share may have to move to Spark's workers, which `parallelize` limits.
    is_movable = size.nbytes <= MAX_PARALLELIZE_BYTES
    can_scan_on_driver = size.arrow_readable and (not size.audit_count or (is_movable and engine.shares_driver))
    has_few_audits = size.audit_count <= MAX_AUDITS_IN_THREADS
    if engine.in_process:
        slices_on_driver = has_few_audits or not is_movable or engine.host is None
    else:
        slices_on_driver = has_few_audits and is_movable and on_driver and engine.shares_driver

    task_capacity_rows = engine.task_bytes // _TASK_BYTES_PER_ROW
    max_task_rows = min(DEFAULT_WHOLE_ROWS, task_capacity_rows) if settings.whole_rows is None else settings.whole_rows
    # The local engine cannot spill a batch to disk.
    batch_rows_per_core = min(_BATCH_ROWS_PER_CORE, task_capacity_rows) if engine.in_process else _BATCH_ROWS_PER_CORE
    return ExecutionPlan(
        reader="arrow" if size.arrow_readable else "spark",
        scan_location="driver" if engine.in_process or (can_scan_on_driver and on_driver) else "executors",
        block_location="driver" if on_driver else "executors",
        slice_location="driver" if slices_on_driver else "executors",
        max_task_rows=0 if settings.solver == "mllib" else max_task_rows,
        max_batch_rows=engine.cores * batch_rows_per_core,
        driver_cores=driver_cores,
        driver_task_bytes=driver.memory_bytes // (4 * driver_cores),
    )


def _fits_on_driver(size: InputSize, settings: SolverSettings, driver: DriverResources, has_enough_cores: bool) -> bool:
    if settings.solver == "mllib" or size.largest_partition_bytes > MAX_COLLECT_BYTES:
        return False
    if settings.whole_rows is not None:
        return size.row_count <= settings.whole_rows
    if not has_enough_cores:
        return size.row_count <= DEFAULT_WHOLE_ROWS and size.nbytes <= MAX_COLLECT_BYTES // 4
    peak_bytes = 2 * size.nbytes + _DRIVER_BYTES_PER_ROW * size.row_count
    return peak_bytes <= _DRIVER_MEMORY_FRACTION * driver.memory_bytes and size.row_count <= MAX_SHARED_TILE_EDGES


def choose_matrix_engine(engine: Engine, plan: ExecutionPlan, settings: SolverSettings, size: MatrixSize) -> Engine:
    """Choose the engine that audits a matrix, once `engine` has packed its blocks and its size is known.

    Args:
        engine: The engine that holds the blocks.
        plan: The plan under which they were packed.
        settings: Provides `k` and `driver_memory_gib`. With `whole_rows` or MLlib, the blocks stay on `engine`.
        size: The size of the matrix.

    Returns:
        An engine on the driver's threads if that is faster and the audit fits in their memory, and otherwise `engine`.
    """
    if engine.in_process or settings.whole_rows is not None or settings.solver == "mllib":
        return engine
    is_faster = size.estimate_driver_seconds(plan.driver_cores) < size.estimate_executor_seconds(engine.cores)
    if not is_faster or size.edge_count > MAX_SHARED_TILE_EDGES:
        return engine
    free_bytes = engine.measure_free_driver_bytes()
    if settings.driver_memory_gib:
        free_bytes = min(free_bytes, int(settings.driver_memory_gib * 2**30))
    if size.estimate_driver_bytes(settings.k) > _FREE_MEMORY_FRACTION * free_bytes:
        return engine
    return create_driver_engine(engine, replace(plan, driver_task_bytes=free_bytes // (4 * plan.driver_cores)))


def create_driver_engine(spark_engine: Engine, plan: ExecutionPlan) -> Engine:
    """Create the engine that runs `plan` in the threads of the driver of `spark_engine`."""
    return LocalEngine(plan.driver_cores, plan.driver_task_bytes, host=spark_engine)


def collect_to_driver(collection: PartitionedCollection[T], plan: ExecutionPlan) -> PartitionedCollection[T]:
    """Move `collection` to the driver's threads, unless it is already there."""
    if collection.engine.in_process:
        return collection
    return create_driver_engine(collection.engine, plan).parallelize(collection.collect_in_batches())


def distribute_to_executors(collection: PartitionedCollection[T]) -> PartitionedCollection[T]:
    """Move `collection` from the driver's threads to its Spark's executors. Any other collection is unchanged."""
    return move_to_engine(collection, collection.engine.host or collection.engine)


def move_to_engine(collection: PartitionedCollection[T], engine: Engine) -> PartitionedCollection[T]:
    """Move `collection` to `engine` from the driver's threads, or from another Connect session. Others are unchanged.

    Connect sessions cannot read each other's data, so that move passes through the client.
    """
    sessions = [getattr(owner, "spark", None) for owner in (collection.engine, engine)]
    if collection.engine.host or sessions[0] is not sessions[1]:
        return engine.parallelize(collection.collect_in_batches())
    return collection


def should_collect_join_input(block_engine: Engine, input_bytes: int) -> bool:
    """Return whether `input_bytes` on Spark should move to the blocks for a join, rather than the blocks to Spark."""
    return input_bytes <= min(block_engine.task_bytes // 4, MAX_COLLECT_BYTES)


def is_embedded(engine: Engine) -> bool:
    """Return whether tasks run on the driver's machine, and so share its files and its kernel cache."""
    return engine.shares_driver


def has_shared_memory(engine: Engine) -> bool:
    """Return whether tasks use the driver's arrays directly, so that no input or result is copied."""
    return engine.in_process


def can_route_passes(engine: Engine) -> bool:
    """Return whether a pass can pair persisted partitions with their rows of a vector block, without a shuffle."""
    return engine.pairs_in_place


def can_cache_in_files(engine: Engine) -> bool:
    """Return whether tasks are Spark's workers, and may write unencrypted files to its scratch directories."""
    return not engine.in_process and not engine.encrypts_scratch_files


def choose_driver_thread_count(engine: Engine, cluster_limit: int = _CLUSTER_DRIVER_CORES) -> int:
    """Return the thread count for a computation on the driver: the engine's cores, or at most `cluster_limit`."""
    return engine.cores if engine.shares_driver else min(cluster_limit, os.cpu_count() or 1)
