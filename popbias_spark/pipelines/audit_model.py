"""The `audit-model` command: join a model with its log, measure its lists, select a correction and store the report."""

import json
from contextlib import ExitStack
from typing import Any

from popbias_spark.analysis.ingest import ingest_events
from popbias_spark.analysis.snapshot_loader import load_snapshot, raise_empty_snapshot
from popbias_spark.config.model_settings import ModelSettings, PythonInputs
from popbias_spark.errors import NoCorrectionError
from popbias_spark.model_audit.correction_export import prepare_exports, validate_output_directories, write_exports
from popbias_spark.model_audit.input_loading import derive_model_name, load_model_tables
from popbias_spark.model_audit.model_metrics import measure_model
from popbias_spark.notifications.failure_notifications import notify_on_failure
from popbias_spark.notifications.incident_notifications import send_notifications
from popbias_spark.pipelines.audit_impressions import audit_impressions
from popbias_spark.presentation.model_verdict import attach_model_assessment
from popbias_spark.presentation.results import ModelReport
from popbias_spark.readers.interaction_log import InteractionLog, open_log, translate_read_errors
from popbias_spark.readers.model_reader import open_model
from popbias_spark.readers.provenance import attach_item_names, build_provenance, read_item_names
from popbias_spark.readers.sources import DATAFRAME_SOURCE_NAME
from popbias_spark.redaction import redact_credentials
from popbias_spark.schema.model_report import StoredModelReport, has_correction_to_write
from popbias_spark.spark.session import get_session
from popbias_spark.stage_timer import StageTimer
from popbias_spark.storage.report_table import ReportTable
from popbias_spark.storage.report_writer import open_output_table, store_reports, validate_output_table


def audit_model(log: Any, out: str | None = None, **settings: Any) -> ModelReport:
    """Audit a model against the log that it was trained on.

    Args:
        log: A path, a catalog table name, or a Spark, pandas, Polars or Arrow table.
        out: The path or catalog name of a report table. The report is compared with its history there, and stored.
        **settings: The options of `popbias audit-model`. The model is `model`, or `user_factors` and `item_factors`
            as tables or arrays, or `recommendations`, or `impressions`.

    Returns:
        The report on the model. With `arm` it is that of the first arm by name; `audit_impressions` returns them all.

    Raises:
        SettingsError: A setting is invalid, or conflicts with another.
        InputError: The log, the model or the report table is invalid, or the model's ids do not match the log's.
        EmptySnapshotError: The snapshot has no interaction.
        NoCorrectionError: The report is stored, but a `write_*` setting is set and no correction qualifies.
        DeliveryError: The report is stored, but a notification was not delivered.
        PopbiasError: A Spark job failed, or the log's spectrum did not converge.
    """
    if settings.get("impressions") is not None:
        return audit_impressions(log, out, **settings)[0]
    with notify_on_failure(log, out, settings):
        inputs, model_settings = ModelSettings.parse_inputs_and_settings(settings)
        spark = get_session(log, model_settings)
        table = open_output_table(spark, out, model_settings)
        validate_output_directories(spark, model_settings, has_output_table=out is not None)
        with translate_read_errors(model_settings):
            interaction_log = open_log(spark, log, model_settings, model_settings.slice_by)
            report = _run_audit(interaction_log, inputs, table, model_settings)
        try:
            send_notifications([report], table, model_settings)
        finally:  # takes precedence over DeliveryError, after which a caller may deploy the directories
            _require_written_correction(report, model_settings)
    return ModelReport(report)


def _require_written_correction(report: StoredModelReport, settings: ModelSettings) -> None:
    if not settings.output_directories or has_correction_to_write(report.figures.choice):
        return
    directories = " or ".join(map(redact_credentials, settings.output_directories.values()))
    error = NoCorrectionError(
        f"no correction qualifies under --max-loss {settings.max_loss:g}, so nothing was written to {directories}."
        " Keep the uncorrected model, or pass a higher --max-loss or a larger --held-out."
    )
    error.reports = [ModelReport(report)]
    raise error


def _run_audit(
    log: InteractionLog, inputs: PythonInputs, table: ReportTable | None, settings: ModelSettings
) -> StoredModelReport:
    model_name = settings.model_name or derive_model_name(inputs)
    timer = StageTimer()
    with ExitStack() as scope:
        with timer("ingest", "reading the log and the model"):
            frames = open_model(inputs, log, settings)
            item_names = read_item_names(log)
            events, snapshot = load_snapshot(log, settings, scope)
            if frames.source_name:
                validate_output_table(table, log, [snapshot], settings, model_name, frames.source_name)
            blocks = ingest_events(events, settings, scope, keep_user_ids=True, last_use=not settings.slice_by)
            if not blocks:
                raise_empty_snapshot(log, events.row_counts, snapshot)
            tables = load_model_tables(frames, log, events, blocks.catalogue, snapshot, settings)
        result = measure_model(blocks, tables, settings, timer)
    frames.require_unchanged()
    locations = inputs.locations
    for name, attribute_table in (("item_table", settings.item_table), ("user_table", settings.user_table)):
        if attribute_table is not None:
            locations[name] = attribute_table if isinstance(attribute_table, str) else DATAFRAME_SOURCE_NAME
    report = StoredModelReport(
        provenance=build_provenance(log, events.row_counts, snapshot),
        model=model_name,
        model_source=frames.source_name or f"{DATAFRAME_SOURCE_NAME} {result.fingerprint}",
        model_inputs=json.dumps({name: redact_credentials(location) for name, location in locations.items()}),
        list_columns=json.dumps(frames.list_column_names) if frames.served else None,
        figures=result.figures,
        timings=timer.get_timings(),
    )
    with ExitStack() as scope:
        spark = log.frame.sparkSession
        exports = prepare_exports(spark, frames, result.corrected_catalogue, result.correction, settings, scope)
        [report] = store_reports(attach_item_names([attach_model_assessment(report)], item_names), table, settings)
        # Written last: if the report is rejected, no output directory exists to block the rerun.
        write_exports(exports)
    return report
