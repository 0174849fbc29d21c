"""Reject a scan whose rows are each valid, but together would give a misleading report or identify users."""

import re
import shlex

from popbias_spark.errors import InputError
from popbias_spark.execution.engine import PartitionedCollection
from popbias_spark.kernels.event_chunks import EventChunk
from popbias_spark.kernels.placeholder_ids import CERTAIN_PLACEHOLDER_PATTERN
from popbias_spark.kernels.row_counts import RowCounts
from popbias_spark.readers.interaction_log import InteractionLog
from popbias_spark.readers.log_columns import iter_leaf_fields
from popbias_spark.readers.slice_privacy import reject_identifying_slices
from popbias_spark.redaction import USER_LIKE_NAME_PATTERN

_MAX_MISSING_USER_SHARE = 0.5
# A placeholder must reach both limits to be rejected. A rarer one has little effect on the metrics.
_MIN_PLACEHOLDER_ROWS = 10
_MIN_PLACEHOLDER_SHARE = 0.001


def validate_events(log: InteractionLog, chunks: PartitionedCollection[EventChunk], row_counts: RowCounts) -> None:
    """Check the user, item and slice columns of `chunks`, a persisted scan of `log` with the counts `row_counts`.

    Raises:
        InputError: An automatically detected user column is mostly missing, or a placeholder is frequent.
        SettingsError: The --slice-by column identifies users.
    """
    if log.is_user_detected:
        _reject_sparse_user_column(log, row_counts)
    _reject_placeholder_ids(log, row_counts)
    if log.slice_field:
        reject_identifying_slices("--slice-by", log.slice_field.name, row_counts.retained_by_slice, chunks)


def _reject_sparse_user_column(log: InteractionLog, row_counts: RowCounts) -> None:
    retained_count = row_counts.retained_by_slice.total()
    row_count = retained_count + row_counts.skipped_by_reason.total()
    missing_count = sum(count for (role, _), count in row_counts.skipped_by_reason.items() if role == "user")
    if not retained_count or missing_count <= _MAX_MISSING_USER_SHARE * row_count:
        return
    names = [field.name for field in iter_leaf_fields(log.source.schema) if field != log.user]
    alternatives = [name for name in names if re.fullmatch(USER_LIKE_NAME_PATTERN, name)]
    example = f", such as --user {shlex.quote(alternatives[0])}" if alternatives else ""
    raise InputError(
        f"the detected user column {log.user.name!r} is missing in {missing_count:,} of {row_count:,} rows. Select a"
        f" complete column with --user{example}, or pass --user {shlex.quote(log.user.name)} to audit the other rows."
    )


def _reject_placeholder_ids(log: InteractionLog, row_counts: RowCounts) -> None:
    """Reject frequent placeholders. An explicit --missing declares that those which can be real ids are."""
    retained_count = row_counts.retained_by_slice.total()
    min_row_count = max(_MIN_PLACEHOLDER_ROWS, _MIN_PLACEHOLDER_SHARE * retained_count)
    frequent_placeholders = [
        (role, placeholder, count)
        for (role, placeholder), count in row_counts.rows_by_placeholder.most_common()
        if count >= min_row_count and (log.settings.missing is None or _is_certain_placeholder(placeholder))
    ]
    if not frequent_placeholders:
        return
    current_markers = log.id_rules.missing_markers
    all_markers = dict.fromkeys([*current_markers, *(placeholder for _, placeholder, _ in frequent_placeholders)])
    role, placeholder, count = frequent_placeholders[0]
    message = (
        f"the {role} id is the placeholder {placeholder!r} in {count:,} of {retained_count:,} rows, which would count"
        f" as one {role}. Skip such rows with --missing {shlex.quote(','.join(all_markers))}"
    )
    if not _is_certain_placeholder(placeholder):
        message += f", or pass --missing {shlex.quote(','.join(current_markers))} if it is a real id"
    raise InputError(f"{message}.")


def _is_certain_placeholder(text: str) -> bool:
    return bool(re.fullmatch(CERTAIN_PLACEHOLDER_PATTERN, text, re.IGNORECASE))
