"""Evaluate --weight in Spark. Its columns are typed like those of --where."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from popbias_spark.config.audit_settings import MAX_WEIGHT
from popbias_spark.config.log_settings import LogSettings
from popbias_spark.errors import SettingsError
from popbias_spark.readers.attribute_tables import LogRows
from popbias_spark.readers.condition_parser import Usage, is_column_reference, parse_condition
from popbias_spark.readers.filters import ResolvedExpression, build_checked_expression, resolve_expression
from popbias_spark.readers.log_columns import SchemaField
from popbias_spark.readers.sources import DataSource
from popbias_spark.spark.sql_utils import validate_query_plan
from popbias_spark.spark.task_errors import build_error_column


@dataclass(frozen=True)
class WeightedRows:
    """Rows and the expression of their weight.

    Attributes:
        frame: The rows, with the converted columns that `weight` reads.
        weight: A double. Evaluating it fails on a weight that is null, NaN, negative or above MAX_WEIGHT.
        stored_field: The field that --weight names, if it needs no conversion or computation.
        expression: --weight with its columns resolved.
    """

    frame: DataFrame
    weight: Column
    stored_field: SchemaField | None
    expression: ResolvedExpression


def select_weights(rows: LogRows, settings: LogSettings) -> WeightedRows:
    """Resolve --weight on `rows`. The parameters are those of `apply_where_filter`.

    Raises:
        SettingsError: The expression is invalid or not numeric.
    """
    parsed = parse_condition(settings.sql_expressions["weight"], "--weight", Usage.NUMBER)
    frame = rows.frame
    with resolve_expression(parsed, rows, settings) as expression:
        if expression.inputs:
            frame = frame.withColumns(expression.inputs)
        # A filter, unlike a projection, rejects aggregates, window functions and generators.
        validate_query_plan(frame.where(sql.expr(expression.typed.sql).isNull()))
        [result_field] = frame.select(sql.expr(expression.typed.sql)).schema
        if not isinstance(result_field.dataType, types.NumericType):
            raise SettingsError(
                f"--weight has type {result_field.dataType.typeName()}, but a weight must be a number. Write a numeric"
                " expression, such as if(condition, 5, 1)."
            )
        weight = build_checked_expression(expression.typed, rows.source, "--weight", lambda value: value.cast("double"))
    is_stored = is_column_reference(parsed.tree) and not expression.inputs
    stored_field = expression.fields[parsed.references[0].path] if is_stored else None
    is_skipped = rows.user.column.isNull() | rows.item.column.isNull()
    weight = sql.when(is_skipped, 0.0).otherwise(_build_weight_guard(weight, rows.source))
    return WeightedRows(frame, weight, stored_field, expression)


def _build_weight_guard(weight: Column, source: DataSource) -> Column:
    problem = (
        sql.when(weight.isNull(), "null. Give it a default, as in coalesce(weight, 1)")
        .when(weight < 0, "negative. Clamp it, as in greatest(weight, 0)")
        .otherwise(f"NaN or larger than {MAX_WEIGHT:,.0f}. Rescale it")
    )
    error = build_error_column(
        source.file_column, " has a row whose --weight is ", problem, ", or exclude such rows with --where."
    )
    return sql.when(weight.between(0, MAX_WEIGHT), weight).otherwise(error)
