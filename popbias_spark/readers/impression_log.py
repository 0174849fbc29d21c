"""Open an impression log with the reader of interaction logs, and add its arm, position and reward columns."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, SparkSession, types
from pyspark.sql import functions as sql

from popbias_spark.config.impression_settings import MIRRORED_LOG_SETTINGS
from popbias_spark.config.log_settings import LogSettings
from popbias_spark.config.model_settings import ModelSettings
from popbias_spark.config.settings_base import format_option_name
from popbias_spark.errors import InputError, PopbiasError, SettingsError
from popbias_spark.readers.id_columns import cast_label_column
from popbias_spark.readers.interaction_log import InteractionLog, open_log, translate_read_errors
from popbias_spark.readers.log_columns import SchemaField, iter_leaf_fields, require_field
from popbias_spark.spark.compatibility import try_cast

_OPTION_RENAMES = {"--value": "--reward"} | {
    format_option_name(name): format_option_name(f"impression_{name}") for name in MIRRORED_LOG_SETTINGS
}


@dataclass(frozen=True)
class ImpressionSources:
    """An interaction log and the impressions that are audited against it.

    Attributes:
        log: The interaction log. Its settings are those that the reports store.
        impressions: The impressions. Their events also have `arm`, `position` and `reward`, where requested.
    """

    log: InteractionLog
    impressions: InteractionLog


@contextmanager
def translate_impression_errors(settings: LogSettings) -> Iterator[None]:
    """Apply `translate_read_errors` to a read of the impressions, and name their options in place of the log's."""
    try:
        with translate_read_errors(settings):
            yield
    except PopbiasError as error:
        message = re.sub(r"--[\w-]+", lambda option: _OPTION_RENAMES.get(option[0], option[0]), str(error))
        error.args = (f"--impressions: {message}",)
        raise


def open_impression_sources(
    spark: SparkSession, log_location: Any, impression_location: Any, settings: ModelSettings
) -> ImpressionSources:
    """Open the log and the impressions. Either is exempt from --window if it alone has the time column `none`.

    Args:
        spark: The caller's session.
        log_location: The interaction log, as for `open_log`.
        impression_location: The impressions, in the same forms.
        settings: The audit's settings.

    Raises:
        InputError: A source cannot be read, or a column is missing, ambiguous or of an unsupported type.
        SettingsError: An option is invalid for its source.
    """
    is_log_exempt = settings.time == "none" and settings.impression_time != "none"
    log = open_log(spark, log_location, settings.model_copy(update={"window": None} if is_log_exempt else {}))
    impression_settings = _derive_impression_settings(settings)
    with translate_impression_errors(impression_settings):
        impressions = _add_impression_columns(
            open_log(spark, impression_location, impression_settings, settings.slice_by, arm=settings.arm), settings
        )
    stored_values = {role: field.name for role, field in impressions.extra_fields.items()}
    stored_values |= {f"impression_{role}": getattr(impressions.settings, role) for role in ("user", "item", "time")}
    if impressions.settings.where:
        from popbias_spark.readers.condition_redaction import redact_user_ids_in_sql  # sqlglot is slow to import

        stored_values["impression_where"] = redact_user_ids_in_sql(impressions.settings.where, impressions.user.name)
    stored_settings = log.settings.model_copy(update=stored_values | {"window": settings.window})
    return ImpressionSources(replace(log, settings=stored_settings), impressions)


def _derive_impression_settings(settings: ModelSettings) -> ModelSettings:
    values = {name: getattr(settings, f"impression_{name}") for name in MIRRORED_LOG_SETTINGS}
    values["user"] = values["user"] or settings.user
    values["item"] = values["item"] or settings.item
    if values["time"] is None and settings.time != "none":
        values["time"] = settings.time
        values["time_format"] = values["time_format"] or settings.time_format
    if values["time"] == "none":
        values["window"] = None
    # As `value`, the reward is searched for in JSON lines beyond the sample, and paired with an array of items.
    values["value"] = settings.reward
    log_only_names = ("min_value", "log_version", "item_name", "item_category")
    return settings.model_copy(update=values | dict.fromkeys(log_only_names))


def _add_impression_columns(impressions: InteractionLog, settings: ModelSettings) -> InteractionLog:
    fields = {
        role: require_field(impressions.frame.schema, role, name)
        for role in ("arm", "position", "reward")
        if (name := getattr(settings, role))
    }
    source_fields = list(iter_leaf_fields(impressions.source.schema))
    columns = list(impressions.columns)
    for role, field in fields.items():
        if field.overlaps(impressions.user):
            raise SettingsError(f"--{role} is the user column, but a report must not contain user ids. Pass another.")
        if role == "arm":
            columns.append(cast_label_column(field).alias(role))
            continue
        if field in source_fields and impressions.item not in source_fields:
            raise InputError(
                f"each row has an array of items but one value of --{role} {field.name!r}, which would count once per"
                " item. Store it with each item, or write one row per item."
            )
        columns.append(_cast_number_column(role, field, impressions).alias(role))
    return replace(impressions, columns=columns, extra_fields=fields)


def _cast_number_column(role: str, field: SchemaField, impressions: InteractionLog) -> Column:
    """Cast a column to a double. Text that is missing becomes null, and text that is not a number becomes NaN."""
    if isinstance(field.type, types.NumericType | types.BooleanType | types.NullType):
        return field.column.cast("double")
    if not isinstance(field.type, types.StringType):
        raise InputError(
            f"the --{role} column {field.name!r} has type {field.type.simpleString()}. Pass a numeric column."
        )
    text = sql.trim(field.column)
    number = sql.coalesce(try_cast(text, "double"), try_cast(text, "boolean").cast("double"), sql.lit(float("nan")))
    return sql.when(~text.isin("", *impressions.id_rules.missing_markers), number)
