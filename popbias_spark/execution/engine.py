"""The interface between the analysis and its execution back end: partitioned collections and broadcast values.

A task is a pure function of its partition. It may be retried, run in another process, or run concurrently with other
tasks in this process, so it must not mutate its inputs.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import numpy as np

from popbias_spark.maths.solver import compute_descending_eigh
from popbias_spark.spark.available_memory import measure_free_memory_bytes

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame

    from popbias_spark.kernels.block import Block

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
T_co = TypeVar("T_co", covariant=True)

# The most that the driver or one reducer receives at once: half of the default spark.driver.maxResultSize.
MAX_COLLECT_BYTES = 2**29
# The most that `parallelize` can safely send per value: Spark limits a serialized task to 128 MB.
MAX_PARALLELIZE_BYTES = 120 * 10**6
# Above this total size, executors combine the partial results of `aggregate` before the driver receives them.
_TREE_AGGREGATE_THRESHOLD_BYTES = 2**25


class Broadcast(Protocol[T_co]):
    """A read-only value that is available to every task."""

    @property
    def value(self) -> T_co:
        """The broadcast value."""


class Aggregator(Protocol):
    """Partitioned values that support at least `PartitionedCollection.aggregate`."""

    def aggregate(
        self, task: Callable[..., U], *arguments: Any, state_bytes: int = ..., combine: Callable[[U, U], U] = ...
    ) -> U:
        """Compute a partial result per partition, and combine them."""


class Engine(ABC):
    """An execution back end, which creates partitioned collections and runs tasks on them."""

    # The capability flags, `shares_driver` included, are read only by the planner.
    # Whether tasks are threads of this process, so that their inputs and results are never copied.
    in_process = False
    # Whether `PartitionedCollection.zip_partitions` works on persisted partitions without a shuffle.
    pairs_in_place = False
    # Whether this process is a Connect client with its own machine, not a driver in a Spark-allocated container.
    has_client = False
    # For a local engine that runs inside a Spark driver, the engine of that Spark session.
    host: "Engine | None" = None

    @property
    @abstractmethod
    def cores(self) -> int:
        """The number of tasks that run concurrently."""

    @property
    @abstractmethod
    def task_bytes(self) -> int:
        """The memory available to the Python process of one task, in bytes."""

    @property
    @abstractmethod
    def shares_driver(self) -> bool:
        """Whether tasks run on the driver's cores, so that moving their work to the driver loses no parallelism."""

    @property
    def encrypts_scratch_files(self) -> bool:
        """Whether spark.io.encryption.enabled is set."""
        return False

    @abstractmethod
    def read_arrow_tables(self, frame: "DataFrame") -> "PartitionedCollection[pa.Table]":
        """Read the rows of `frame` as a few large Arrow tables per partition."""

    @abstractmethod
    def parallelize(self, values: Sequence[T]) -> "PartitionedCollection[T]":
        """Create a collection with one partition for each element of `values`."""

    @abstractmethod
    def broadcast(self, value: T, scope: ExitStack) -> Broadcast[T]:
        """Make `value` readable by tasks, through the returned handle, until `scope` closes."""

    def create_file_cache(
        self,
        source: "PartitionedCollection[T]",
        scope: ExitStack,
        get_fallback: "Callable[[], PartitionedCollection[T]]",
    ) -> Aggregator:
        """Create an `ExecutorFileCache` with these arguments.

        Raises:
            NotImplementedError: The engine is not backed by Spark.
        """
        raise NotImplementedError

    def measure_free_driver_bytes(self) -> int:
        """Return how much more memory this Python process can allocate."""
        return measure_free_memory_bytes()

    def factorise_array(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return σ² in descending order, and the right singular vectors as columns, of the small matrix `rows`."""
        return compute_descending_eigh(rows.T @ rows)

    def compute_mllib_svd(
        self, blocks: "PartitionedCollection[Block]", shape: tuple[int, int], count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run MLlib's `computeSVD` on a binary matrix.

        Args:
            blocks: The matrix, as row blocks.
            shape: Its row count and column count.
            count: The number of singular values to compute.

        Returns:
            σ² in descending order, and the right singular vectors as columns.

        Raises:
            NotImplementedError: The engine is not backed by classic Spark.
        """
        raise NotImplementedError


class PartitionedCollection(ABC, Generic[T]):
    """A partitioned collection of Python values, like an RDD. Transformations may be evaluated lazily."""

    engine: Engine

    @property
    @abstractmethod
    def partition_count(self) -> int:
        """The number of partitions."""

    @abstractmethod
    def map_partitions(self, task: Callable[[int, Iterable[T]], Iterable[U]]) -> "PartitionedCollection[U]":
        """Replace the values of each partition with `task(partition_index, values)`."""

    @abstractmethod
    def partition_by(self: "PartitionedCollection[tuple[int, U]]", partition_count: int) -> "PartitionedCollection[U]":
        """Shuffle (key, value) pairs so that partition k holds the values with key k, in unspecified order.

        Every key must be in `range(partition_count)`.
        """

    @abstractmethod
    def coalesce(self, partition_count: int) -> "PartitionedCollection[T]":
        """Merge partitions into at most `partition_count`, without splitting any."""

    @abstractmethod
    def union(self, *others: "PartitionedCollection[T]") -> "PartitionedCollection[T]":
        """Concatenate the partitions of this collection and those of `others`, in order."""

    @abstractmethod
    def persist(self, scope: ExitStack, eager: bool = False, nbytes: int = 0) -> "PartitionedCollection[T]":
        """Cache the values, so that they are computed once.

        Args:
            scope: The cache is released when this closes.
            eager: Fill the cache before returning, so that the caller can release upstream caches immediately.
            nbytes: The expected size of the values, if known, from which an engine may choose where to store them.

        Returns:
            The cached collection.
        """

    @abstractmethod
    def collect(self) -> list[T]:
        """Return all values in partition order. Their total size must be under `MAX_COLLECT_BYTES`."""

    @abstractmethod
    def collect_in_batches(self) -> list[T]:
        """Return all values in partition order. Only each single partition must be under `MAX_COLLECT_BYTES`."""

    def zip_partitions(self, other: "PartitionedCollection[U]") -> "PartitionedCollection[tuple[T, U]]":
        """Pair the value of each partition with the value of the same partition of `other`.

        Every partition of both collections must hold exactly one value.
        """

        def add_keys(collection: PartitionedCollection, side: int) -> PartitionedCollection:
            return collection.map_partitions(lambda index, values: [(index, {side: value}) for value in values])

        def build_pair(_: int, tagged_values: list[dict]) -> list[tuple[T, U]]:
            value_by_side = tagged_values[0] | tagged_values[1]
            return [(value_by_side[0], value_by_side[1])]

        return add_keys(self, 0).union(add_keys(other, 1)).map_groups(self.partition_count, build_pair)

    def map(self, function: Callable[[T], U]) -> "PartitionedCollection[U]":
        """Apply `function` to each value."""
        return self.map_partitions(lambda _, values: map(function, values))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> "PartitionedCollection[U]":
        """Apply `function` to each value, and flatten the results within each partition."""
        return self.map_partitions(lambda _, values: (result for value in values for result in function(value)))

    def map_groups(
        self: "PartitionedCollection[tuple[int, U]]",
        partition_count: int,
        function: Callable[[int, list[U]], Iterable[V]],
    ) -> "PartitionedCollection[V]":
        """Group (key, value) pairs by key, and transform each group.

        Args:
            partition_count: The number of output partitions. Every key must be in `range(partition_count)`.
            function: Called with a key and its values, for each key that has at least one value.

        Returns:
            A collection whose partition k holds the results for key k.
        """

        def map_group(key: int, values: Iterable[U]) -> Iterable[V]:
            group = list(values)
            return function(key, group) if group else []

        return self.partition_by(partition_count).map_partitions(map_group)

    def aggregate(
        self,
        task: Callable[..., U],
        *arguments: Any,
        state_bytes: int = 1,
        combine: Callable[[U, U], U] = operator.add,
    ) -> U:
        """Compute a partial result per partition and combine them, in one job.

        Partial results are combined in partition order, so floating-point sums are reproducible.

        Args:
            task: Called as `task(partition, *arguments)` on each partition.
            *arguments: Values that are broadcast to the tasks.
            state_bytes: The size of one partial result. If their total is too large for the driver, executors first
                combine them in a tree.
            combine: Merges two partial results.

        Returns:
            The combined result.
        """
        with ExitStack() as scope:
            broadcast_arguments = self.engine.broadcast(arguments, scope)
            fan_in = max(2, MAX_COLLECT_BYTES // state_bytes)
            max_driver_states = self._get_max_driver_states(state_bytes)

            def merge_states(index: int, states: list[tuple[int, U]]) -> Iterator[tuple[int, U]]:
                yield index, reduce(combine, (state for _, state in sorted(states, key=lambda pair: pair[0])))

            states = self.map_partitions(
                lambda index, partition: [(index, task(partition, *broadcast_arguments.value))]
            )
            while states.partition_count > max_driver_states:
                keyed_states = states.map(lambda pair: (pair[0] // fan_in, pair))
                states = keyed_states.map_groups(-(-states.partition_count // fan_in), merge_states)
            fits_one_collect = states.partition_count * state_bytes <= MAX_COLLECT_BYTES
            indexed_states = states.collect() if fits_one_collect else states.collect_in_batches()
            return reduce(combine, (state for _, state in indexed_states))

    def _get_max_driver_states(self, state_bytes: int) -> int:
        """Return how many partial results of `aggregate`, of `state_bytes` each, the driver may receive."""
        return max(2, min(_TREE_AGGREGATE_THRESHOLD_BYTES, MAX_COLLECT_BYTES) // state_bytes)
