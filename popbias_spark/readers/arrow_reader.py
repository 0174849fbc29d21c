"""Read Parquet, Delta, CSV and JSON Lines on a mounted file system with Arrow, in the driver's threads or in tasks.

Spark still lists plain files, resolves the columns and analyses --where. Before this reader returns a row, it inspects
every value that it would convert. If it cannot prove that Spark reads them all in the same way, the Spark reader runs.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types

from popbias_spark.errors import create_source_changed_error
from popbias_spark.execution.engine import Engine, PartitionedCollection
from popbias_spark.execution.planner import has_shared_memory
from popbias_spark.kernels.event_chunks import NO_DAY, coalesce_batches
from popbias_spark.readers import arrow_values
from popbias_spark.readers.arrow_expressions import (
    Expression,
    UnsupportedInputError,
    evaluate_expression,
    iter_column_names,
    require_support,
)
from popbias_spark.readers.arrow_projection import EventProjection, build_projection
from popbias_spark.readers.interaction_log import InteractionLog
from popbias_spark.readers.local_files import LocalFile, LocalFiles
from popbias_spark.readers.parquet_splits import ParquetSplit, list_parquet_splits
from popbias_spark.readers.text_splits import TextSplit, list_text_splits
from popbias_spark.readers.timestamps import Period, to_epoch_day_range
from popbias_spark.spark.task_errors import create_unreadable_file_error
from popbias_spark.stage_timer import progress_logger

Split = ParquetSplit | TextSplit
DayRange = tuple[int, int]

_ALL_DAYS = (NO_DAY, -NO_DAY)
# The driver can collect a partition of this size, and a task is long enough to amortise its start.
_PARTITION_BYTES = 2**28
_ARROW_MAJOR_VERSION = int(pa.__version__.partition(".")[0])
# Spark reports a damaged file, and reads one that only Arrow cannot.
_READ_ERRORS = (pa.ArrowException, OSError, EOFError, ValueError, zlib.error)


@dataclass(frozen=True)
class _Inspection:
    """The result of evaluating a projection on one split.

    Attributes:
        day_range: The first and last day of its events, or None if it has none.
        events: The events, if parsing them again would cost more than keeping them.
        problem: Why the Spark reader must run, if it must.
    """

    day_range: DayRange | None = None
    events: list[pa.RecordBatch] | None = None
    problem: str | None = None


@dataclass(frozen=True)
class _SplitScanner:
    """The part of a reader that tasks receive."""

    projection: EventProjection
    partition_types: Mapping[str, pa.DataType]

    def inspect_split(self, split: Split, keep_text: bool) -> _Inspection:
        """Evaluate every expression that can be unsupported. With `keep_text`, retain the events of a text file."""
        scanner = replace(self, projection=self.projection.drop_ids()) if split.is_columnar else self
        events: list[pa.RecordBatch] | None = [] if keep_text and not split.is_columnar else None
        days = [] if "day" in self.projection.columns else list(_ALL_DAYS)
        stored_names = self.list_stored_names()
        names = scanner.list_stored_names()
        if scanner.projection.column_names and not names:
            names = stored_names[:1]  # the row count of a batch is that of its columns
        try:
            for batch in scanner._iter_events(split, names):
                if "day" in self.projection.columns and len(batch):
                    days += pc.min_max(batch["day"]).as_py().values()
                if events is not None:
                    events.append(batch)
        except (UnsupportedInputError, *_READ_ERRORS) as error:
            return _Inspection(problem=_describe_problem(error))
        return _Inspection((min(days), max(days)) if days else None, events)

    def read_split(self, split: Split) -> Iterator[pa.RecordBatch]:
        """Yield the events of a split that passed `inspect_split`."""
        try:
            yield from self._iter_events(split, self.list_stored_names())
        except UnsupportedInputError:
            raise create_source_changed_error() from None
        except MemoryError:
            raise
        except _READ_ERRORS:
            raise create_unreadable_file_error(split.file.path) from None

    def list_stored_names(self) -> list[str]:
        """Return the columns to read from the files."""
        return [name for name in self.projection.column_names if name not in self.partition_types]

    def _iter_events(self, split: Split, stored_names: list[str]) -> Iterator[pa.RecordBatch]:
        key_types = {
            key: self.partition_types[key] for key in self.partition_types.keys() & self.projection.column_names
        }
        partition = _read_partition_values([split.file], key_types)
        for batch in split.iter_batches(stored_names):
            constants = {key: pa.repeat(partition[key][0], len(batch)) for key in key_types}
            rows = pa.RecordBatch.from_pydict(dict(zip(stored_names, batch.columns, strict=True)) | constants)
            yield self.projection.select_events(rows)


@dataclass(frozen=True)
class ArrowScan:
    """The splits of a log that remain after partition pruning by --where."""

    scanner: _SplitScanner
    splits: Sequence[Split]
    # The epoch day of each split by --day-partition, or None without that option.
    partition_days: Sequence[int] | None

    @classmethod
    def from_log(cls, log: InteractionLog) -> "ArrowScan | None":
        """Plan the scan of `log` from its paths and footers, or return None if the Spark reader must read it."""
        try:
            require_support(_ARROW_MAJOR_VERSION >= 15, "Arrow before version 15 cannot verify page checksums")
            require_support(log.source.local_files, "its location, format or Delta features need Spark")
            return _plan_scan(log)
        except (UnsupportedInputError, *_READ_ERRORS) as error:
            _log_fallback(_describe_problem(error))
            return None

    @property
    def row_count(self) -> int:
        """The number of rows before filtering. For text it is a high estimate."""
        return sum(split.row_count for split in self.splits)

    @property
    def nbytes(self) -> int:
        """The estimated memory size of those rows."""
        return sum(split.nbytes for split in self.splits)


@dataclass
class ArrowReader:
    """A reader of `scan` that runs on `engine`. Its methods return None if the Spark reader must run instead."""

    scan: ArrowScan
    engine: Engine
    _inspections: dict[int, _Inspection] = field(default_factory=dict)

    def find_last_day(self) -> int | None:
        """Return the epoch day of the latest event. It reads only the splits whose statistics allow a later one."""
        upper_bounds = [(split.day_range or _ALL_DAYS)[1] for split in self.scan.splits]
        pending_indices = sorted(range(len(upper_bounds)), key=upper_bounds.__getitem__, reverse=True)
        batch_size = upper_bounds.count(_ALL_DAYS[1]) + self.engine.cores
        last_day = NO_DAY
        while pending_indices:
            if not self._inspect_splits(pending_indices[:batch_size]):
                return None
            last_day = max(
                (entry.day_range[1] for entry in self._inspections.values() if entry.day_range), default=NO_DAY
            )
            pending_indices = [index for index in pending_indices[batch_size:] if upper_bounds[index] > last_day]
            batch_size *= 4
        return None if last_day == NO_DAY else last_day

    def read_tables(self, period: Period | None) -> PartitionedCollection[pa.Table] | None:
        """Return the same rows as `InteractionLog.select_events(period)`, as Arrow tables. Call it once."""
        scanner = self.scan.scanner
        days = to_epoch_day_range(period) if period and "day" in scanner.projection.columns else _ALL_DAYS
        indices = [index for index in range(len(self.scan.splits)) if self._can_contain_days(index, days)]
        if not self._inspect_splits(indices):
            return None
        inspections = {index: self._inspections[index] for index in indices}
        self._inspections.clear()
        indices = [
            index for index, entry in inspections.items() if entry.day_range and _has_overlap(entry.day_range, days)
        ]
        if not indices:
            _log_fallback("no row matches")
            return None
        partitions = [
            [(self.scan.splits[index], inspections[index]) for index in group] for group in self._group_splits(indices)
        ]
        return self.engine.parallelize(partitions).flat_map(partial(_read_partition, scanner, days))

    def _can_contain_days(self, index: int, days: DayRange) -> bool:
        partition_day = self.scan.partition_days[index] if self.scan.partition_days else None
        is_in_partitions = partition_day is None or _has_overlap((partition_day - 1, partition_day + 1), days)
        return is_in_partitions and _has_overlap(self.scan.splits[index].day_range or _ALL_DAYS, days)

    def _group_splits(self, indices: list[int]) -> list[list[int]]:
        """Divide `indices` into partitions of similar size, as many for each core."""
        splits = self.scan.splits
        cores = self.engine.cores
        partitions_per_core = -(-sum(splits[index].nbytes for index in indices) // (cores * _PARTITION_BYTES))
        partition_count = min(len(indices), cores * max(2, partitions_per_core))
        by_size = sorted(indices, key=lambda index: -splits[index].nbytes)
        return [sorted(by_size[start::partition_count]) for start in range(partition_count)]

    def _inspect_splits(self, indices: list[int]) -> bool:
        """Inspect those of the splits `indices` that have not been, and return whether all so far are supported."""
        new_indices = [index for index in indices if index not in self._inspections]
        if new_indices and not self._find_problem():
            groups = [{index: self.scan.splits[index] for index in group} for group in self._group_splits(new_indices)]
            inspect = partial(_inspect_partition, self.scan.scanner, has_shared_memory(self.engine))
            self._inspections.update(self.engine.parallelize(groups).flat_map(inspect).collect())
            problem = self._find_problem()
            if problem:
                _log_fallback(problem)
                self._inspections = {-1: _Inspection(problem=problem)}  # releases the retained events
        return not self._find_problem()

    def _find_problem(self) -> str | None:
        return next((entry.problem for entry in self._inspections.values() if entry.problem), None)


def _inspect_partition(
    scanner: _SplitScanner, keep_text: bool, splits: Mapping[int, Split]
) -> Iterator[tuple[int, _Inspection]]:
    for index, split in splits.items():
        inspection = scanner.inspect_split(split, keep_text)
        yield index, inspection
        if inspection.problem:
            return


def _read_partition(
    scanner: _SplitScanner, days: DayRange, inspected_splits: Iterable[tuple[Split, _Inspection]]
) -> Iterator[pa.Table]:
    def iter_batches(split: Split, inspection: _Inspection) -> Iterator[pa.RecordBatch]:
        assert inspection.day_range
        is_within_days = days[0] <= inspection.day_range[0] and inspection.day_range[1] <= days[1]
        for batch in scanner.read_split(split) if inspection.events is None else inspection.events:
            if is_within_days:
                yield batch
            else:
                event_days = batch["day"].to_numpy()
                yield batch.filter(pa.array((event_days >= days[0]) & (event_days <= days[1])))

    return coalesce_batches(chain.from_iterable(iter_batches(*pair) for pair in inspected_splits))


def _has_overlap(first: DayRange, second: DayRange) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]


def _describe_problem(error: Exception) -> str:
    # Arrow's messages can quote a row.
    return str(error) if isinstance(error, UnsupportedInputError) else f"Arrow raised {type(error).__name__}"


def _log_fallback(problem: str) -> None:
    progress_logger.debug("plan: Spark reads the log, because %s", problem)


def _plan_scan(log: InteractionLog) -> ArrowScan:
    local_files = log.source.local_files
    assert local_files
    files = local_files.files
    schema = log.source.schema
    require_support(len({name.lower() for name in schema.names}) == len(schema), "two columns differ only in case")
    shared_keys = set(schema.names).intersection(*(file.partition_values for file in files))
    partition_types = {key: _select_partition_type(schema[key].dataType) for key in shared_keys}
    projection = build_projection(log, shared_keys, _has_numeric_time_text(log, local_files, partition_types))
    scanner = _SplitScanner(projection, partition_types)
    stored_fields = [schema[name] for name in scanner.list_stored_names()]
    require_support(stored_fields, "every column is a partition key")
    for stored_field in stored_fields:
        require_support(stored_field.name.lower() not in log.source.partition_keys, "the files differ in their keys")
        is_padded = stored_field.metadata.get("__CHAR_VARCHAR_TYPE_STRING", "").startswith("char")
        require_support(not is_padded, "a column has type CHAR")

    def evaluate_for_files(expression: Expression, files: Sequence[LocalFile]) -> list:
        key_types = {key: partition_types[key] for key in iter_column_names(expression)}
        return evaluate_expression(expression, _read_partition_values(files, key_types)).tolist()

    if projection.file_filter:
        is_selected = evaluate_for_files(projection.file_filter, files)
        files = tuple(file for file, is_match in zip(files, is_selected, strict=True) if is_match)
    splits: Sequence[Split]
    if local_files.format == "parquet":
        splits = _list_parquet_splits(log, projection, files, stored_fields)
    else:
        splits = list_text_splits(local_files, files)
    require_support(splits, "no file has rows")
    split_files = [split.file for split in splits]
    partition_days = evaluate_for_files(projection.partition_day, split_files) if projection.partition_day else None
    return ArrowScan(scanner, splits, partition_days)


def _list_parquet_splits(
    log: InteractionLog, projection: EventProjection, files: Sequence[LocalFile], fields: list[types.StructField]
) -> list[ParquetSplit]:
    column_types = {stored_field.name: stored_field.dataType for stored_field in fields}
    can_skip_splits = log.time and log.time.name in column_types and not projection.has_row_guards
    splits = list_parquet_splits(files, column_types, log.time.name if log.time and can_skip_splits else None)
    # Only the id encoder takes dictionaries, and the batches of one table must have one schema.
    other_columns = [value for role, value in projection.columns.items() if role not in ("user", "item")]
    id_names = frozenset(column_types).difference(iter_column_names(*other_columns, *projection.row_filters))
    dictionary_names = id_names.intersection(*(split.dictionary_names for split in splits))
    return [replace(split, dictionary_names=dictionary_names) for split in splits]


def _has_numeric_time_text(
    log: InteractionLog, local_files: LocalFiles, partition_types: Mapping[str, pa.DataType]
) -> bool:
    """Return whether the time column is text that starts with an integer. Every value must then have that notation."""
    if not log.time or local_files.format == "parquet" or log.time.name in partition_types or len(log.time.path) > 1:
        return False
    [first_split, *_] = list_text_splits(local_files, local_files.files[:1])
    batch = next(first_split.iter_batches([log.time.name, log.item.name]), None)
    return batch is not None and arrow_values.is_numeric_text(batch[0])


def _select_partition_type(spark_type: types.DataType) -> pa.DataType:
    if isinstance(spark_type, types.IntegralType):
        return pa.int64()
    return pa.date32() if isinstance(spark_type, types.DateType) else pa.large_string()


def _read_partition_values(files: Sequence[LocalFile], key_types: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """Return one row for each of `files`, with a column for each of `key_types`."""
    texts = {key: pa.array([file.partition_values[key] for file in files], pa.large_string()) for key in key_types}
    return pa.RecordBatch.from_pydict({key: text.cast(key_types[key]) for key, text in texts.items()})
