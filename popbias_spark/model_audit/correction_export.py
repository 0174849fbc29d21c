"""Write a correction as Parquet: item factors, item weights or re-ranked lists.

Spark reads the factors and lists again from their source, and applies the correction on the executors.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession, Window, types
from pyspark.sql import functions as sql

from popbias_spark.config.model_settings import ModelSettings
from popbias_spark.config.settings_base import format_option_name
from popbias_spark.errors import InputError
from popbias_spark.execution.engine_factory import create_engine
from popbias_spark.kernels.id_matching import compute_tie_break_keys, to_factor_matrix
from popbias_spark.maths.catalogue import Catalogue
from popbias_spark.maths.corrections import Correction
from popbias_spark.model_audit.model_tables import encode_item_column
from popbias_spark.readers.file_system import escape_glob
from popbias_spark.readers.in_memory_frames import convert_to_spark_frame
from popbias_spark.readers.model_reader import ModelFrames, ModelInputFrame
from popbias_spark.readers.table_paths import is_existing_path, open_file_system
from popbias_spark.redaction import redact_credentials
from popbias_spark.stage_timer import progress_logger

# The other columns of an export identify its rows.
_VALUE_COLUMNS = ("features", "bias", "weight", "offset", "score")
_RELATIVE_TOLERANCE = 1e-5


def validate_output_directories(spark: SparkSession, settings: ModelSettings, has_output_table: bool) -> None:
    """Raise InputError if the path of a --write option exists, unless the run can be the retry of a failed delivery.

    Such a run sends notifications. `prepare_exports` decides whether the path holds its correction.
    """
    if settings.get_addresses(has_output_table):
        return
    for setting_name, directory in settings.output_directories.items():
        if is_existing_path(spark, directory):
            raise _create_existing_directory_error(setting_name, directory)


def prepare_exports(
    spark: SparkSession,
    frames: ModelFrames,
    catalogue: Catalogue,
    correction: Correction | None,
    settings: ModelSettings,
    scope: ExitStack,
) -> dict[str, DataFrame]:
    """Return the rows to write, by directory. A directory that has its rows from an earlier attempt is omitted.

    Args:
        spark: The session that writes the files.
        frames: The item factors and served lists to correct.
        catalogue: The items that index the correction's weights and offsets.
        correction: The correction to apply, or None if none qualifies.
        settings: The output directories and the list length.
        scope: The rows can be evaluated until this scope exits.

    Raises:
        InputError: An output directory exists, and has other contents.
    """
    frame_by_setting = {}
    if correction and settings.write_factors and frames.items:
        factors = _build_corrected_factors(frames.items, frames.has_item_bias, catalogue, correction, scope)
        frame_by_setting["write_factors"] = factors
    if correction and settings.write_lists and frames.served:
        lists = _build_reranked_lists(frames.served, settings.top_n, catalogue, correction, scope)
        frame_by_setting["write_lists"] = lists
    if correction and settings.write_weights:
        weights = pa.table({"id": catalogue.ids, "weight": correction.weights, "offset": correction.offsets})
        frame_by_setting["write_weights"] = convert_to_spark_frame(spark, weights)

    frame_by_directory = {}
    for setting_name, directory in settings.output_directories.items():
        frame = frame_by_setting.get(setting_name)
        if is_existing_path(spark, directory):
            if frame is None or not _has_same_rows(directory, frame):
                raise _create_existing_directory_error(setting_name, directory)
        elif frame is not None:
            frame_by_directory[directory] = frame
    return frame_by_directory


def write_exports(frame_by_directory: dict[str, DataFrame]) -> None:
    """Write each frame of `prepare_exports` as Parquet."""
    for directory, frame in frame_by_directory.items():
        progress_logger.info("export: writing %s", redact_credentials(directory))
        frame.write.parquet(open_file_system(frame.sparkSession, directory).location)


def _create_existing_directory_error(setting_name: str, directory: str) -> InputError:
    option = format_option_name(setting_name)
    return InputError(f"{option} {redact_credentials(directory)} exists already. Pass a new directory.")


def _has_same_rows(directory: str, frame: DataFrame) -> bool:
    """Return whether `directory` is Parquet with the rows of `frame`, up to the rounding errors of a rerun."""
    spark = frame.sparkSession
    try:
        stored_frame = spark.read.parquet(escape_glob(open_file_system(spark, directory).location))
        if stored_frame.dtypes != frame.dtypes:
            return False
    except (PySparkException, Py4JJavaError):
        return False
    value_names = [name for name in frame.columns if name in _VALUE_COLUMNS]
    key_names = [name for name in frame.columns if name not in _VALUE_COLUMNS]
    values = sql.concat(*(sql.col(name) if name == "features" else sql.array(name) for name in value_names))
    # Unlike a join on its fields, a join on a struct matches null ids.
    key = sql.struct(*key_names).alias("key")
    stored_rows = stored_frame.select(key, values.alias("stored"))
    pairs = frame.select(key, values.alias("expected")).join(stored_rows, "key", "full")
    tolerance = _RELATIVE_TOLERANCE * sql.array_max(sql.transform("expected", lambda value: sql.abs(value)))
    is_close = sql.zip_with(
        "expected", "stored", lambda left, right: (left == right) | (sql.abs(left - right) <= tolerance)
    )
    is_same_row = sql.forall(is_close, lambda value: value)
    return pairs.where(~is_same_row.eqNullSafe(True)).isEmpty()


def _map_item_batches(
    rows: ModelInputFrame,
    catalogue: Catalogue,
    correction: Correction,
    scope: ExitStack,
    convert_table: Callable[[pa.Table, np.ndarray, Correction], pa.Table],
    schema: types.StructType,
) -> DataFrame:
    """Apply `convert_table` to each batch of `rows`, the catalogue indices of its items, and `correction`."""
    broadcast = create_engine(rows.frame.sparkSession).broadcast((catalogue.ids, correction), scope)
    id_rules = rows.id_rules  # the closure must not capture the DataFrame

    def convert_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        catalogue_ids, correction = broadcast.value
        for table in (pa.Table.from_batches([batch]) for batch in batches if len(batch)):
            yield from convert_table(table, encode_item_column(table, id_rules, catalogue_ids), correction).to_batches()

    return rows.frame.mapInArrow(convert_batches, schema)


def _build_corrected_factors(
    items: ModelInputFrame, has_bias: bool, catalogue: Catalogue, correction: Correction, scope: ExitStack
) -> DataFrame:
    """Return the item factors in the ALS schema, with the model's ids. Items not in the log keep their vectors."""

    def apply_correction(table: pa.Table, item_indices: np.ndarray, correction: Correction) -> pa.Table:
        weights, offsets = correction.get_item_adjustments(item_indices)
        vectors = weights[:, None] * to_factor_matrix(table["vector"], "item") + np.outer(offsets, correction.axis)
        vectors = vectors.astype(np.float32)
        rank = vectors.shape[1] - has_bias
        features = pa.FixedSizeListArray.from_arrays(vectors[:, :rank].ravel(), rank).cast(pa.list_(pa.float32()))
        columns = {"id": table["original_item"], "features": features}
        if has_bias:
            columns["bias"] = vectors[:, -1]
        return pa.table(columns)

    schema = types.StructType().add("id", items.frame.schema["original_item"].dataType)
    schema.add("features", types.ArrayType(types.FloatType()))
    if has_bias:
        schema.add("bias", types.FloatType())
    return _map_item_batches(items, catalogue, correction, scope, apply_correction, schema)


def _build_reranked_lists(
    served: ModelInputFrame, length: int, catalogue: Catalogue, correction: Correction, scope: ExitStack
) -> DataFrame:
    """Return the top `length` rows per user, with the input's ids. Ties are broken as in the correction search."""

    def apply_correction(table: pa.Table, item_indices: np.ndarray, correction: Correction) -> pa.Table:
        weights, offsets = correction.get_item_adjustments(item_indices)
        scores = table["score"].to_numpy()
        corrected_scores = scores * weights + offsets
        columns = {
            "user": table["original_user"],
            "item": table["original_item"],
            "score": corrected_scores,
            "original_order": table["rank"].to_numpy() if "rank" in table.column_names else -scores,
            "tie_break_key": compute_tie_break_keys(item_indices),
        }
        return pa.table(columns).filter(corrected_scores > -np.inf)

    id_fields = [types.StructField(side, served.frame.schema[f"original_{side}"].dataType) for side in ("user", "item")]
    schema = types.StructType(id_fields).add("score", "double")
    schema.add("original_order", "double").add("tie_break_key", "long")
    window = Window.partitionBy("user").orderBy(sql.desc("score"), "original_order", "tie_break_key")
    rank = sql.row_number().over(window).alias("rank")
    lists = _map_item_batches(served, catalogue, correction, scope, apply_correction, schema)
    return lists.select("user", "item", rank, "score").where(sql.col("rank") <= length)
