"""Read the names or categories of the items, from a column of the log or of an item table."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, Window, types
from pyspark.sql import functions as sql

from popbias_spark.errors import InputError
from popbias_spark.kernels.id_normalization import IdRules, normalize_ids
from popbias_spark.maths.category_exposure import MAX_CATEGORIES
from popbias_spark.readers.attribute_tables import open_attribute_table
from popbias_spark.readers.id_columns import cast_id_column
from popbias_spark.readers.interaction_log import InteractionLog
from popbias_spark.readers.label_privacy import (
    are_labels_user_ids,
    create_user_id_error,
    has_user_column_name,
    is_user_identifier,
)
from popbias_spark.readers.log_columns import SchemaField, find_field, iter_leaf_fields, require_field
from popbias_spark.redaction import MAX_LABEL_CHARACTERS, sanitize_label
from popbias_spark.spark.compatibility import to_arrow

_SAMPLE_ROW_COUNT = 1000
# With more labels per item than this, the column may describe the events or their users instead of the items.
_MAX_MEAN_LABEL_COUNT = 1.05


@dataclass(frozen=True)
class LabelledRows:
    """The rows of the log or of the item table that have a label."""

    # Columns `item` and `label`, and `user` if the source has a user column.
    frame: DataFrame
    id_rules: IdRules
    # None if the rows are the log's.
    item_table_name: str | None


def read_item_labels(
    log: InteractionLog, setting: str, column: str, ids: Collection[str] | pa.Array | None = None
) -> dict[str, str]:
    """Scan the label column and return each item's most frequent label. Ties go to the first label in sort order.

    Args:
        log: The log, whose settings may specify an item table.
        setting: The name of the setting that specifies `column`, for error messages.
        column: The label column.
        ids: The items to return, or None for all.

    Returns:
        Sanitized, non-empty labels by normalized item id.

    Raises:
        InputError: `column` is missing or identifies users, or the item table has none of the log's items.
    """
    rows = select_item_labels(log, setting, column)
    labels: dict[str, bytes] = {}
    # The second label of an item only serves to detect a column that does not describe the items.
    for item, label, _ in _count_labels(log, rows, column, max_labels_per_item=2):
        labels.setdefault(item, label)
    if rows.item_table_name:
        _require_any_log_item(log, rows.item_table_name, column, labels.keys())
    requested_ids = labels if ids is None else map(str, ids.to_pylist() if isinstance(ids, pa.Array) else ids)
    return {item: name for item in requested_ids if (name := sanitize_label(labels.get(item, b"")))}


def read_item_categories(log: InteractionLog, column: str, ids: pa.Array, trust_ids: bool) -> pa.Array:
    """Scan the category column and return a list of distinct categories, possibly empty, for each of `ids`.

    An item has every category that the item table lists for it. In the log, where a stray value is more likely, it has
    those that are at least half as frequent as its most frequent one.

    Raises:
        InputError: `column` is missing or identifies users. Or the item table has none of `ids` or, unless
            `trust_ids`, fewer than half of the smaller set of ids match.
    """
    rows = select_item_labels(log, "item_category", column)
    max_counts: dict[str, int] = {}
    categories: defaultdict[str, set[str]] = defaultdict(set)
    for item, label, count in _count_labels(log, rows, column, max_labels_per_item=MAX_CATEGORIES + 1):
        max_counts.setdefault(item, count)
        if rows.item_table_name or 2 * count >= max_counts[item]:
            categories[item].add(sanitize_label(label))
    item_ids = ids.cast(pa.string()).to_pylist()
    if rows.item_table_name:
        match_count = sum(item in categories for item in item_ids)
        if not match_count or (2 * match_count < min(len(categories), len(item_ids)) and not trust_ids):
            raise _create_match_error(rows.item_table_name, column, match_count, len(categories))
    return pa.array([sorted(categories[item] - {""}) for item in item_ids], pa.list_(pa.string()))


def read_item_table_ids(log: InteractionLog) -> pa.Array:
    """Scan --item-table and return its distinct normalized ids as text, in ascending order."""
    table = open_attribute_table(log.frame.sparkSession, log.settings, "item", log.item)
    rows = to_arrow(table.source.frame.select(cast_id_column(table.key).alias("item")))
    ids = normalize_ids(rows["item"].combine_chunks(), table.id_rules.missing_markers)
    return ids.cast(pa.large_string()).drop_null().unique().sort()


def select_item_labels(log: InteractionLog, setting: str, column: str) -> LabelledRows:
    """Select the labelled rows of the item table if it has `column`, or else of the log.

    This scans no rows, so a pipeline can call it early to validate the settings. An array of categories becomes one
    row per element.

    Raises:
        InputError: `column` is missing or is a user column, or the item table has no id column.
    """
    frame = log.frame
    id_rules = log.id_rules
    item_field = log.item
    user_field: SchemaField | None = log.user
    item_table_name = None
    label_field = None
    if log.settings.item_table is not None:
        table = open_attribute_table(frame.sparkSession, log.settings, "item", log.item, column)
        item_table = table.source
        log_label_field = find_field(frame.schema, setting, column, required=False)
        label_field = find_field(item_table.schema, setting, column, required=not log_label_field)
        if label_field:
            frame = item_table.frame
            id_rules = table.id_rules
            item_field = table.key
            user_fields = (
                field
                for field in iter_leaf_fields(item_table.schema)
                if has_user_column_name(field, log.source, log.user)
            )
            user_field = next(user_fields, None)
            item_table_name = item_table.name
    label_field = label_field or require_field(frame.schema, setting, column)
    if has_user_column_name(label_field, log.source, log.user) or (user_field and label_field.overlaps(user_field)):
        raise create_user_id_error(column)

    is_category_array = setting == "item_category" and isinstance(label_field.type, types.ArrayType)
    values = sql.explode(label_field.column) if is_category_array else label_field.column
    user_columns = [user_field.column.alias("user")] if user_field else []
    frame = frame.select(cast_id_column(item_field).alias("item"), values.alias("label"), *user_columns)
    label = sql.trim(sql.substring(sql.col("label").cast("string"), 1, 4 * MAX_LABEL_CHARACTERS))
    frame = frame.where(~label.isin("", *id_rules.missing_markers)).withColumn("label", label.cast("binary"))
    return LabelledRows(frame, id_rules, item_table_name)


def _count_labels(
    log: InteractionLog, rows: LabelledRows, column: str, max_labels_per_item: int
) -> list[tuple[str, bytes, int]]:
    """Return each item's most frequent labels as (normalized item id, label, row count), the most frequent first.

    Raises:
        InputError: The labels identify users.
    """
    counts = rows.frame.groupBy("item", "label").count()
    frequency_rank = sql.row_number().over(Window.partitionBy("item").orderBy(sql.desc("count"), "label"))
    table = to_arrow(counts.withColumn("rank", frequency_rank).where(sql.col("rank") <= max_labels_per_item))
    table = table.sort_by([("count", "descending"), ("label", "ascending"), ("item", "ascending")])
    item_ids = _normalize_item_ids(table, rows.id_rules)
    entries = zip(item_ids, table["label"].to_pylist(), table["count"].to_pylist(), strict=True)
    label_counts = [(item, label, count) for item, label, count in entries if item is not None]

    varies_by_item = len(label_counts) > _MAX_MEAN_LABEL_COUNT * len({item for item, _, _ in label_counts})
    if varies_by_item and "user" in rows.frame.columns and is_user_identifier(rows.frame):
        raise create_user_id_error(column)
    pairs = [(item, label.decode(errors="replace")) for item, label, _ in label_counts]
    if are_labels_user_ids(column, pairs, log.frame, log.user, log.item):
        raise create_user_id_error(column)
    return label_counts


def _normalize_item_ids(table: pa.Table, id_rules: IdRules) -> list[str | None]:
    item_ids = normalize_ids(table["item"].combine_chunks(), id_rules.missing_markers)
    return list(item_ids.cast(pa.string()).to_pylist())


def _require_any_log_item(log: InteractionLog, table_name: str, column: str, table_ids: Collection[str]) -> None:
    """Raise InputError if the log has items, and none is in `table_ids`. Its first rows usually suffice."""
    items = log.frame.select(cast_id_column(log.item).alias("item"))
    for frame in (items.limit(_SAMPLE_ROW_COUNT), items.distinct()):
        log_ids = _normalize_item_ids(to_arrow(frame), log.id_rules)
        if not log_ids or any(item in table_ids for item in log_ids):
            return
    raise _create_match_error(table_name, column, 0, len(table_ids))


def _create_match_error(table_name: str, column: str, match_count: int, labelled_count: int) -> InputError:
    if not labelled_count:
        return InputError(f"--item-table {table_name} has no item with a value in {column!r}. Pass another column.")
    trust_hint = " If the ids are correct, pass --trust-ids." if match_count else ""
    return InputError(
        f"the ids of --item-table {table_name} do not match the log's: {match_count:,} of its {labelled_count:,} items"
        " are in the log. Write the ids as the log does. An integer column, for example, drops leading"
        f" zeros.{trust_hint}"
    )
