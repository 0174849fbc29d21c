"""Translate a typed --where condition to Arrow expressions, if it has the same meaning there as in Spark.

That holds for AND, OR and NOT over comparisons of a column with literals of its own type.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import sqlglot
from pyspark.sql import types
from sqlglot import exp

from popbias_spark.readers import arrow_values
from popbias_spark.readers.arrow_expressions import (
    Call,
    Expression,
    StoredColumn,
    UnsupportedInputError,
    require_support,
)
from popbias_spark.readers.condition_parser import SQL_DIALECT, get_column_path
from popbias_spark.readers.condition_types import Conversion, ValueType
from popbias_spark.readers.filters import ResolvedExpression
from popbias_spark.readers.log_columns import SchemaField

# Escapes, double quotes, variables and comments depend on Spark's version or settings.
_VERSION_DEPENDENT_SYNTAX = re.compile(r"""[\\"]|\$\{|--|/\*""")
_COMPARISONS: dict[type[exp.Expr], Callable[..., pa.Array]] = {
    exp.EQ: pc.equal,
    exp.NEQ: pc.not_equal,
    exp.LT: pc.less,
    exp.LTE: pc.less_equal,
    exp.GT: pc.greater,
    exp.GTE: pc.greater_equal,
}
_TEXT_PARSERS: dict[ValueType, Callable[..., pa.Array]] = {
    ValueType.STRING: arrow_values.replace_tokens_with_null,
    ValueType.BOOLEAN: arrow_values.parse_boolean,
    ValueType.BIGINT: arrow_values.parse_integer,
    ValueType.DOUBLE: arrow_values.parse_double,
    ValueType.DATE: arrow_values.parse_date,
    ValueType.TIMESTAMP: arrow_values.parse_instant,
}
_NUMBER_PATTERNS = {ValueType.BIGINT: r"\d{1,18}", ValueType.DOUBLE: r"(?=.{1,15}$)\d+(\.\d+)?"}


@dataclass(frozen=True)
class _Operand:
    """A column's values and their type, which is None if no comparison with them is supported."""

    values: Expression
    type: ValueType | None


def translate_condition(condition: ResolvedExpression, is_utc: bool) -> list[list[Expression]]:
    """Translate `condition`, which Spark has analysed without an error.

    Args:
        condition: The resolved value of --where.
        is_utc: Whether the audit's time zone is UTC. The rules of another zone can differ between Java and Python.

    Returns:
        The conjuncts of the condition, followed by those of each alternative reading.

    Raises:
        UnsupportedInputError: The condition has any other operator, or a function.
    """
    operands = {path: _read_stored_operand(field, is_utc) for path, field in condition.fields.items()}
    for name, conversion in condition.typed.inputs.items():
        operands[name,] = _convert_operand(condition.fields[conversion.path], conversion, is_utc)
    readings = []
    for text in (condition.typed.sql, *(alternative.sql for alternative in condition.typed.alternatives)):
        require_support(not _VERSION_DEPENDENT_SYNTAX.search(text), "--where has double quotes, an escape or a comment")
        tree = sqlglot.parse_one(text, read=SQL_DIALECT).unnest()
        conjuncts = tree.flatten() if isinstance(tree, exp.And) else [tree]
        readings.append([_translate_predicate(conjunct, operands) for conjunct in conjuncts])
    return readings


def _read_stored_operand(field: SchemaField, is_utc: bool) -> _Operand:
    require_support(len(field.path) == 1, "--where has a nested field")
    column = StoredColumn(field.name)
    if field.type == types.StringType():
        return _Operand(Call(arrow_values.require_text, column), ValueType.STRING)
    if isinstance(field.type, types.BooleanType):
        return _Operand(column, ValueType.BOOLEAN)
    if isinstance(field.type, types.IntegralType):
        return _Operand(column, ValueType.BIGINT)
    if isinstance(field.type, types.DoubleType):
        return _Operand(Call(arrow_values.require_ordered, column), ValueType.DOUBLE)
    if isinstance(field.type, types.DateType):
        return _Operand(column, ValueType.DATE)
    is_timestamp = isinstance(field.type, types.TimestampType | types.TimestampNTZType)
    return _Operand(column, ValueType.TIMESTAMP if is_timestamp and is_utc else None)


def _convert_operand(field: SchemaField, conversion: Conversion, is_utc: bool) -> _Operand:
    is_time = conversion.type in (ValueType.DATE, ValueType.TIMESTAMP)
    is_supported = field.type == types.StringType() and conversion.type in _TEXT_PARSERS and (is_utc or not is_time)
    require_support(is_supported, f"--where converts a column to {conversion.type}")
    values = Call(_TEXT_PARSERS[conversion.type], StoredColumn(field.name), conversion.null_tokens)
    return _Operand(values, conversion.type)


def _translate_predicate(node: exp.Expr, operands: Mapping[tuple[str, ...], _Operand]) -> Expression:
    node = node.unnest()
    translate = partial(_translate_predicate, operands=operands)
    if isinstance(node, exp.And | exp.Or):
        function = arrow_values.is_all_true if isinstance(node, exp.And) else arrow_values.is_any_true
        return Call(function, *map(translate, node.flatten()))
    if isinstance(node, exp.Not):
        return Call(pc.invert, translate(node.this))
    is_bare_column = isinstance(node, exp.Column)
    column = node if is_bare_column else node.this
    require_support(isinstance(column, exp.Column) and get_column_path(column) in operands, "--where needs Spark")
    operand = operands[get_column_path(column)]
    if is_bare_column and operand.type is ValueType.BOOLEAN:
        return operand.values
    argument_names = {name for name, value in node.args.items() if value} - {"this", "negate"}
    predicate = _translate_comparison(node, argument_names, operand)
    return Call(pc.invert, predicate) if node.args.get("negate") else predicate


def _translate_comparison(node: exp.Expr, argument_names: set[str], operand: _Operand) -> Call:
    def compare_with(function: Callable[..., pa.Array], literal: exp.Expr) -> Call:
        return Call(function, operand.values, _translate_literal(literal, operand.type))

    if type(node) in _COMPARISONS:
        return compare_with(_COMPARISONS[type(node)], node.expression)
    if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
        return Call(pc.is_null, operand.values)
    if isinstance(node, exp.Between) and argument_names == {"low", "high"}:
        bounds = (compare_with(pc.greater_equal, node.args["low"]), compare_with(pc.less_equal, node.args["high"]))
        return Call(pc.and_kleene, *bounds)
    if isinstance(node, exp.In) and argument_names == {"expressions"}:
        literals = [_translate_literal(literal, operand.type) for literal in node.expressions]
        return Call(arrow_values.is_member, operand.values, pa.array(literals))
    if isinstance(node, exp.Like) and operand.type is ValueType.STRING:
        return Call(pc.match_like, operand.values, _translate_literal(node.expression, operand.type).as_py())
    raise UnsupportedInputError("--where needs Spark")


def _translate_literal(node: exp.Expr, value_type: ValueType | None) -> pa.Scalar:
    """Return the literal `node` as a `value_type`, if Spark compares it with such a column as that type."""
    if value_type is ValueType.BOOLEAN and isinstance(node, exp.Boolean):
        return pa.scalar(node.this)
    # Spark's versions differ on whether '' inside a string is a quote.
    if value_type is ValueType.STRING and node.is_string and "'" not in node.name:
        return pa.scalar(node.name, pa.large_string())
    if value_type in _NUMBER_PATTERNS:
        magnitude = node.this if isinstance(node, exp.Neg) else node
        is_number = isinstance(magnitude, exp.Literal) and not magnitude.is_string
        if is_number and re.fullmatch(_NUMBER_PATTERNS[value_type], magnitude.name, re.ASCII):
            number = int(magnitude.name) if value_type is ValueType.BIGINT else float(magnitude.name)
            return pa.scalar(number if magnitude is node else 0 - number)
    if value_type in (ValueType.DATE, ValueType.TIMESTAMP):
        is_date_literal = isinstance(node, exp.Cast) and node.to.is_type("date")
        literal = node.this if is_date_literal else node
        is_date = is_date_literal or value_type is ValueType.DATE
        # Spark discards an offset in a comparison with a TIMESTAMP_NTZ.
        pattern = arrow_values.DATE_PATTERN if is_date else rf"{arrow_values.DATE_PATTERN}([T ][\d:.]+)?"
        if literal.is_string and re.fullmatch(pattern, literal.name):
            return _TEXT_PARSERS[value_type](pa.array([literal.name], pa.large_string()))[0]
    raise UnsupportedInputError("--where compares a column with something other than a literal of its type")
