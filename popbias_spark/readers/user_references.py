"""Find the columns of a SQL expression, such as a referrer, that are compared with user ids.

The result is part of `selection_id`, so it must not depend on the snapshot. It is derived from the unfiltered log.
"""

import re

from pyspark.sql import functions as sql
from pyspark.sql import types

from popbias_spark.readers.attribute_tables import LogRows
from popbias_spark.readers.condition_parser import ColumnPath, ParsedCondition
from popbias_spark.readers.condition_redaction import list_predicate_literals, mask_predicate_literals
from popbias_spark.readers.id_columns import cast_number_to_string
from popbias_spark.readers.label_privacy import find_user_ids, select_user_like_values
from popbias_spark.readers.log_columns import SchemaField
from popbias_spark.readers.user_id_matching import UserIdProbe, has_user_reference_name, is_integer_text
from popbias_spark.redaction import USER_LIKE_NAME_PATTERN

_SAMPLE_ROW_COUNT = 1000
# Words, numbers of under five digits, decimals, versions and dates. Filters on these are common, and cost no job.
_ORDINARY_LITERAL = re.compile(r"\D*|-?\d{1,4}|[\d.]*\.\d*|(19|20)\d\d(-\d\d\b.*|[01]\d([0-3]\d)?)")


def mask_user_references(expression: ParsedCondition, fields: dict[ColumnPath, SchemaField], rows: LogRows) -> str:
    """Return the text of `expression`, without the literals of the predicates on other columns that hold user ids.

    No job runs unless a literal could be an id, and the user column is scanned only if one resembles its values.

    Args:
        expression: --where or --weight.
        fields: The fields of its references.
        rows: The rows that it applies to.
    """
    literals_by_path: dict[ColumnPath, set[str]] = {}
    for reference in expression.references:
        field = fields[reference.path]
        is_masked_by_name = field.overlaps(rows.user) or re.fullmatch(USER_LIKE_NAME_PATTERN, field.name)
        # A joined column is validated when it is joined.
        is_joined = rows.source.get_column_source(field.path[0]) is not rows.source
        if not reference.can_match_literal or is_masked_by_name or is_joined or field in (rows.item, rows.time):
            continue
        literals = {literal.strip("%") for literal in list_predicate_literals(expression.text, reference.start)}
        if not has_user_reference_name(reference.path[-1]):
            literals = {literal for literal in literals if not _ORDINARY_LITERAL.fullmatch(literal)}
        literals_by_path.setdefault(reference.path, set()).update(literals)

    text = expression.text
    for path, literals in literals_by_path.items():
        if literals and _is_compared_with_user_ids(fields[path], path[-1], literals, rows):
            text = mask_predicate_literals(text, ".".join(path))
    return text


def _is_compared_with_user_ids(field: SchemaField, name: str, literals: set[str], rows: LogRows) -> bool:
    """Return whether the first values of `field` are user ids, or one of `literals` is a user id like `u17`."""
    literals = select_user_like_values(literals, rows.frame, rows.user)
    if not literals:
        return False
    values = field.column
    if isinstance(field.type, types.ArrayType | types.MapType):
        values = sql.explode(sql.map_values(values) if isinstance(field.type, types.MapType) else values)
    text = sql.trim(cast_number_to_string(sql.col("value")))
    sample = rows.frame.select(values.alias("value")).where(text != "").select(text).head(_SAMPLE_ROW_COUNT)
    probe = UserIdProbe(name, [value for (value,) in sample])
    # A word or a number can equal a user id by chance.
    distinctive_literals = {value for value in literals if re.search(r"\d", value) and not is_integer_text(value)}
    user_ids = find_user_ids({*probe.ids, *distinctive_literals}, rows.frame, rows.user)
    return probe.are_values_user_ids(user_ids) or not distinctive_literals.isdisjoint(user_ids)
