"""Join the columns of --item-table and --user-table that an option names to the rows of a log."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from popbias_spark.config.log_settings import LogSettings
from popbias_spark.config.settings_base import format_option_name
from popbias_spark.errors import InputError, SettingsError
from popbias_spark.kernels.id_normalization import IdRules
from popbias_spark.readers.id_columns import build_id_rules, cast_label_column, cast_number_to_string, format_id_column
from popbias_spark.readers.label_privacy import (
    are_labels_user_ids,
    has_user_column_name,
    is_identifying_user_attribute,
)
from popbias_spark.readers.log_columns import (
    SchemaField,
    describe_column_names,
    find_field,
    iter_leaf_fields,
    require_field,
)
from popbias_spark.readers.sources import DataSource, open_source
from popbias_spark.spark.compatibility import copy_plan_to_session, is_connect
from popbias_spark.spark.sql_utils import quote_spark_identifier

_KEY_COLUMN = "_popbias_key"
_SAMPLE_ROW_COUNT = 1000


@dataclass(frozen=True)
class AttributeTable:
    """--item-table or --user-table."""

    # "item" or "user"
    role: str
    source: DataSource
    key: SchemaField

    @property
    def option(self) -> str:
        """The command-line option of the table."""
        return format_option_name(f"{self.role}_table")

    @property
    def id_rules(self) -> IdRules:
        """The normalization rules of the table's ids. The log's --missing does not apply to them."""
        return build_id_rules(self.source, LogSettings())

    def select_keyed_rows(self, *columns: Column) -> DataFrame:
        """Select the id as text, followed by `columns`, from the rows that have an id."""
        rows = self.source.frame.select(format_id_column(self.key, self.id_rules).alias(_KEY_COLUMN), *columns)
        return rows.where(~sql.col(_KEY_COLUMN).isin("", *self.id_rules.missing_markers))


@dataclass(frozen=True)
class LogRows:
    """The rows of a log, and its id and time columns."""

    frame: DataFrame
    source: DataSource
    user: SchemaField
    item: SchemaField
    time: SchemaField | None


@dataclass(frozen=True)
class _ColumnRequest:
    """A name in an option that is not a column of the log."""

    setting: str
    name: str
    # Whether a report can contain a value of the column: as a label, or as a literal of the stored expression.
    discloses_values: bool
    # The lower-case components of a name in a SQL expression. Empty for an option whose value is a column name.
    sql_path: tuple[str, ...] = ()


def open_attribute_table(
    spark: SparkSession, settings: LogSettings, role: str, log_id_field: SchemaField, label_column: str | None = None
) -> AttributeTable:
    """Open --item-table or --user-table, and find its id column.

    Args:
        spark: The session that reads the log.
        settings: The table's location and encoding.
        role: "item" or "user".
        log_id_field: The log's column for `role`. The table's id column has its name, a conventional name or the name
            "id". Without a header it is the first.
        label_column: A column of free text, whose invalid bytes are replaced instead of rejected.

    Raises:
        InputError: The table cannot be read, or has no id column.
    """
    # Header detection fails on a table that has only text. Only an item table is useful without column names.
    header = True if role == "user" else None
    table_settings = LogSettings(encoding=settings.encoding, header=header, item="1", user="1", item_name=label_column)
    source = open_source(spark, getattr(settings, f"{role}_table"), table_settings)
    if is_connect(spark):
        source = replace(source, frame=copy_plan_to_session(source.frame, spark))
    log_name = log_id_field.path[-1]
    candidates = (find_field(source.schema, role, name, required=False) for name in (log_name, None, "id"))
    key = next(filter(None, candidates), None) if source.has_header else require_field(source.schema, role, "1")
    if not key:
        raise InputError(f"{source.name} has no {role} id column. Name that column {log_name!r}, as in the log.")
    return AttributeTable(role, source, key)


def join_attribute_columns(log: LogRows, settings: LogSettings, label_columns: dict[str, str]) -> LogRows:
    """Left-join the columns that the options name and the log lacks. If there are none, no table is opened.

    Args:
        log: The unfiltered rows.
        settings: The tables, and the SQL expressions that can use their columns.
        label_columns: By setting name, the columns whose values become labels: --slice-by and --arm.

    Returns:
        The same rows with those columns, which are null for an id that the table lacks. The source has the tables'
        versions too.

    Raises:
        InputError: A table cannot be read, has none of the log's ids, or has conflicting values for an id.
        SettingsError: A column is in both tables, or would put user ids into the report.
    """
    log_id_fields = {"item": log.item, "user": log.user}
    roles = [role for role in log_id_fields if getattr(settings, f"{role}_table") is not None]
    requests = list(_iter_column_requests(log.frame.schema, settings, label_columns)) if roles else []
    if not requests:
        return log
    tables = [open_attribute_table(log.frame.sparkSession, settings, role, log_id_fields[role]) for role in roles]
    column_names_by_role: defaultdict[str, set[str]] = defaultdict(set)
    for request in dict.fromkeys(requests):
        match = _resolve_request(request, tables, log)
        if match:
            table, field = match
            _reject_user_ids(request, table, field, log)
            column_names_by_role[table.role].add(field.path[0])

    frame = log.frame
    source = log.source
    for table in tables:
        column_names = sorted(column_names_by_role[table.role])
        if column_names:
            log_key = format_id_column(log_id_fields[table.role], build_id_rules(log.source, settings))
            _require_any_log_id(table, log.frame.select(log_key.alias(_KEY_COLUMN)))
            attributes = _select_unique_rows(table, column_names)
            frame = frame.withColumn(_KEY_COLUMN, log_key).join(attributes, _KEY_COLUMN, "left").drop(_KEY_COLUMN)
            source = source.attach_joined_source(table.option, replace(table.source, frame=attributes))
    return replace(log, frame=frame, source=source)


def _iter_column_requests(
    schema: types.StructType, settings: LogSettings, label_columns: dict[str, str]
) -> Iterator[_ColumnRequest]:
    for setting, name in label_columns.items():
        if not name.isdecimal() and not find_field(schema, setting, name, required=False):
            yield _ColumnRequest(setting, name, discloses_values=True)
    log_names = {name.lower() for name in schema.names}
    for setting, text in settings.sql_expressions.items():
        from popbias_spark.readers.condition_parser import parse_condition  # sqlglot is slow to import

        for reference in parse_condition(text, format_option_name(setting)).references:
            if reference.path[0] not in log_names:
                yield _ColumnRequest(setting, ".".join(reference.path), reference.can_match_literal, reference.path)


def _resolve_request(
    request: _ColumnRequest, tables: Sequence[AttributeTable], log: LogRows
) -> tuple[AttributeTable, SchemaField] | None:
    """Find the table and the field of `request`. None leaves an unknown name in an expression to its own validation."""
    option = format_option_name(request.setting)
    log_names = {name.lower() for name in log.frame.columns}
    matches = []
    searched_fields = list(iter_leaf_fields(log.frame.schema))
    for table in tables:
        if request.setting == "arm" and table.role != "user":
            continue
        schema = types.StructType([field for field in table.source.schema if field.name.lower() not in log_names])
        searched_fields += iter_leaf_fields(schema)
        field = _find_requested_field(request, schema)
        if field:
            matches.append((table, field))
    if len(matches) > 1:
        raise SettingsError(
            f"the {option} column {matches[0][1].name!r} is in both --item-table and --user-table. Rename it in one."
        )
    if not matches and not request.sql_path:
        column_names = describe_column_names([field.name for field in searched_fields])
        raise InputError(f"there is no column {request.name!r} for {option}. {column_names} Select one with {option}.")
    return matches[0] if matches else None


def _find_requested_field(request: _ColumnRequest, schema: types.StructType) -> SchemaField | None:
    if not request.sql_path:
        return find_field(schema, request.setting, request.name, required=False)
    requested_field = SchemaField(request.sql_path, types.NullType())
    for field in iter_leaf_fields(schema):
        if replace(field, path=tuple(map(str.lower, field.path))).overlaps(requested_field):
            return field
    return None


def _reject_user_ids(request: _ColumnRequest, table: AttributeTable, field: SchemaField, log: LogRows) -> None:
    """Raise SettingsError if this use of `field` could store a user id. Only the log's user column is redacted."""
    is_user_key = table.role == "user" and field == table.key
    is_identifying = is_user_key or has_user_column_name(field, log.source, log.user)
    if request.discloses_values and not is_identifying:
        values = sql.explode(field.column) if isinstance(field.type, types.ArrayType) else cast_label_column(field)
        rows = table.select_keyed_rows(values.alias("label"))
        label = sql.trim(cast_number_to_string(sql.col("label")))
        is_present = ~label.isin("", "NaN", *table.id_rules.missing_markers)
        rows = rows.select(sql.col(_KEY_COLUMN).alias("id"), sql.when(is_present, label).alias("label"))
        if table.role == "user":
            is_identifying = is_identifying_user_attribute(rows)
        else:
            pairs = [(item, label) for item, label in rows.dropna().head(_SAMPLE_ROW_COUNT)]
            is_identifying = are_labels_user_ids(field.name, pairs, log.frame, log.user, log.item)
    if is_identifying:
        remedy = "Pass a coarser column, such as a country."
        if request.sql_path:
            remedy = f"Use the log's column {log.user.name!r}, whose values are masked, or add a flag to the table."
        raise SettingsError(
            f"{format_option_name(request.setting)} uses column {field.name!r} of {table.option}, whose values identify"
            f" users, but a report must not contain user ids. {remedy}"
        )


def _require_any_log_id(table: AttributeTable, log_keys: DataFrame) -> None:
    """Raise InputError if `log_keys` has rows, and none is an id of `table`. Its first rows usually suffice."""
    table_keys = table.select_keyed_rows()
    for keys in (log_keys.limit(_SAMPLE_ROW_COUNT), log_keys):
        if keys.join(table_keys, _KEY_COLUMN, "semi").head():
            return
    if log_keys.head():
        raise InputError(
            f"{table.option} {table.source.name} has none of the log's {table.role} ids in its column"
            f" {table.key.name!r}. Write the ids as the log does. An integer column, for example, drops leading zeros."
        )


def _select_unique_rows(table: AttributeTable, column_names: list[str]) -> DataFrame:
    """Select the columns `column_names` with one row per id.

    Raises:
        InputError: An id has several values in one of the columns. Null counts as a value.
    """
    columns = [sql.col(quote_spark_identifier(name)) for name in column_names]
    # Spark cannot compare maps, so values are compared as JSON.
    value_counts = [sql.count_distinct(sql.to_json(sql.struct(column))) for column in columns]
    counts_by_id = table.select_keyed_rows(*columns).groupBy(_KEY_COLUMN).agg(sql.array(*value_counts).alias("counts"))
    conflicts = (sql.count_if(sql.col("counts")[index] > 1) for index in range(len(columns)))
    [conflict_counts] = counts_by_id.select(*conflicts).collect()
    for name, conflict_count in zip(column_names, conflict_counts, strict=True):
        if conflict_count:
            raise InputError(
                f"{table.option} {table.source.name} has conflicting values in column {name!r} for {conflict_count:,}"
                f" of its {table.role} ids. Null counts as a value. Reduce the table to one row per {table.role}."
            )
    return table.select_keyed_rows(*columns).dropDuplicates([_KEY_COLUMN])
