"""A cache of partitions in files on the executors, for values that many jobs read.

Spark streams a cached partition from the JVM to Python in every job, which costs about half as much as a matrix pass.
Here Spark caches only the path of each partition's file. It therefore schedules the tasks on the executor that has
the file, and writes the file again after that executor is lost.
"""

import operator
import os
import random
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Generic

from popbias_spark.execution.engine import PartitionedCollection, T, U
from popbias_spark.execution.serialization import PayloadSerializer
from popbias_spark.stage_timer import progress_logger


class ExecutorFileCache(Generic[T]):
    """The partitions of `source`, which the first job writes to Spark's scratch directories.

    A task has no file if the disk was full, or if Spark scheduled it on another machine. That job is then repeated,
    and it and all later ones read the result of `get_fallback`.

    Args:
        source: The values to cache.
        scope: The files are deleted when this scope exits. Spark deletes any that remain when its executor exits.
        get_fallback: Returns a persisted collection with the values of `source`. It is called at most once.
    """

    def __init__(
        self, source: PartitionedCollection[T], scope: ExitStack, get_fallback: Callable[[], PartitionedCollection[T]]
    ) -> None:
        self._source = source
        self._scope = scope
        self._get_fallback = get_fallback
        self._paths: PartitionedCollection[Path | None] | None = None
        self._fallback: PartitionedCollection[T] | None = None

    def aggregate(
        self, task: Callable[..., U], *arguments: Any, state_bytes: int = 1, combine: Callable[[U, U], U] = operator.add
    ) -> U:
        """Compute `source.aggregate`, for a `task` that does not return None."""

        def run_task(paths: Iterable[Path | None], *task_arguments: Any) -> U | None:
            [path] = paths
            if path is None or not path.exists():
                return None
            with path.open("rb") as file:
                return task(PayloadSerializer().load_stream(file), *task_arguments)

        def combine_results(first: U | None, second: U | None) -> U | None:
            return None if first is None or second is None else combine(first, second)

        if self._fallback is None:
            paths = self._paths or self._source.map_partitions(_write_partition).persist(self._scope)
            result = paths.aggregate(run_task, *arguments, state_bytes=state_bytes, combine=combine_results)
            if self._paths is None:
                # Only now, since a job to delete the files would repeat a job that failed to write them.
                self._paths = paths
                self._scope.callback(_delete_files, paths)
            if result is not None:
                return result
            progress_logger.debug("plan: a task cannot read its blocks from a local file, so Spark streams them")
            self._fallback = self._get_fallback()
        return self._fallback.aggregate(task, *arguments, state_bytes=state_bytes, combine=combine)


def _write_partition(_: int, values: Iterable[object]) -> list[Path | None]:
    """Write `values` to a new file, and return its path, or None if it cannot be written."""
    # Spark sets this variable for the files that its own Python code spills.
    directories = os.environ.get("SPARK_LOCAL_DIRS")
    if not directories:
        return [None]
    path = Path(random.choice(directories.split(",")), f"popbias-blocks-{uuid.uuid4().hex}")
    try:
        path.touch(0o600)
        with path.open("wb") as file:
            PayloadSerializer().dump_stream(values, file)
    except OSError:
        _delete_file(path)
        return [None]
    return [path]


def _delete_files(paths: PartitionedCollection[Path | None]) -> None:
    # An error here must not replace the audit's result, or its own error.
    with suppress(Exception):
        paths.map(_delete_file).collect()


def _delete_file(path: Path | None) -> None:
    if path:
        with suppress(OSError):
            path.unlink()
