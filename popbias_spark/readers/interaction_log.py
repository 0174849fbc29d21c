"""Open an interaction log, resolve its columns, and select the events of a period."""

import datetime
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from popbias_spark.config.log_settings import LogSettings
from popbias_spark.config.settings_base import format_option_name
from popbias_spark.errors import InputError, PopbiasError, SettingsError
from popbias_spark.kernels.id_normalization import IdRules
from popbias_spark.kernels.row_counts import EPOCH
from popbias_spark.readers.attribute_tables import LogRows, join_attribute_columns
from popbias_spark.readers.id_columns import build_id_rules, cast_id_column, cast_label_column
from popbias_spark.readers.invalid_row_search import LogOpener, locate_invalid_row
from popbias_spark.readers.log_columns import (
    SchemaField,
    explode_enclosing_arrays,
    find_field,
    iter_leaf_fields,
    redact_user_partitions,
    require_field,
)
from popbias_spark.readers.parallel_arrays import explode_parallel_arrays
from popbias_spark.readers.row_guards import FILE_COLUMN
from popbias_spark.readers.row_numbering import RowNumbering
from popbias_spark.readers.sources import DataSource, open_source
from popbias_spark.readers.table_paths import get_reader_session
from popbias_spark.readers.timestamps import (
    Period,
    TimestampColumn,
    is_timestamp_like,
    parse_timestamp_column,
    to_epoch_day,
)
from popbias_spark.spark.compatibility import suppress_query_loggers, try_cast
from popbias_spark.spark.frame_fingerprint import compute_dataframe_fingerprint
from popbias_spark.spark.task_errors import build_error_column, translate_spark_errors
from popbias_spark.stage_timer import progress_logger

if TYPE_CHECKING:
    from popbias_spark.readers.filters import ResolvedExpression

# The largest magnitude of a value in the --value column.
MAX_VALUE = 1e9


@contextmanager
def translate_read_errors(settings: LogSettings) -> Iterator[None]:
    """Translate Spark failures in the `with` block to PopbiasError, and redact user ids from the paths in messages.

    Open and audit a log inside this context. `settings.user` identifies the partition key to redact.
    """
    try:
        with suppress_query_loggers(), translate_spark_errors():
            yield
    except PopbiasError as error:
        # Row guards start their message with a percent-encoded file URI.
        message = re.sub(r"^\w+:/\S+", lambda uri: re.sub("^file:/+", "/", unquote(uri[0])), str(error))
        error.args = (redact_user_partitions(message, settings.user),)
        raise


@dataclass(frozen=True)
class InteractionLog:
    """A data source with its columns resolved and its filters applied."""

    source: DataSource
    # The settings, with the user, item, time and value options replaced by the resolved column names. The SQL
    # expressions are for storing, not for evaluating, since `mask_user_references` can have changed them.
    settings: LogSettings
    id_rules: IdRules
    frame: DataFrame
    user: SchemaField
    item: SchemaField
    time: SchemaField | None
    slice_field: SchemaField | None
    # The projection of `select_events`, except for `day`.
    columns: list[Column]
    # Returns the Spark expressions of a time field. For text it runs a job, which the Arrow reader does not need.
    parse_time_field: Callable[[SchemaField], TimestampColumn]
    day_partition_field: SchemaField | None
    value_field: SchemaField | None
    condition: "ResolvedExpression | None"
    # Whether `frame` only filters the rows of `source`, without exploding an array or joining a table.
    has_stored_rows: bool
    # Whether `user` was selected without --user.
    is_user_detected: bool
    reopen: LogOpener
    # The source fields of further `columns`, by alias: `value`, a stored `weight`, `arm`, `position` or `reward`.
    extra_fields: dict[str, SchemaField]

    @cached_property
    def name(self) -> str:
        """A unique name for the source. For a DataFrame or temporary view, it includes a fingerprint of the query."""
        if not self.source.is_temporary:
            return self.source.name
        fingerprint = compute_dataframe_fingerprint(self.source.frame, self.user.path[0], self.item.path[0])
        return f"{self.source.name} {fingerprint}"

    @property
    def timestamp_column(self) -> TimestampColumn | None:
        """The parsed time column, if the log has one."""
        return self.parse_time_field(self.time) if self.time else None

    def select_events(self, period: Period | None) -> DataFrame:
        """Select the events in `period`, or all events if it is None.

        Returns:
            A DataFrame with the columns `user` and `item` and, where the log has them, `value`, `slice`, `weight`
            and `day` (days since 1970). Evaluating it fails on an unparseable timestamp and, with `period`, on a
            missing one.
        """
        if self.timestamp_column is None:
            return self.frame.select(*self.columns)

        def build_time_error(problem: str, *remedy: str | Column) -> Column:
            message = f" has {problem} in column {self.settings.time!r}"
            return build_error_column(self.source.file_column, message, *remedy)

        frame = self.frame
        on_missing_time = sql.lit(None)
        if period:
            if self.day_partition_field:
                frame = frame.where(
                    self.parse_time_field(self.day_partition_field).build_period_filter(period, margin=1)
                )
            frame = frame.where(self.timestamp_column.build_period_filter(period))
            missing_time_error = build_time_error(
                "rows with no timestamp", ", so they belong to no snapshot. Exclude them with --where."
            )
            on_missing_time = sql.when(self.item.column.isNotNull(), missing_time_error)
        if self.settings.time_format:
            format_hint = f"{self.settings.time_format!r}. Pass a --time-format that fully matches every value"
        else:
            format_hint = "ISO 8601 or a Unix time between 1980 and next year. Pass --time-format, such as yyyyMMddHHmm"
        parse_error = build_time_error(
            "a timestamp that does not parse", f" as {format_hint}, pass another --time column, or pass --time none."
        )
        abbreviation = self.timestamp_column.unresolved_abbreviation
        if abbreviation is not None:
            zone_error = build_time_error(
                "an ambiguous or unknown time zone abbreviation",
                ": ",
                abbreviation,
                ". Pass the --timezone that uses it, such as Europe/London for BST, or write offsets such as +01:00.",
            )
            parse_error = sql.when(abbreviation.isNotNull(), zone_error).otherwise(parse_error)
        fallback = sql.when(self.timestamp_column.is_missing, on_missing_time).otherwise(parse_error).cast("int")
        return frame.select(*self.columns, sql.coalesce(self.timestamp_column.day, fallback).alias("day"))

    def find_last_day(self) -> datetime.date | None:
        """Scan the log and return the date of its latest event, or None if no row has a timestamp."""
        with locate_invalid_row(self.reopen, None):
            [(epoch_day,)] = self.select_events(None).select(sql.max("day")).collect()
        return None if epoch_day is None else self.to_snapshot_date(epoch_day)

    def to_snapshot_date(self, epoch_day: int) -> datetime.date:
        """Convert `epoch_day` to a snapshot date.

        Raises:
            InputError: The date is before year 1 or more than two days in the future. Otherwise one mistyped year
                would shift the entire window.
        """
        if to_epoch_day(datetime.date.min) <= epoch_day <= to_epoch_day(datetime.date.today()) + 2:
            return EPOCH + datetime.timedelta(epoch_day)
        raise InputError(
            f"{self.source.name} has a timestamp in the year {1970 + epoch_day // 365.2425:.0f} in column"
            f" {self.settings.time!r}, which is in the future or out of range. Pass --snapshot, or exclude the row with"
            " --where."
        )


def open_log(
    spark: SparkSession,
    location: Any,
    settings: LogSettings,
    slice_by: str | None = None,
    with_values: bool = False,
    arm: str | None = None,
) -> InteractionLog:
    """Open a log, resolve its columns, and apply --where and --min-value.

    Args:
        spark: The caller's session.
        location: A path, a catalog table name, or a Spark, pandas, Polars or Arrow table.
        settings: The column, format and filter options.
        slice_by: The column to select as `slice`, if any.
        with_values: Whether to select the --value column as `value`.
        arm: A further column to join from --user-table if the log lacks it.

    Returns:
        The log. Rows are validated later, when its events are scanned.

    Raises:
        InputError: The source cannot be read, or a column is missing, ambiguous or of an unsupported type.
        SettingsError: An option is invalid for this log.
        EmptySnapshotError: The location contains no data.
    """
    resolve_log = partial(
        _resolve_log, get_reader_session(spark, location, settings), location, settings, slice_by, with_values, arm
    )
    with locate_invalid_row(resolve_log, None):  # inferring the time format reads rows
        log = resolve_log(None)
    _warn_unused_options(log.source, settings, log.time, with_values)
    return log


def _resolve_log(
    spark: SparkSession,
    location: Any,
    settings: LogSettings,
    slice_by: str | None,
    with_values: bool,
    arm: str | None,
    numbering: RowNumbering | None,
) -> InteractionLog:
    source = open_source(spark, location, settings, slice_by, numbering, is_log=True)
    requested_user = settings.user or (None if source.has_header else "1")
    requested_item = settings.item or (None if source.has_header else "2")
    frame = explode_parallel_arrays(source.frame, requested_item, settings, source.file_column)
    frame = explode_enclosing_arrays(frame, "item", requested_item)
    schema = _get_visible_schema(frame)
    user = require_field(schema, "user", requested_user)
    item = require_field(schema, "item", requested_item)
    if user == item:
        raise SettingsError(f"--user and --item are both the column {user.name!r}. Pass two different columns.")
    columns = [cast_id_column(user).alias("user"), cast_id_column(item).alias("item")]
    time = None if settings.time == "none" else find_field(schema, "time", settings.time, required=bool(settings.time))
    label_columns = {setting: name for setting, name in (("slice_by", slice_by), ("arm", arm)) if name}
    joined_rows = join_attribute_columns(LogRows(frame, source, user, item, time), settings, label_columns)
    frame = joined_rows.frame
    has_stored_rows = frame is source.frame
    source = joined_rows.source
    condition = None
    masked_expressions = {}
    if settings.where:
        from popbias_spark.readers.filters import apply_where_filter  # sqlglot is slow to import

        filtered_rows = apply_where_filter(joined_rows, settings)
        frame = filtered_rows.frame
        condition = filtered_rows.condition
        masked_expressions["where"] = _mask_user_references(condition, joined_rows)

    extra_fields = {}
    value = require_field(schema, "value", settings.value) if settings.value else None
    if value:
        value_column = _cast_value_column(value, source)
        if settings.min_value is not None:
            frame = frame.where(value_column >= settings.min_value)
        if with_values:
            columns.append(value_column.alias("value"))
            extra_fields["value"] = value

    slice_field = require_field(_get_visible_schema(frame), "slice_by", slice_by) if slice_by else None
    if slice_field:
        if slice_field == user:
            raise SettingsError(
                "--slice-by is the user column, but a report must not contain user ids. Pass another column."
            )
        columns.append(cast_label_column(slice_field).alias("slice"))

    if time is None:
        unused_fields = [field for field in iter_leaf_fields(schema) if field not in (user, item, value)]
        _validate_missing_time_column(frame, settings, unused_fields)
    partition = require_field(schema, "day_partition", settings.day_partition) if settings.day_partition else None
    if "weight" in settings.sql_expressions:
        from popbias_spark.readers.event_weights import select_weights  # sqlglot is slow to import

        weighted_rows = select_weights(replace(joined_rows, frame=frame), settings)
        frame = weighted_rows.frame
        masked_expressions["weight"] = _mask_user_references(weighted_rows.expression, joined_rows)
        columns.append(weighted_rows.weight.alias("weight"))
        if weighted_rows.stored_field:
            extra_fields["weight"] = weighted_rows.stored_field

    @cache
    def parse_time_field(field: SchemaField) -> TimestampColumn:
        if field == time and condition and condition.timestamp_column:
            return condition.timestamp_column
        return parse_timestamp_column(frame, field, settings.time_format if field == time else None, settings)

    field_by_role = {"user": user, "item": item, "time": time, "value": value}
    column_names = {role: field and field.name for role, field in field_by_role.items()}
    return InteractionLog(
        source=source,
        settings=settings.model_copy(update=column_names | masked_expressions),
        id_rules=build_id_rules(source, settings),
        frame=frame,
        user=user,
        item=item,
        time=time,
        slice_field=slice_field,
        columns=columns,
        parse_time_field=parse_time_field,
        day_partition_field=partition,
        value_field=value,
        condition=condition,
        has_stored_rows=has_stored_rows,
        is_user_detected=settings.user is None,
        reopen=partial(_resolve_log, spark, location, settings, slice_by, with_values, arm),
        extra_fields=extra_fields,
    )


def _mask_user_references(expression: "ResolvedExpression", rows: LogRows) -> str:
    from popbias_spark.readers.user_references import mask_user_references  # sqlglot is slow to import

    return mask_user_references(expression.parsed, expression.fields, rows)


def _get_visible_schema(frame: DataFrame) -> types.StructType:
    return types.StructType([field for field in frame.schema if field.name != FILE_COLUMN])


def _warn_unused_options(
    source: DataSource, settings: LogSettings, time: SchemaField | None, with_values: bool
) -> None:
    """Log a warning for each option that is set although its prerequisite is not met."""
    needs_parsing = bool(time and isinstance(time.type, types.StringType | types.NumericType))
    # A model audit opens several logs, each of which may use a table, and --item-table is its catalogue.
    is_model_audit = hasattr(settings, "item_category")
    uses_item_table = is_model_audit or bool(settings.item_name) or "--item-table" in source.joined_sources
    uses_user_table = is_model_audit or "--user-table" in source.joined_sources
    column_use = "a column in --where or --slice-by that the log lacks"
    uses_values = with_values or settings.min_value is not None or settings.value == getattr(settings, "reward", None)
    prerequisites = {
        **dict.fromkeys(("delimiter", "header", "quotes", "multiline"), (source.is_delimited, "delimited text")),
        "value": (uses_values, "--min-value or --sparsity"),
        "day_partition": (time is not None, "a time column"),
        "time_format": (needs_parsing, "a string or numeric time column"),
        "item_table": (uses_item_table, f"--item-name, or {column_use}"),
        "user_table": (uses_user_table, column_use),
    }
    for name, (is_met, prerequisite) in prerequisites.items():
        if not is_met and getattr(settings, name) is not type(settings).model_fields[name].default:
            option = format_option_name(name)
            progress_logger.warning("%s has no effect on %s: it requires %s.", option, source.name, prerequisite)


def _cast_value_column(field: SchemaField, source: DataSource) -> Column:
    if not isinstance(field.type, types.NumericType | types.StringType | types.BooleanType):
        raise InputError(
            f"the --value column {field.name!r} has type {field.type.simpleString()}. Pass a numeric column."
        )
    number = try_cast(field.column, "double")
    error = build_error_column(
        source.file_column,
        f" has a value in column {field.name!r} that is missing, not a number, NaN, infinite or larger than",
        " 1e9 in magnitude. Correct it, or exclude such rows with --where.",
    )
    return sql.when(sql.abs(number) <= MAX_VALUE, number).otherwise(error)


def _validate_missing_time_column(frame: DataFrame, settings: LogSettings, unused_fields: list[SchemaField]) -> None:
    """Reject the options that need a time column, for a log that has none.

    --snapshot then only sets the report's date, which is safe unless one of `unused_fields` contains timestamps.
    """
    if settings.window:
        raise SettingsError("--window requires a time column, and none was found. Specify it with --time.")
    if settings.snapshot and settings.time is None and unused_fields:
        first_row = frame.select(*(field.column.cast("string") for field in unused_fields)).head() or ()
        for field, value in zip(unused_fields, first_row, strict=False):
            if is_timestamp_like(value):
                raise SettingsError(
                    f"--snapshot is ambiguous: column {field.name!r} may contain event timestamps. Specify it with"
                    " --time, or pass --time none to audit the entire log under that date."
                )
