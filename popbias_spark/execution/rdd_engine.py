"""The engine for classic Spark: RDDs, broadcast variables and RowMatrix."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import RDD, StorageLevel
from pyspark.serializers import NoOpSerializer, PairDeserializer
from pyspark.sql import DataFrame, SparkSession

from popbias_spark.execution.engine import Broadcast, Engine, PartitionedCollection, T, U
from popbias_spark.execution.executor_cache import ExecutorFileCache
from popbias_spark.execution.serialization import KeyedPayloadSerializer, PayloadSerializer
from popbias_spark.execution.worker_context import wrap_task
from popbias_spark.kernels.event_chunks import coalesce_batches
from popbias_spark.spark.available_memory import estimate_worker_memory_bytes, measure_free_driver_bytes
from popbias_spark.spark.compatibility import convert_to_arrow_schema
from popbias_spark.spark.deployment import is_local_master
from popbias_spark.spark.scan_configuration import activate_java_session

# Deserialized, so that a pass reads the cached byte arrays without decoding them. Spills to disk when memory is short.
_STORAGE_LEVEL = StorageLevel(useDisk=True, useMemory=True, useOffHeap=False, deserialized=True)


@dataclass(frozen=True)
class _PickledValue:
    """Pickles as bytes and unpickles as `value`, since PySpark's encrypted broadcast fails on large arrays."""

    value: object

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.value),)


class RddEngine(Engine):
    """An engine whose tasks run on RDDs. It imports `row_matrix`, and thus MLlib, only when it factorises."""

    pairs_in_place = True
    create_file_cache = staticmethod(ExecutorFileCache)

    def __init__(self, spark: SparkSession) -> None:
        self._context = spark.sparkContext

    @cached_property
    def cores(self) -> int:
        """Spark's default parallelism."""
        return self._context.defaultParallelism

    @cached_property
    def task_bytes(self) -> int:
        """The memory of one Python worker. In local mode it is taken to equal one task's share of the JVM heap."""
        context: Any = self._context
        if self.shares_driver:
            return context._jvm.Runtime.getRuntime().maxMemory() // self.cores
        executor_count = len(context._jsc.sc().statusTracker().getExecutorInfos()) - 1  # the list includes the driver
        cores_per_executor = -(-self.cores // max(1, executor_count))
        return estimate_worker_memory_bytes(context.getConf().get, cores_per_executor)

    @property
    def shares_driver(self) -> bool:
        """Whether Spark runs in local mode."""
        return is_local_master(self._context.master)

    @property
    def encrypts_scratch_files(self) -> bool:
        """Whether spark.io.encryption.enabled is set."""
        return self._context._encryption_enabled

    def read_arrow_tables(self, frame: DataFrame) -> PartitionedCollection[pa.Table]:
        """Read the record batches that `DataFrame.toArrow` would collect, as an RDD.

        Unlike mapInArrow, this needs no second pool of Python workers, and an RDD caches and shuffles Python values
        without converting them. Jobs on the result must run inside `propagate_sql_conf`.
        """
        large_types = frame.sparkSession.conf.get("spark.sql.execution.arrow.useLargeVarTypes", "false") == "true"
        schema = convert_to_arrow_schema(frame.schema, large_types)

        def decode_messages(_: int, messages: Iterable[bytes]) -> Iterable[pa.Table]:
            return coalesce_batches(pa.ipc.read_record_batch(pa.py_buffer(message), schema) for message in messages)

        with activate_java_session(frame.sparkSession):
            message_rdd: RDD[bytes] = RDD(frame._jdf.toArrowBatchRdd().toJavaRDD(), self._context, NoOpSerializer())
        return RddCollection(self, message_rdd).map_partitions(decode_messages)

    def parallelize(self, values: Sequence[T]) -> PartitionedCollection[T]:
        """Create an RDD with one partition per value."""
        return RddCollection(self, self._context.parallelize(values, len(values)))

    def broadcast(self, value: T, scope: ExitStack) -> Broadcast[T]:
        """Create a Spark broadcast variable, which is destroyed when `scope` closes."""
        variable: Any = self._context.broadcast(_PickledValue(value) if self.encrypts_scratch_files else value)
        scope.callback(variable.destroy)
        return variable

    def measure_free_driver_bytes(self) -> int:
        """Return how much more memory this process can allocate beside the driver's JVM, within their container."""
        context: Any = self._context
        return measure_free_driver_bytes(context.getConf().get, context._jvm.Runtime.getRuntime().maxMemory())

    def factorise_array(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Factorise `rows` as a RowMatrix with one partition."""
        from popbias_spark.execution.row_matrix import factorise_driver_array

        return factorise_driver_array(self._context, rows)

    def compute_mllib_svd(self, blocks: Any, shape: tuple[int, int], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Convert `blocks` to a sparse RowMatrix, and compute its top `count` values of σ² and right vectors."""
        from popbias_spark.execution.row_matrix import compute_row_matrix_svd

        return compute_row_matrix_svd(blocks.rdd, shape, count)


class RddCollection(PartitionedCollection[T]):
    """A collection backed by an RDD of serialized values."""

    def __init__(self, engine: Engine, rdd: RDD[T]) -> None:
        self.engine = engine
        self.rdd = rdd

    @property
    def partition_count(self) -> int:
        """The number of partitions."""
        return self.rdd.getNumPartitions()

    def map_partitions(self, task: Callable[[int, Iterable[T]], Iterable[U]]) -> PartitionedCollection[U]:
        """Apply `task` to each partition with `mapPartitionsWithIndex`."""

        def run_task(index: int, partition: Iterable[T]) -> Iterator[U]:
            with wrap_task():
                yield from task(index, partition)

        result_rdd = self.rdd.mapPartitionsWithIndex(run_task)
        result_rdd._jrdd_deserializer = PayloadSerializer()  # for this RDD alone; the SparkContext has its own
        return RddCollection(self.engine, result_rdd)

    def partition_by(self: Any, partition_count: int) -> PartitionedCollection[U]:
        """Shuffle the pairs, using each key as the partition index."""
        # RDD.partitionBy would buffer up to 1,000 values in each task, and copy their arrays into a pickle and out.
        context = self.rdd.context
        keyed_rdd = self.rdd.mapPartitions(iter)
        keyed_rdd._jrdd_deserializer = KeyedPayloadSerializer()
        java_pairs = context._jvm.PairwiseRDD(keyed_rdd._jrdd.rdd()).asJavaPairRDD()
        # The hash of a small Long is its value.
        java_values = java_pairs.partitionBy(context._jvm.org.apache.spark.HashPartitioner(partition_count)).values()
        return RddCollection(self.engine, RDD(java_values, context, PayloadSerializer()))

    def coalesce(self, partition_count: int) -> PartitionedCollection[T]:
        """Merge partitions without a shuffle."""
        if partition_count >= self.partition_count:
            return self
        return RddCollection(self.engine, self.rdd.coalesce(partition_count))

    def union(self, *others: Any) -> PartitionedCollection[T]:
        """Concatenate the partitions of this RDD and those of `others`."""
        return RddCollection(self.engine, self.rdd.context.union([self.rdd, *(other.rdd for other in others)]))

    def zip_partitions(self, other: Any) -> PartitionedCollection[tuple[T, U]]:
        """Zip the two RDDs in the JVM, without a shuffle."""
        # RDD.zip would first reserialize both sides in Python, to give them equal batch sizes.
        deserializer = PairDeserializer(self.rdd._jrdd_deserializer, other.rdd._jrdd_deserializer)
        return RddCollection(self.engine, RDD(self.rdd._jrdd.zip(other.rdd._jrdd), self.rdd.context, deserializer))

    def persist(self, scope: ExitStack, eager: bool = False, nbytes: int = 0) -> PartitionedCollection[T]:
        """Persist the RDD until `scope` closes: in memory and on disk, or only on disk if `nbytes` exceeds memory."""
        # Otherwise every read would try to load a spilled partition into memory, and evict the other caches for it.
        exceeds_memory = nbytes > 0 and nbytes > self._read_storage_memory_bytes()
        self.rdd.persist(StorageLevel.DISK_ONLY if exceeds_memory else _STORAGE_LEVEL)
        scope.callback(self.rdd.unpersist)
        if eager:
            self.rdd._jrdd.count()  # fills the cache without sending the values back to Python
        return self

    def collect(self) -> list[T]:
        """Return all values in one job."""
        return self.rdd.collect()

    def collect_in_batches(self) -> list[T]:
        """Return all values, fetching one partition at a time."""
        with ExitStack() as scope:
            if not self.rdd.is_cached:  # toLocalIterator alone would compute only two partitions concurrently
                self.persist(scope, eager=True)
            return list(self.rdd.toLocalIterator(prefetchPartitions=True))

    def _read_storage_memory_bytes(self) -> int:
        context: Any = self.rdd.context
        return sum(info.totalOnHeapStorageMemory() for info in context._jsc.sc().statusTracker().getExecutorInfos())
