"""The engine for Spark Connect, which offers only DataFrames.

Each value is stored as consecutive rows: its partition index, and a fragment of its serialized payload. Each partition
also has a marker row with a null payload, so that a task runs even for an empty partition. Consecutive tasks are fused,
and become one mapInArrow when their rows are needed.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import BinaryType, IntegerType, StructType

from popbias_spark.errors import PopbiasError
from popbias_spark.execution.engine import MAX_COLLECT_BYTES, Broadcast, Engine, PartitionedCollection, T, U
from popbias_spark.execution.executor_cache import ExecutorFileCache
from popbias_spark.execution.local_engine import LocalBroadcast
from popbias_spark.execution.serialization import (
    deserialize_fragments,
    deserialize_value,
    list_segments,
    serialize_value,
)
from popbias_spark.execution.worker_context import wrap_task
from popbias_spark.kernels.event_chunks import coalesce_batches
from popbias_spark.spark.available_memory import estimate_worker_memory_bytes
from popbias_spark.spark.compatibility import copy_plan_to_session, to_arrow

_PAYLOAD_SCHEMA = StructType().add("partition_index", IntegerType()).add("payload", BinaryType())
# Half of a gRPC message, which Connect limits to 128 MiB, holds the closures of a plan. This limits one value in them.
_MAX_CLOSURE_VALUE_BYTES = 2**25
# The server sends rows to Python in batches of 10,000, and allocates new memory for each batch of over a few MB. Rows
# this small keep every batch below that size, without a change to the session's settings.
_CACHED_FRAGMENT_BYTES = 400
_COLLECTED_FRAGMENT_BYTES = 2**18
_OUTPUT_BATCH_BYTES = 2**20
# With this many candidate keys per partition, the probability that none hashes to a given partition is e⁻³².
_CANDIDATE_KEYS_PER_PARTITION = 32

_Partitions = Iterator[tuple[int, Iterable[Any]]]
_Decoder = Callable[[Iterable[pa.RecordBatch]], _Partitions]
_Batches = Iterator[pa.RecordBatch]


class ConnectEngine(Engine):
    """An engine whose tasks run in mapInArrow on a Spark Connect server."""

    has_client = True
    create_file_cache = staticmethod(ExecutorFileCache)

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self._key_hashes = np.empty(0, np.int64)

    @cached_property
    def cores(self) -> int:
        """The partition count of `spark.range`, which is one per core."""
        partition_indices = self.spark.range(2**16).select(sql.spark_partition_id().alias("partition_index"))
        return 1 + partition_indices.groupBy().max().collect()[0][0]

    @cached_property
    def task_bytes(self) -> int:
        """The memory of one Python worker, estimated from the server's settings."""
        return estimate_worker_memory_bytes(lambda key: self.spark.conf.get(key, None), executor_cores=1)

    @property
    def shares_driver(self) -> bool:
        """Always false: tasks run on the server."""
        return False

    @cached_property
    def encrypts_scratch_files(self) -> bool:
        """Whether spark.io.encryption.enabled is set on the server."""
        return str(self.spark.conf.get("spark.io.encryption.enabled", None)).strip().lower() == "true"

    def read_arrow_tables(self, frame: DataFrame) -> PartitionedCollection[pa.Table]:
        """Read `frame` in this engine's session, preserving its partitioning."""
        indexed_frame = copy_plan_to_session(frame, self.spark).select("*", sql.spark_partition_id())
        return ConnectCollection(self, indexed_frame, None, _decode_tables)

    def parallelize(self, values: Sequence[T]) -> PartitionedCollection[T]:
        """Upload the serialized values, and shuffle each to its own partition."""
        payload_rows = [(index, serialize_value(value).tobytes()) for index, value in enumerate(values)]
        return self.partition_rows(self.spark.createDataFrame(payload_rows, _PAYLOAD_SCHEMA), len(values))

    def broadcast(self, value: T, scope: ExitStack) -> Broadcast[T]:
        """Embed `value` in the closure of each task that uses it.

        A value that is too large for that is uploaded as an artifact, which lasts until the session ends.
        """
        segments = list_segments(value)
        if sum(map(len, segments)) <= _MAX_CLOSURE_VALUE_BYTES:
            return LocalBroadcast(value)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, _generate_unique_name())
            with path.open("wb") as file:
                file.writelines(segments)
            self.spark.addArtifacts(str(path), file=True)
        return _ArtifactBroadcast(path.name)

    def partition_rows(self, payload_frame: DataFrame, partition_count: int) -> PartitionedCollection[Any]:
        """Shuffle each row of `payload_frame` to the partition in its `partition_index` column.

        Connect has no custom partitioner, so each index is replaced by a key that Spark hashes to that partition.
        """
        if partition_count == 0:
            return ConnectCollection(self, payload_frame, 0)
        if len(self._key_hashes) < _CANDIDATE_KEYS_PER_PARTITION * partition_count:
            candidate_keys = self.spark.range(0, _CANDIDATE_KEYS_PER_PARTITION * max(partition_count, 256), 1, 1)
            self._key_hashes = to_arrow(candidate_keys.select(sql.hash("id")))[0].to_numpy()
        _, key_by_partition = np.unique(self._key_hashes % partition_count, return_index=True)
        key_literals = ",".join(f"{key}L" for key in key_by_partition)
        shuffle_key = sql.expr(f"array({key_literals})[partition_index]")
        marker_rows = self.spark.range(0, partition_count, 1, 1).selectExpr(
            "int(id) AS partition_index", "binary(NULL) AS payload"
        )
        shuffled_frame = payload_frame.union(marker_rows).repartition(partition_count, shuffle_key)
        return ConnectCollection(self, shuffled_frame, partition_count)


@dataclass
class _ArtifactBroadcast(Generic[T]):
    file_name: str

    @cached_property
    def value(self) -> T:
        from pyspark import SparkFiles

        return deserialize_value(np.fromfile(SparkFiles.get(self.file_name), np.uint8))


@dataclass(eq=False)
class ConnectCollection(PartitionedCollection[T]):
    """A collection backed by a DataFrame, plus the fused tasks that are still to be applied to it."""

    engine: ConnectEngine
    frame: DataFrame
    # None until it is computed, since Connect does not expose the partition count of a DataFrame.
    known_partition_count: int | None
    # Converts batches of `frame` to partitions of values. None if `frame` already holds the values as payloads.
    pending_decoder: _Decoder | None = None
    is_cached: bool = False

    @property
    def partition_count(self) -> int:
        """The number of partitions. If it is not known yet, this runs a job."""
        if self.known_partition_count is None:
            self.known_partition_count = self._count_partitions()
        return self.known_partition_count

    def map_partitions(self, task: Callable[[int, Iterable[T]], Iterable[U]]) -> PartitionedCollection[U]:
        """Fuse `task` with the pending tasks, without extending the query plan."""
        decode = self.pending_decoder or _decode_payloads

        def run_task(batches: Iterable[pa.RecordBatch]) -> _Partitions:
            return ((index, task(index, values)) for index, values in decode(batches))

        return ConnectCollection(self.engine, self.frame, self.known_partition_count, run_task)

    def partition_by(self: Any, partition_count: int) -> PartitionedCollection[U]:
        """Shuffle the pairs, using each key as the partition index."""
        return self.engine.partition_rows(self._encode_frame(_encode_pairs), partition_count)

    def coalesce(self, partition_count: int) -> PartitionedCollection[T]:
        """Merge partitions without a shuffle."""
        if self.known_partition_count is not None and partition_count >= self.known_partition_count:
            return self
        merged_frame = self._build_payload_frame().coalesce(partition_count)
        return self._renumber_partitions(merged_frame, self.known_partition_count and partition_count)

    def union(self, *others: Any) -> PartitionedCollection[T]:
        """Concatenate the partitions of this collection and `others`."""
        payload_frame = self._build_payload_frame()
        for other in others:
            payload_frame = payload_frame.union(other._build_payload_frame())
        partition_counts = [self.known_partition_count, *(other.known_partition_count for other in others)]
        total_count = None if None in partition_counts else sum(filter(None, partition_counts))
        return self._renumber_partitions(payload_frame, total_count)

    def persist(self, scope: ExitStack, eager: bool = False, nbytes: int = 0) -> "ConnectCollection[T]":
        """Cache the payloads as a temporary view until `scope` closes.

        The server stores a view's plan. A cached DataFrame's plan would be sent, and its files listed, for each job.
        """
        catalog = self.engine.spark.catalog
        view_name = _generate_unique_name()
        self._build_payload_frame().createTempView(view_name)
        scope.callback(catalog.dropTempView, view_name)
        catalog.cacheTable(view_name, StorageLevel.MEMORY_AND_DISK_DESER)
        persisted = replace(self, frame=self.engine.spark.table(view_name), pending_decoder=None, is_cached=True)
        if eager:
            persisted.known_partition_count = persisted._count_partitions()
        return persisted

    def collect(self) -> list[T]:
        """Return all values in one job."""
        table = to_arrow(self._encode_frame(partial(_encode_values, fragment_bytes=_COLLECTED_FRAGMENT_BYTES)))
        values_by_partition = {index: list(values) for index, values in _decode_payloads(table.to_batches())}
        return [value for index in sorted(values_by_partition) for value in values_by_partition[index]]

    def collect_in_batches(self) -> list[T]:
        """Return all values, with one job for each range of partitions that fits in `MAX_COLLECT_BYTES`."""
        with ExitStack() as scope:
            persisted = self if self.is_cached else self.persist(scope)
            batch_starts = [0]
            batch_bytes = 0
            for index, partition_bytes in persisted._measure_partitions():
                batch_bytes += partition_bytes
                if batch_bytes > MAX_COLLECT_BYTES:
                    batch_starts.append(index)
                    batch_bytes = partition_bytes
            values = []
            for start, stop in zip(batch_starts, [*batch_starts[1:], 2**31], strict=True):
                batch_frame = persisted.frame.where(f"partition_index >= {start} AND partition_index < {stop}")
                values += replace(persisted, frame=batch_frame).collect()
            return values

    def _count_partitions(self) -> int:
        markers = to_arrow(self._build_payload_frame().where("payload IS NULL").select("partition_index"))
        return 1 + max(markers[0].to_pylist(), default=-1)

    def _measure_partitions(self) -> list[tuple[int, int]]:
        """Return the index and the size in bytes of each partition, in order."""
        partitions = self._build_payload_frame().groupBy("partition_index")
        sizes = to_arrow(partitions.agg(sql.sum(sql.length("payload"))))
        return sorted(zip(sizes[0].to_pylist(), sizes[1].fill_null(0).to_pylist(), strict=True))

    def _renumber_partitions(self, payload_frame: DataFrame, partition_count: int | None) -> PartitionedCollection[T]:
        renumbered_frame = payload_frame.select(sql.spark_partition_id().alias("partition_index"), "payload")
        return ConnectCollection(self.engine, renumbered_frame, partition_count)

    def _build_payload_frame(self) -> DataFrame:
        return self._encode_frame(_encode_values) if self.pending_decoder else self.frame

    def _encode_frame(self, encode: Callable[[_Partitions], _Batches]) -> DataFrame:
        """Build one mapInArrow that runs the pending tasks and serializes their results with `encode`."""
        decode = self.pending_decoder or _decode_payloads

        def run_tasks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            with wrap_task():
                yield from encode(decode(batches))

        return self.frame.mapInArrow(run_tasks, _PAYLOAD_SCHEMA)


def _generate_unique_name() -> str:
    return f"popbias_{uuid.uuid4().hex}"


def _decode_tables(batches: Iterable[pa.RecordBatch]) -> _Partitions:
    """Group batches into tables by their last column, which holds the partition index and is dropped."""
    for index, partition_batches in groupby(filter(len, batches), lambda batch: batch.columns[-1][0].as_py()):
        yield index, coalesce_batches(batch.select(range(batch.num_columns - 1)) for batch in partition_batches)


def _decode_payloads(batches: Iterable[pa.RecordBatch]) -> _Partitions:
    fragments = (fragment for batch in filter(len, batches) for fragment in _split_batch(batch))
    seen_indices = set()
    for index, partition_fragments in groupby(fragments, itemgetter(0)):
        if index in seen_indices:
            raise PopbiasError(
                f"the rows of partition {index} are not contiguous, so this Spark Connect server does not"
                " hash-partition rows as Apache Spark does. Use classic Spark."
            )
        seen_indices.add(index)
        yield index, deserialize_fragments(map(itemgetter(1), partition_fragments))


def _split_batch(batch: pa.RecordBatch) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the partition index and the concatenated payloads of each run of rows with one index, without copying."""
    indices = batch[0].to_numpy()
    payloads = batch[1].cast(pa.large_binary())
    _, offset_buffer, data_buffer = payloads.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[payloads.offset :]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(indices)) + 1, len(indices)]):
        yield int(indices[start]), data[offsets[start] : offsets[stop]]


def _encode_values(partitions: _Partitions, fragment_bytes: int = _CACHED_FRAGMENT_BYTES) -> _Batches:
    """Yield each partition's marker row, followed by its values in rows of at most `fragment_bytes`."""
    for index, values in partitions:
        yield _build_batch(index, pa.nulls(1, pa.binary()))
        for payload in map(serialize_value, values):
            for offset in range(0, len(payload), _OUTPUT_BATCH_BYTES):
                yield _build_batch(index, _split_bytes(payload[offset : offset + _OUTPUT_BATCH_BYTES], fragment_bytes))


def _encode_pairs(partitions: _Partitions) -> _Batches:
    """Yield one row per (key, value) pair, with the key as its partition index. A shuffle would reorder fragments."""
    for _, pairs in partitions:
        for key, value in pairs:
            payload = serialize_value(value)
            yield _build_batch(key, _split_bytes(payload, len(payload)))


def _split_bytes(data: np.ndarray, fragment_bytes: int) -> pa.Array:
    offsets = np.append(np.arange(0, len(data), fragment_bytes), len(data)).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _build_batch(partition_index: int, payloads: pa.Array) -> pa.RecordBatch:
    indices = pa.repeat(pa.scalar(partition_index, pa.int32()), len(payloads))
    return pa.RecordBatch.from_arrays([indices, payloads], _PAYLOAD_SCHEMA.names)
