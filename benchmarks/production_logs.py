"""Logs in the form that scheduled audits read: partitioned Delta tables or text, with string ids and a filter."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import write_deltalake

from benchmarks.generated_logs import LOG_SPECS, ensure_cached_directory, ensure_log, ensure_text_id_log
from popbias_spark.synthetic import FIRST_DAY

_SECONDS_PER_DAY = 86_400
_EVENT_KINDS = ("view", "click", "cart", "hover")


@dataclass(frozen=True)
class Workload:
    """A log, and the rows of it that an audit selects."""

    ensure_log: Callable[[], Path]
    window_days: int | None = None
    where: str = ""
    # The same rows as a Spark SQL condition, for stock Spark, which is given the window's first date.
    stock_where: str = ""

    @property
    def options(self) -> list[str]:
        """The options of `popbias audit`."""
        return ["--window", f"{self.window_days}d", "--where", self.where] if self.window_days else []


def _iter_production_days(log_name: str, day_count: int = 40) -> Iterator[pa.Table]:
    """Split a log with text ids into days, and give each event a time and one of four equally likely kinds."""
    rng = np.random.default_rng(0)
    events = pq.read_table(ensure_text_id_log(log_name))
    rows_per_day = events.num_rows // day_count
    for day_index in range(day_count):
        day = np.datetime64(FIRST_DAY) + day_index
        times = day.astype("datetime64[s]") + np.sort(rng.integers(0, _SECONDS_PER_DAY, rows_per_day))
        table = events.slice(day_index * rows_per_day, rows_per_day)
        table = table.append_column("timestamp", pa.array(times).cast(pa.timestamp("us", "UTC")))
        table = table.append_column("kind", pa.array(_EVENT_KINDS).take(rng.integers(0, 4, rows_per_day)))
        yield table.append_column("day", pa.array(np.full(rows_per_day, day)))


def ensure_production_table(log_name: str) -> Path:
    """Return a log as a Delta table with text ids, and one partition and one commit for each of 40 days."""

    def write_table(directory: Path) -> None:
        for table in _iter_production_days(log_name):
            write_deltalake(directory, table, partition_by="day", mode="append")

    return ensure_cached_directory(f"{log_name}-production", write_table)


def ensure_production_text(log_name: str, file_format: str) -> Path:
    """Return the first 14 days of the production table as one "csv" or "json" file per day, with ISO 8601 times."""

    def write_files(directory: Path) -> None:
        query = "SELECT user_id, item_id, strftime(timestamp, '%Y-%m-%dT%H:%M:%SZ') AS timestamp, kind FROM events"
        with duckdb.connect() as connection:
            connection.execute("SET TimeZone = 'UTC'")
            for index, table in zip(range(14), _iter_production_days(log_name), strict=False):
                connection.register("events", table)
                connection.execute(
                    f"COPY ({query}) TO ? (FORMAT {file_format})", [f"{directory}/{index}.{file_format}"]
                )

    return ensure_cached_directory(f"{log_name}-production-{file_format}", write_files)


def ensure_streaming_table() -> Path:
    """Return `plays` as a Delta table of 180 small files, with integer users, UUID items and Unix milliseconds."""

    def write_table(directory: Path) -> None:
        rng = np.random.default_rng(1)
        events = pq.read_table(ensure_log("plays"))
        track_ids = pa.array([str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(LOG_SPECS["plays"].item_count)])
        columns = {
            "user_id": pc.multiply(events["user_id"], 1_000_003),
            "item_id": track_ids.take(events["item_id"]),
            "ts": pc.divide(events["timestamp"].cast(pa.int64()), 1000),
            "country": events["country"],
            "seconds_played": rng.exponential(120, events.num_rows),
            "device": pa.array(["phone", "speaker", "web"]).take(rng.integers(0, 3, events.num_rows)),
            "dt": events["timestamp"].cast(pa.date32()).cast(pa.string()),
        }
        write_deltalake(directory, pa.table(columns), partition_by=["dt", "device"])

    return ensure_cached_directory("plays-streaming", write_table)


_PRODUCTION_FILTER = "kind <> 'hover'"
_PRODUCTION_STOCK_FILTER = f"{_PRODUCTION_FILTER} AND day >= '2026-01-06'"
_STREAMING_FILTER = "seconds_played >= 30 AND country NOT IN ('BR', 'MX')"
WORKLOADS = {
    "production": Workload(partial(ensure_production_table, "wide"), 35, _PRODUCTION_FILTER, _PRODUCTION_STOCK_FILTER),
    # The same with 3M rows, for quick comparisons.
    "sample": Workload(partial(ensure_production_table, "small"), 35, _PRODUCTION_FILTER, _PRODUCTION_STOCK_FILTER),
    # The product is not tuned on this one.
    "streaming": Workload(ensure_streaming_table, 28, _STREAMING_FILTER, f"{_STREAMING_FILTER} AND dt >= '2026-02-02'"),
    # Unfiltered Parquet, for the route "tasks".
    "huge": Workload(partial(ensure_log, "huge")),
    "csv": Workload(partial(ensure_production_text, "wide", "csv"), 14, _PRODUCTION_FILTER),
    "json": Workload(partial(ensure_production_text, "wide", "json"), 14, _PRODUCTION_FILTER),
}
