"""Reject a slice or arm column whose values, which reports store, would identify users."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from popbias_spark.errors import SettingsError
from popbias_spark.execution.engine import PartitionedCollection
from popbias_spark.kernels.event_chunks import EventChunk
from popbias_spark.readers.user_id_matching import UserIdProbe, is_integer_text
from popbias_spark.redaction import EMAIL_ADDRESS
from popbias_spark.schema.common_fields import MISSING_SLICE

# A column with fewer values is too small to distinguish from an attribute such as a platform.
_MIN_IDENTIFYING_SLICES = 5
_MIN_MEAN_USERS_PER_SLICE = 2


class _SliceStatistics(NamedTuple):
    slice_user_pairs: set[tuple[str, object]]
    user_ids: set[str]


def reject_identifying_slices(
    option: str, column_name: str, slice_names: Iterable[str], chunks: PartitionedCollection[EventChunk]
) -> None:
    """Reject a column whose values have about one user each, or are email addresses or the log's own user ids.

    Args:
        option: The option that names the column, for the message.
        column_name: The name of the column.
        slice_names: Its distinct values.
        chunks: Rows that have the column as their `slices`.

    Raises:
        SettingsError: The values identify users.
    """
    names = set(slice_names) - {MISSING_SLICE}
    min_pair_count = _MIN_MEAN_USERS_PER_SLICE * len(names) if len(names) >= _MIN_IDENTIFYING_SLICES else 0
    probe = UserIdProbe(column_name, names)
    if not min_pair_count and not probe.ids:
        return
    statistics = chunks.aggregate(_inspect_slices, min_pair_count, probe.ids, combine=_merge_slice_statistics)
    if len(statistics.slice_user_pairs) < min_pair_count:
        raise SettingsError(
            f"the {option} column {column_name!r} has {len(names):,} values with fewer than"
            f" {_MIN_MEAN_USERS_PER_SLICE} users each on average, so the stored names would identify users. Pass"
            " a coarser column."
        )
    if any(map(EMAIL_ADDRESS.search, names)) or probe.are_values_user_ids(statistics.user_ids):
        raise SettingsError(
            f"the {option} column {column_name!r} contains user ids or email addresses, so the stored names"
            " would identify users. Pass another column."
        )


def _inspect_slices(chunks: Iterable[EventChunk], min_pair_count: int, probe_ids: list[str]) -> _SliceStatistics:
    """Collect up to about `min_pair_count` slice-user pairs, and those of `probe_ids` that are users."""
    statistics = _SliceStatistics(set(), set())
    for chunk in chunks:
        if len(statistics.slice_user_pairs) < min_pair_count:
            statistics.slice_user_pairs.update(islice(_iter_slice_users(chunk.drop_missing_ids()), min_pair_count))
        statistics.user_ids.update(_find_common_ids(chunk.users.ids, probe_ids))
    return statistics


def _find_common_ids(ids: pa.Array, texts: list[str]) -> set[str]:
    """Return those of `texts` that are in `ids`. The few texts are converted, rather than the many ids."""
    candidates: list[str] | list[int] = texts
    if pa.types.is_integer(ids.type):
        candidates = [int(text) for text in texts if is_integer_text(text) and -(2**63) <= int(text) < 2**63]
    if not candidates:
        return set()
    return set(map(str, ids.filter(pc.is_in(ids, pa.array(candidates))).to_pylist()))


def _merge_slice_statistics(first: _SliceStatistics, second: _SliceStatistics) -> _SliceStatistics:
    return _SliceStatistics(first.slice_user_pairs | second.slice_user_pairs, first.user_ids | second.user_ids)


def _iter_slice_users(chunk: EventChunk) -> Iterator[tuple[str, object]]:
    """Yield the distinct pairs of a slice name and a user id."""
    assert chunk.slices
    slice_names = chunk.slices.ids.to_pylist()
    is_named = np.array([name != MISSING_SLICE for name in slice_names], bool)[chunk.slices.codes]
    pair_codes = chunk.users.codes.astype(np.int64) * len(slice_names) + chunk.slices.codes
    pairs = set()  # two dictionary entries can be the same id
    for pair_code in pc.unique(pa.array(pair_codes[is_named])):
        user_code, slice_code = divmod(pair_code.as_py(), len(slice_names))
        pair = (slice_names[slice_code], chunk.users.ids[user_code].as_py())
        if pair not in pairs:
            pairs.add(pair)
            yield pair
