"""Evaluate --where, or the SQL expression of another option, in Spark on typed values."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import and_, or_

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from popbias_spark.config.log_settings import LogSettings
from popbias_spark.errors import InputError, SettingsError
from popbias_spark.readers.attribute_tables import LogRows
from popbias_spark.readers.condition_parser import (
    MAX_EXACT_DOUBLE,
    ColumnPath,
    ColumnReference,
    ParsedCondition,
    Usage,
    parse_condition,
)
from popbias_spark.readers.condition_redaction import is_user_path
from popbias_spark.readers.condition_types import (
    AlternativeReading,
    Conversion,
    SourceColumn,
    TypedCondition,
    ValueType,
    assign_types,
)
from popbias_spark.readers.log_columns import SchemaField, describe_column_names, iter_leaf_fields
from popbias_spark.readers.sources import DataSource
from popbias_spark.readers.timestamps import TimestampColumn, parse_timestamp_column
from popbias_spark.readers.user_id_matching import has_user_reference_name
from popbias_spark.redaction import USER_LIKE_NAME_PATTERN
from popbias_spark.spark.compatibility import try_cast
from popbias_spark.spark.sql_utils import quote_spark_identifier, summarise_spark_error, validate_query_plan
from popbias_spark.spark.task_errors import build_error_column

_SAMPLE_SIZE = 2000
_AMBIGUOUS_MISSING_TOKENS = ("NA", "None")
_TIME_TYPES = (ValueType.DATE, ValueType.TIMESTAMP)
_KIND_BY_STORED_TYPES = {
    (types.StringType, types.VarcharType, types.CharType): Usage.STRING,
    (types.NumericType,): Usage.NUMBER,
    (types.BooleanType,): Usage.BOOLEAN,
    (types.DateType, types.TimestampType, types.TimestampNTZType): Usage.TIME,
}
# For each type, the values that it accepts, and the type of a cast that accepts more.
_EXPECTED_VALUES = {
    ValueType.BOOLEAN: ("a boolean", "boolean"),
    ValueType.BIGINT: ("a 64-bit integer", "double"),
    ValueType.DECIMAL: ("a number of up to 20 digits", "double"),
    ValueType.DOUBLE: ("a number that a double holds exactly", "decimal(38,18)"),
    ValueType.DATE: ("a date", "timestamp"),
    ValueType.TIMESTAMP: ("a time", "timestamp"),
}


@dataclass(frozen=True)
class ResolvedExpression:
    """An expression whose columns are resolved and typed."""

    parsed: ParsedCondition
    typed: TypedCondition
    fields: dict[ColumnPath, SchemaField]
    # The columns to add to the frame, so that it can evaluate `typed`.
    inputs: dict[str, Column]
    # The time column if the expression parsed it. The rows that match --where alone might not reveal its format.
    timestamp_column: TimestampColumn | None


@dataclass(frozen=True)
class FilteredRows:
    """The rows that match --where, and its condition."""

    frame: DataFrame
    condition: ResolvedExpression


def apply_where_filter(rows: LogRows, settings: LogSettings) -> FilteredRows:
    """Filter `rows` by --where. A small job samples each text column that the condition may use as another type.

    Args:
        rows: The unfiltered rows. Their source tells whether its strings are untyped text.
        settings: The condition, the time options and the missing-value tokens.

    Returns:
        The matching rows. Evaluating them fails on a value that is not of its column's type, and on a row whose
        selection is ambiguous.

    Raises:
        SettingsError: The condition is invalid. If it references a column of users, the message quotes no part of it.
    """
    condition = parse_condition(settings.where or "")
    frame = rows.frame
    with resolve_expression(condition, rows, settings) as expression:
        predicate = _build_predicate(expression.typed, rows.source)
        if expression.inputs:  # Spark Connect rejects an empty `withColumns`
            frame = frame.withColumns(expression.inputs).where(predicate).drop(*expression.inputs)
        else:
            frame = frame.where(predicate)
        return FilteredRows(validate_query_plan(frame), expression)


@contextmanager
def resolve_expression(
    condition: ParsedCondition, rows: LogRows, settings: LogSettings
) -> Iterator[ResolvedExpression]:
    """Resolve and type the columns of `condition`. The other parameters are those of `apply_where_filter`.

    Raises:
        SettingsError: The expression is invalid, or Spark fails to analyse a query in the `with` block.
    """
    option = condition.option
    frame = rows.frame
    paths = [reference.path for reference in condition.references]
    may_contain_ids = any(is_user_path(path, rows.user.name) or _has_user_column_name(path) for path in paths)
    schema = frame.schema
    try:
        fields = {
            reference.path: _resolve_reference(frame, schema, condition, reference, may_contain_ids)
            for reference in condition.references
        }
        columns = {path: _describe_column(rows, field, settings) for path, field in fields.items()}
        typed_condition = assign_types(condition, columns, option)
        time_paths = {
            conversion.path for conversion in typed_condition.inputs.values() if conversion.type in _TIME_TYPES
        }
        parsed_times = {
            fields[path]: _parse_time_column(frame, fields[path], columns[path], settings, option)
            for path in time_paths
            if _is_time_parser_required(columns[path], settings)
        }
        inputs = {}
        for name, conversion in typed_condition.inputs.items():
            field = fields[conversion.path]
            inputs[name] = _convert_column(field, conversion, parsed_times.get(field), rows.source, option)
        timestamp_column = parsed_times.get(rows.time) if rows.time else None
        yield ResolvedExpression(condition, typed_condition, fields, inputs, timestamp_column)
    except AnalysisException as error:  # includes ParseException
        reason = summarise_spark_error(error).partition(" Did you mean")[0]
        if may_contain_ids:
            reason = reason.partition(" ")[0]  # the text after the error class can contain a user id
        elif "_popbias_input" in reason:
            for name, conversion in reversed(list(typed_condition.inputs.items())):
                reason = reason.replace(name, columns[conversion.path].name)
        raise SettingsError(f"{option} is not a valid Spark SQL expression on this log: {reason}") from None


def _has_user_column_name(path: ColumnPath) -> bool:
    """Return whether `path` has a name such as `device_id` or `referrer`."""
    return bool(re.fullmatch(USER_LIKE_NAME_PATTERN, path[-1])) or has_user_reference_name(path[-1])


def _resolve_reference(
    frame: DataFrame,
    schema: types.StructType,
    condition: ParsedCondition,
    reference: ColumnReference,
    may_contain_ids: bool,
) -> SchemaField:
    """Find the field that `reference` names, after any table qualifier."""
    for qualifier_length in range(len(reference.path)):
        field = _find_nested_field(schema, reference.path[qualifier_length:], ())
        if field and qualifier_length:
            validate_query_plan(frame.select(sql.expr(condition.text[reference.start : reference.stop])))
        if field:
            return field
    # An unquoted user id parses as a column name.
    dotted_path = ".".join(reference.path)
    may_be_id = re.search(r"[\d@]", dotted_path) or (may_contain_ids and not _has_user_column_name(reference.path))
    name = f"at character {reference.start + 1}" if may_be_id else repr(dotted_path)
    column_names = describe_column_names([field.name for field in iter_leaf_fields(schema)])
    raise SettingsError(
        f"the name {name} in {condition.option} is not a column of this log. Put strings in single quotes."
        f" {column_names}"
    )


def _find_nested_field(data_type: types.DataType, path: ColumnPath, prefix: tuple[str, ...]) -> SchemaField | None:
    """Follow `path` through structs and arrays, as Spark does. A path into a map resolves to the map."""
    if not path:
        return SchemaField(prefix, data_type)
    if isinstance(data_type, types.ArrayType):
        element = _find_nested_field(data_type.elementType, path, prefix)
        return SchemaField(element.path, types.ArrayType(element.type)) if element else None
    if isinstance(data_type, types.MapType):
        return SchemaField(prefix, data_type)
    members = data_type.fields if isinstance(data_type, types.StructType) else []
    member = next((member for member in members if member.name.lower() == path[0]), None)
    return _find_nested_field(member.dataType, path[1:], (*prefix, member.name)) if member else None


def _describe_column(rows: LogRows, field: SchemaField, settings: LogSettings) -> SourceColumn:
    source = rows.source.get_column_source(field.path[0])
    is_id = field in (rows.user, rows.item)
    is_time = field == rows.time
    is_array = isinstance(field.type, types.ArrayType)
    value_type = field.type.elementType if isinstance(field.type, types.ArrayType) else field.type
    kinds = (kind for classes, kind in _KIND_BY_STORED_TYPES.items() if isinstance(value_type, classes))
    is_partition_key = field.name.lower() in source.partition_keys
    missing_tokens = settings.missing_tokens if source.is_delimited and not is_partition_key else ()
    if is_time:
        missing_tokens = ("", "NaT", *settings.missing_tokens)
    has_default_tokens = settings.missing is None and not is_id and not is_time

    def read_sample() -> list[str]:
        values = rows.frame.select((sql.explode(field.column) if is_array else field.column).alias("value"))
        text = sql.trim(sql.col("value").cast("string"))
        return [value for (value,) in values.where(~text.isin("", *missing_tokens)).select(text).head(_SAMPLE_SIZE)]

    return SourceColumn(
        name=field.name,
        stored_kind=next(kinds, Usage.ANY),
        read_sample=read_sample,
        is_untyped=source.is_text or is_partition_key,
        is_array=is_array,
        is_event_time=is_time,
        is_timestamp_ntz=isinstance(field.type, types.TimestampNTZType),
        missing_tokens=missing_tokens,
        ambiguous_tokens=_AMBIGUOUS_MISSING_TOKENS if has_default_tokens else (),
    )


def _convert_column(
    field: SchemaField, conversion: Conversion, parsed_time: TimestampColumn | None, source: DataSource, option: str
) -> Column:
    """Build the expression for one input of a typed condition."""
    if conversion.type is ValueType.STRING:
        is_missing = field.column.isin(*conversion.null_tokens)
        return sql.when(~is_missing, field.column) if conversion.null_tokens else field.column
    expected_value, wider_type = _EXPECTED_VALUES[conversion.type]
    name = quote_spark_identifier(*field.path)
    source = source.get_column_source(field.path[0])
    # A filter that reads the file column cannot prune partitions.
    location = source.name if field.name.lower() in source.partition_keys else source.file_column
    error = build_error_column(
        location,
        f" has a value in column {field.name!r} that is not {expected_value}, as {option} requires. Write"
        f" try_cast({name} AS {wider_type}) for null where it is none, or cast({name} AS string) to compare text.",
    )

    def convert_value(stored_value: Column) -> Column:
        text = sql.trim(stored_value.cast("string"))
        is_missing = stored_value.isNull() | text.isin("", *conversion.null_tokens)
        if parsed_time and conversion.type in _TIME_TYPES:
            is_missing |= parsed_time.is_missing
            value = _convert_instant(parsed_time.build_instant(), conversion.type)
        else:
            value = _parse_scalar(text, conversion)
        return sql.when(~is_missing, value if conversion.is_lenient else sql.coalesce(value, error))

    is_array = isinstance(field.type, types.ArrayType)
    return sql.transform(field.column, convert_value) if is_array else convert_value(field.column)


def _parse_scalar(text: Column, conversion: Conversion) -> Column:
    """Parse `text` as `conversion.type`, or to null.

    It uses no regular expression, since Spark 4.2 does not push such a filter down to prune partitions.
    """
    if conversion.type in _TIME_TYPES:
        return _convert_instant(try_cast(sql.when(sql.length(text) >= 10, text), "timestamp"), conversion.type)
    value = try_cast(text, conversion.type.value)
    if conversion.type is not ValueType.DOUBLE:
        return value
    # Java also parses 5d, 5f and 0x1p3 as doubles.
    has_suffix = sql.substring(text, -1, 1).isin(*"dDfF") & (sql.abs(value) != float("inf"))
    is_valid = ~has_suffix & ~text.contains("x")
    if not conversion.allows_rounding:
        is_float_notation = text.contains(".") | sql.lower(text).contains("e")
        is_valid &= (sql.length(text) < 16) | (sql.abs(value) < MAX_EXACT_DOUBLE) | is_float_notation
    return sql.when(is_valid, value)


def _convert_instant(instant: Column, value_type: ValueType) -> Column:
    """Convert `instant` to one of `_TIME_TYPES`, or to null if that would discard a time of day."""
    if value_type is ValueType.TIMESTAMP:
        return instant
    date = instant.cast("date")
    return sql.when(date.cast("timestamp") == instant, date)


def _is_time_parser_required(column: SourceColumn, settings: LogSettings) -> bool:
    """Return whether the times in `column` need more than a cast. ISO dates, the usual partition keys, do not."""
    if column.is_event_time and settings.time_format:
        return True
    return not column.is_array and not all(re.fullmatch(r"\d{4}-\d\d-\d\d", value) for value in column.sample)


def _parse_time_column(
    frame: DataFrame, field: SchemaField, column: SourceColumn, settings: LogSettings, option: str
) -> TimestampColumn:
    if column.is_event_time:
        return parse_timestamp_column(frame, field, settings.time_format, settings)
    try:
        return parse_timestamp_column(frame, field, None, settings)
    except InputError:
        name = quote_spark_identifier(*field.path)
        raise InputError(
            f"the dates in column {field.name!r}, which {option} uses, have no unambiguous order of day, month and"
            f" year. Give their format, as in to_date({name}, 'd/M/yyyy'), or write cast({name} AS string) to compare"
            " text."
        ) from None


def _build_predicate(condition: TypedCondition, source: DataSource) -> Column:
    """Build the predicate of `condition`, which fails on a row that an alternative reading decides differently."""
    is_selected = sql.expr(condition.sql)
    if not condition.alternatives:
        return is_selected
    # Spark derives partition filters from the conjuncts that all readings share.
    is_candidate = reduce(or_, (sql.expr(alternative.sql) for alternative in condition.alternatives), is_selected)
    return is_candidate & build_checked_expression(condition, source, "--where", lambda value: value.eqNullSafe(True))


def build_checked_expression(
    condition: TypedCondition, source: DataSource, option: str, convert_result: Callable[[Column], Column]
) -> Column:
    """Build `convert_result` of `condition`, which fails on a row where an alternative reading gives another value."""
    value = convert_result(sql.expr(condition.sql))
    result = value
    for alternative in condition.alternatives:
        is_different = ~value.eqNullSafe(convert_result(sql.expr(alternative.sql)))
        error = build_error_column(source.file_column, _format_ambiguity_error(alternative, option))
        result = sql.when(_detect_applicable_rows(alternative) & is_different, error).otherwise(result)
    return result


def _detect_applicable_rows(alternative: AlternativeReading) -> Column:
    """Build a predicate for the rows that have an ambiguous token, or whose text has the alternative type."""
    pairs = [(sql.col(name), sql.col(other_name)) for name, other_name in alternative.substitutions]
    if alternative.reads_tokens_as_text:
        return reduce(or_, (value.isNull() & other.isNotNull() for value, other in pairs))
    return reduce(and_, (value.isNull() | other.isNotNull() for value, other in pairs))


def _format_ambiguity_error(alternative: AlternativeReading, option: str) -> str:
    names = " or ".join(map(repr, alternative.column_names))
    text_remedy = f"cast({quote_spark_identifier(alternative.column_names[0])} AS string)"
    if alternative.reads_tokens_as_text:
        return (
            f" has NA or None in column {names}, and {option} depends on whether that is null or text. For null, list"
            f" it in --missing. For text, write {text_remedy}."
        )
    return (
        f" has a row that {option} evaluates differently if column {names} is read as text or as a number, boolean or"
        f" time. For text, write {text_remedy}. Otherwise remove the quotes from the number, or cast the column."
    )
