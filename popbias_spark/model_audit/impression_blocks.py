"""Pack the impressions of one snapshot into blocks of users, and join each user's popularity profile from the log."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from popbias_spark.analysis.block_matrix import BlockMatrix
from popbias_spark.analysis.event_scan import ScannedEvents
from popbias_spark.analysis.ingest import collect_distinct_items
from popbias_spark.config.model_settings import ModelSettings
from popbias_spark.errors import InputError, SettingsError
from popbias_spark.execution.engine import PartitionedCollection
from popbias_spark.execution.planner import (
    collect_to_driver,
    distribute_to_executors,
    has_shared_memory,
    move_to_engine,
)
from popbias_spark.kernels.block import Block, select_index_dtype
from popbias_spark.kernels.event_chunks import EventChunk
from popbias_spark.kernels.id_hashing import assign_block_numbers
from popbias_spark.kernels.id_matching import find_id_indices
from popbias_spark.kernels.id_normalization import EncodedColumn
from popbias_spark.kernels.impression_columns import INVALID_POSITION
from popbias_spark.kernels.packing import BlockShard, ItemIndex, group_indices, index_shard_users, split_chunk_by_block
from popbias_spark.maths.catalogue import Catalogue
from popbias_spark.model_audit.exposure_accumulators import compute_profile_popularity
from popbias_spark.model_audit.new_items import extend_catalogue
from popbias_spark.readers.slice_privacy import reject_identifying_slices

MAX_ARMS = 50


@dataclass(frozen=True)
class ImpressionBlock:
    """The impressions of a disjoint set of users, who are numbered in ascending order of their id's hash.

    Attributes:
        number: The block number.
        rows: The user of each impression.
        items: The catalogue index of each impression's item.
        columns: `slice` (an index), `position` (from 1) and `reward` of each impression, where they were requested.
        arms: The arm index of each user.
        profile_popularity: The mean popularity of each user's items in the log, or 0 if the log lacks the user.
        multi_arm_user_count: The number of users with impressions in several arms.
    """

    number: int
    rows: np.ndarray
    items: np.ndarray
    columns: dict[str, np.ndarray]
    arms: np.ndarray
    profile_popularity: np.ndarray
    multi_arm_user_count: int


@dataclass(frozen=True)
class PackedImpressions:
    """The impressions of one snapshot that are within --top-n.

    Attributes:
        blocks: The persisted blocks.
        catalogue: The log's items, followed by the new items, whose popularity is 0.
        arm_names: The sorted values of --arm, or one empty name without --arm.
        slice_names: The sorted values of --slice-by.
        first_position: The value of --position in the first slot, or None without --position.
    """

    blocks: PartitionedCollection[ImpressionBlock]
    catalogue: Catalogue
    arm_names: list[str]
    slice_names: list[str]
    first_position: int | None


@dataclass(frozen=True)
class _UserProfiles:
    user_ids: pa.Array
    profile_popularity: np.ndarray


def pack_impressions(
    impressions: ScannedEvents, log: BlockMatrix, settings: ModelSettings, scope: ExitStack
) -> PackedImpressions:
    """Truncate the impressions to --top-n, and shuffle them into blocks by user id.

    The blocks are on the driver only if the planner selects it for both the log and the impressions.

    Args:
        impressions: The scanned rows, of which at least one has both ids. They are unpersisted afterwards.
        log: The log's matrix, with user ids.
        settings: The audit's settings.
        scope: The blocks stay persisted until this scope exits.

    Raises:
        InputError: A position is invalid, or none is within --top-n.
        SettingsError: --arm has more than MAX_ARMS values, or they identify users.
    """
    plan = impressions.plan_execution(settings)
    profiles = _compute_user_profiles(log, scope)
    if plan.block_location == "driver" and has_shared_memory(log.engine):
        chunks = collect_to_driver(impressions.chunks, plan)
    else:
        chunks = distribute_to_executors(impressions.chunks)
        profiles = move_to_engine(profiles, chunks.engine)
    chunks = chunks.map(EventChunk.drop_missing_ids)
    arm_names, first_position = _collect_arms_and_first_position(chunks, settings)
    if settings.arm:
        arms_as_slices = chunks.map(lambda chunk: replace(chunk, slices=chunk.arms))
        reject_identifying_slices("--arm", settings.arm, arm_names, arms_as_slices)
    slice_names = sorted(impressions.row_counts.retained_by_slice) if settings.slice_by else []
    if first_position is not None:
        top_n = settings.top_n
        chunks = chunks.flat_map(lambda chunk: _truncate_positions(chunk, first_position, top_n))

    n_blocks = 2 * -(-impressions.row_counts.retained_by_slice.total() // (2 * settings.block_rows))
    item_ids = collect_distinct_items(chunks, n_blocks)
    catalogue, catalogue_indices = extend_catalogue(log.catalogue, item_ids)
    catalogue_indices = catalogue_indices.astype(select_index_dtype(len(catalogue)))
    item_index = chunks.engine.broadcast(ItemIndex.from_ids(item_ids), scope)
    broadcast_indices = chunks.engine.broadcast(catalogue_indices, scope)

    def split_chunk(chunk: EventChunk) -> Iterator[tuple[int, BlockShard | _UserProfiles]]:
        records = _build_impression_records(chunk, arm_names, slice_names)
        return split_chunk_by_block(replace(chunk, values=records), item_index.value, n_blocks)

    def split_profiles(profiles: _UserProfiles) -> Iterator[tuple[int, BlockShard | _UserProfiles]]:
        for number, rows in enumerate(group_indices(assign_block_numbers(profiles.user_ids, n_blocks), n_blocks)):
            if len(rows):
                yield number, _UserProfiles(profiles.user_ids.take(rows), profiles.profile_popularity[rows])

    shards = chunks.flat_map(split_chunk).union(profiles.flat_map(split_profiles))
    blocks = shards.map_groups(n_blocks, lambda number, group: _assemble_block(number, group, broadcast_indices.value))
    if has_shared_memory(blocks.engine):
        impressions.cache_scope.close()  # the shuffle has already run, so the chunks need not coexist with the blocks
    blocks = blocks.persist(scope, eager=True)
    impressions.cache_scope.close()
    return PackedImpressions(
        blocks.coalesce(2 * blocks.engine.cores), catalogue, arm_names, slice_names, first_position
    )


def _compute_user_profiles(log: BlockMatrix, scope: ExitStack) -> PartitionedCollection[_UserProfiles]:
    popularity = log.engine.broadcast(log.catalogue.popularity, scope)

    def compute_block_profiles(block: Block) -> _UserProfiles:
        return _UserProfiles(block.user_ids, compute_profile_popularity(block, popularity.value))

    return log.binary_blocks.map(compute_block_profiles)


def _collect_arms_and_first_position(
    chunks: PartitionedCollection[EventChunk], settings: ModelSettings
) -> tuple[list[str], int | None]:
    """Return the sorted arm names, and the position of the first slot: 0 if that value occurs, and otherwise 1."""
    min_positions = chunks.aggregate(_find_min_positions, combine=_merge_min_positions)
    if not settings.position:
        return sorted(min_positions), None
    min_position = min(min_positions.values())
    if min_position == INVALID_POSITION:
        raise InputError(
            f"the --position column {settings.position!r} has a value that is missing, negative or not an integer."
            " Correct it, or exclude such rows with --impression-where."
        )
    first_position = min(min_position, 1)
    for name, position in min_positions.items():
        if position - first_position >= settings.top_n:
            subject = f"arm {name!r}" if name else "--impressions"
            raise InputError(
                f"{subject} has no position within --top-n {settings.top_n}: the smallest is {position:,}. Check"
                " --position, or increase --top-n."
            )
        if first_position == 0 and position > 0:
            raise InputError(
                f"the positions of arm {name!r} start at {position:,}, but those of another arm start at 0, so the"
                " arms would be truncated to different lengths. Number the positions of all arms alike."
            )
    return sorted(min_positions), first_position


def _find_min_positions(chunks: Iterable[EventChunk]) -> dict[str, int]:
    """Return the smallest position of each arm. Without arms the only name is "", and without positions it is 1."""
    min_positions: dict[str, int] = {}
    for chunk in filter(len, chunks):
        positions = np.ones(len(chunk), np.int16) if chunk.positions is None else chunk.positions
        if chunk.arms:
            _validate_arm_count(len(chunk.arms.ids))
            for code, name in enumerate(chunk.arms.ids.to_pylist()):
                arm_positions = positions[chunk.arms.codes == code]
                min_positions = _merge_min_positions(min_positions, {name: int(arm_positions.min())})
        else:
            min_positions = _merge_min_positions(min_positions, {"": int(positions.min())})
    return min_positions


def _merge_min_positions(left: dict[str, int], right: dict[str, int]) -> dict[str, int]:
    merged = left | {name: min(position, left.get(name, position)) for name, position in right.items()}
    _validate_arm_count(len(merged))
    return merged


def _validate_arm_count(arm_count: int) -> None:
    if arm_count > MAX_ARMS:
        raise SettingsError(
            f"--arm has at least {arm_count:,} distinct values, but the limit is {MAX_ARMS} arms. Pass the column with"
            " the experiment's variant, or filter the rows with --impression-where."
        )


def _truncate_positions(chunk: EventChunk, first_position: int, top_n: int) -> list[EventChunk]:
    """Return the rows in the first `top_n` slots, with positions from 1, as one chunk or none."""
    assert chunk.positions is not None
    rows = np.flatnonzero(chunk.positions < first_position + top_n)
    if not len(rows):
        return []
    if len(rows) < len(chunk):
        chunk = chunk.take(rows)
    assert chunk.positions is not None
    return [replace(chunk, positions=chunk.positions + np.int16(1 - first_position))]


def _build_impression_records(chunk: EventChunk, arm_names: list[str], slice_names: list[str]) -> np.ndarray:
    """Combine the columns other than the ids into a structured array, which the shuffle moves as the rows' values."""

    def find_name_indices(column: EncodedColumn, names: list[str]) -> np.ndarray:
        indices = find_id_indices(column.ids, pa.array(names, pa.large_string()))
        return indices.astype(np.min_scalar_type(len(names)))[column.codes]

    optional_columns = {
        "arm": find_name_indices(chunk.arms, arm_names) if chunk.arms else np.zeros(len(chunk), np.uint8),
        "slice": find_name_indices(chunk.slices, slice_names) if chunk.slices else None,
        "position": chunk.positions,
        "reward": chunk.values,
    }
    columns = {name: column for name, column in optional_columns.items() if column is not None}
    records = np.empty(len(chunk), [(name, column.dtype) for name, column in columns.items()])
    for name, column in columns.items():
        records[name] = column
    return records


def _assemble_block(
    number: int, group: list[BlockShard | _UserProfiles], catalogue_indices: np.ndarray
) -> list[ImpressionBlock]:
    shards = [element for element in group if isinstance(element, BlockShard)]
    if not shards:
        return []
    user_ids, rows = index_shard_users(shards)
    items = catalogue_indices[np.concatenate([shard.items for shard in shards])]
    records = [shard.values for shard in shards if shard.values is not None]
    columns = {name: np.concatenate([array[name] for array in records]) for name in records[0].dtype.names or ()}

    impression_arms = columns.pop("arm")
    arms = np.empty(len(user_ids), impression_arms.dtype)
    arms[rows] = impression_arms
    multi_arm_user_count = len(np.unique(rows[arms[rows] != impression_arms]))

    profile_popularity = np.zeros(len(user_ids))
    profiles = [element for element in group if isinstance(element, _UserProfiles)]
    if profiles:
        profile_rows = find_id_indices(pa.concat_arrays([profile.user_ids for profile in profiles]), user_ids)
        has_impression = profile_rows >= 0
        values = np.concatenate([profile.profile_popularity for profile in profiles])
        profile_popularity[profile_rows[has_impression]] = values[has_impression]
    return [ImpressionBlock(number, rows, items, columns, arms, profile_popularity, multi_arm_user_count)]
