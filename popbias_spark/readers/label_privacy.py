"""Reject a label or attribute column whose values identify users, by its name or by its values."""

import json
import re
from collections.abc import Collection, Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from popbias_spark.errors import InputError
from popbias_spark.readers.id_columns import cast_id_column, cast_number_to_string
from popbias_spark.readers.log_columns import SchemaField, match_column_names
from popbias_spark.readers.sources import DataSource
from popbias_spark.readers.user_id_matching import UserIdProbe, is_integer_text
from popbias_spark.spark.compatibility import try_cast

_SAMPLE_PAIR_COUNT = 200
_SAMPLE_USER_COUNT = 1000
# Fewer distinct numbers than this can be users of their items by chance.
_MIN_NUMERIC_LABEL_COUNT = 5
_CHARACTER_CLASSES = (r"\d", r"[^\W\d]", r"\s", r"[^\w\s]")


def create_user_id_error(column: str) -> InputError:
    """Create the error for a label `column` that identifies users."""
    return InputError(
        f"column {column!r} contains user ids, or other values that identify users, which a report must not contain."
        " Pass a column that describes the items."
    )


def has_user_column_name(field: SchemaField, log_source: DataSource, log_user: SchemaField) -> bool:
    """Return whether `field` has a conventional name of a user column, or the name of the log's."""
    requested_names = (None, log_user.name) if log_source.has_header else (None,)
    return any(match_column_names([field.name], "user", name) for name in requested_names)


def is_user_identifier(frame: DataFrame) -> bool:
    """Scan `frame` and return whether its `label` is constant per `user` and nearly unique, as an email address is."""
    label_ranges = frame.groupBy("user").agg(sql.min("label").alias("first"), sql.max("label").alias("last"))
    [(user_count, constant_count, label_count)] = label_ranges.select(
        sql.count("*"), sql.count_if(sql.col("first") == sql.col("last")), sql.count_distinct("first")
    ).collect()
    return bool(constant_count >= 0.9 * user_count and 2 * label_count >= user_count)


def is_identifying_user_attribute(rows: DataFrame) -> bool:
    """Scan a user table's text columns `id` and `label`, and return whether the labels identify users.

    They do if they are nearly unique, like email addresses, or are the table's ids, like those of referrers. Integers
    such as ages overlap with dense ids by chance, so they count as ids only where the ids are sparse.
    """
    label = sql.col("label")
    number = try_cast(label, "bigint")
    pairs = rows.dropna().distinct()
    [(pair_count, copy_count, label_count, number_count, minimum, maximum)] = pairs.select(
        sql.count("*"),
        sql.count_if(label == sql.col("id")),
        sql.count_distinct(label),
        sql.count(number),
        sql.min(number),
        sql.max(number),
    ).collect()
    has_many_labels = label_count >= _MIN_NUMERIC_LABEL_COUNT
    if copy_count > 0.9 * pair_count or (has_many_labels and label_count >= 0.9 * pair_count):
        return True
    is_numeric = number_count == pair_count
    if is_numeric and not has_many_labels:
        return False
    ids = rows.select("id").distinct()
    match_count = ids.intersect(pairs.select("label")).count()
    if not is_numeric:
        return bool(2 * match_count > label_count)
    ids_in_range = ids.where(try_cast(sql.col("id"), "bigint").between(minimum, maximum))
    return bool(match_count >= 0.9 * label_count and 4 * ids_in_range.count() < maximum - minimum)


def are_labels_user_ids(
    column_name: str,
    pairs: Sequence[tuple[str, str]],
    log_frame: DataFrame,
    log_user: SchemaField,
    log_item: SchemaField,
) -> bool:
    """Return whether the labels of the (item id, label) `pairs` from `column_name` are user ids of `log_frame`.

    They are if `UserIdProbe` finds so, or if they are numbers and nearly every pair is an interaction. The log is
    scanned only if most labels resemble its first user ids.
    """
    sample = [(item, label.removesuffix(".0")) for item, label in pairs[:: max(len(pairs) // _SAMPLE_PAIR_COUNT, 1)]]
    labels = {label for _, label in sample}
    probe = UserIdProbe(column_name, labels)
    can_be_interactions = all(map(is_integer_text, labels)) and len(labels) >= _MIN_NUMERIC_LABEL_COUNT
    if not probe.ids and not can_be_interactions:
        return False
    if 2 * len(select_user_like_values(labels, log_frame, log_user)) <= len(labels):
        return False

    events = log_frame.select(_format_ids(log_user).alias("user"), _format_ids(log_item).alias("item"))
    sampled_item = sql.when(sql.col("item").isin([item for item, _ in sample]), sql.col("item"))
    rows = _select_users(events, {*labels, *probe.ids})
    items_by_user = {
        user: set(items) for user, items in rows.groupBy("user").agg(sql.collect_set(sampled_item)).collect()
    }
    interaction_count = sum(item in items_by_user.get(label, ()) for item, label in sample)
    return probe.are_values_user_ids(set(items_by_user)) or (
        can_be_interactions and interaction_count >= 0.95 * len(sample)
    )


def select_user_like_values(values: Collection[str], log_frame: DataFrame, log_user: SchemaField) -> set[str]:
    """Return those of `values` that have the character classes of one of the log's first user ids."""
    first_users = log_frame.select(_format_ids(log_user).alias("user")).dropna().head(_SAMPLE_USER_COUNT)
    user_signatures = {_find_character_classes(user) for (user,) in first_users}
    return {value for value in values if _find_character_classes(value) in user_signatures}


def find_user_ids(values: Collection[str], log_frame: DataFrame, log_user: SchemaField) -> set[str]:
    """Return those of `values` that are user ids. Unless `values` is empty, this scans the log's user column."""
    if not values:
        return set()
    users = log_frame.select(_format_ids(log_user).alias("user"))
    return {user for (user,) in _select_users(users, values).distinct().collect()}


def _select_users(rows: DataFrame, user_ids: Collection[str]) -> DataFrame:
    """Select the rows whose `user` is in `user_ids`. `isin` would take seconds to build for thousands of ids."""
    id_array = sql.from_json(sql.lit(json.dumps(sorted(user_ids))), "array<string>")
    users = rows.sparkSession.range(0, 1, 1, 1).select(sql.explode(id_array).alias("user"))
    return rows.join(sql.broadcast(users), "user", "semi")


def _format_ids(field: SchemaField) -> Column:
    return cast_number_to_string(cast_id_column(field))


def _find_character_classes(text: str) -> tuple[bool, ...]:
    return tuple(bool(re.search(pattern, text)) for pattern in _CHARACTER_CLASSES)
