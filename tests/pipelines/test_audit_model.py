"""`audit-model` on Spark: its inputs, exports and stored reports. tests/model_audit covers the metrics."""

import json
import shlex

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer
from pyspark.ml.recommendation import ALS

from popbias_spark import DeliveryError, InputError, audit_model
from popbias_spark.presentation.model_text import build_correction_command
from tests.support import reference
from tests.support.model_reports import (
    assert_metrics,
    compute_dense_top_lists,
    compute_svd_factors,
    generate_split_log,
    measure_model_figures,
)
from tests.support.spark_helpers import to_approx, write_log_file
from tests.support.webhook_server import get_message_titles, run_webhook_server

MATRIX, HELD_OUT_MATRIX = generate_split_log()
USERS, ITEMS = compute_svd_factors(MATRIX)
LOG = reference.convert_to_events(MATRIX)
HELD_OUT = reference.convert_to_events(HELD_OUT_MATRIX)
ARRAY_OPTIONS = {"user_factors": USERS, "item_factors": ITEMS, "k": 1}


def make_factor_frame(vectors, **columns):
    return pd.DataFrame({"id": range(len(vectors)), "features": list(vectors), **columns})


def sort_factors_by_label(factors, labels):
    """Return the vectors of `factors`, whose ids are indices into `labels`, in ascending order of integer label."""
    return np.stack(factors.sort_values("id").features)[np.argsort(np.array(labels, int))]


def test_distributed_audit_matches_the_in_process_audit_and_exports_its_correction(spark, tmp_path):
    bias = np.log(MATRIX.sum(axis=0), dtype=np.float32) / 20
    log = LOG.assign(market=LOG.user_id % 2, aisle=LOG.item_id % 3, title="item " + LOG.item_id.astype(str))
    unknown_item = pd.DataFrame({"id": [9999], "features": [np.ones(6, np.float32)], "bias": np.float32(2)})
    item_factors = pd.concat([make_factor_frame(ITEMS, bias=bias), unknown_item])
    report = audit_model(
        spark.createDataFrame(log),
        user_factors=pl.from_pandas(make_factor_frame(USERS, bias=7.0)),
        item_factors=pa.Table.from_pandas(item_factors, preserve_index=False),
        held_out=HELD_OUT,
        max_loss=0.1,
        write_factors=tmp_path / "factors",
        write_weights=tmp_path / "weights",
        slice_by="market",
        item_category="aisle",
        item_name="title",
        whole_rows=0,
        k=2,
    )

    users = np.column_stack([USERS, np.ones(len(USERS), np.float32)])
    items = np.column_stack([ITEMS, bias])
    expected = measure_model_figures(
        MATRIX, users=users, items=items, held_out=HELD_OUT_MATRIX, max_loss=0.1, write_weights="x", k=2
    )
    for name in ("ndcg", "effective_items_after", "ndcg_loss", "correction", "match_score", "held_out_id"):
        assert getattr(report, name) == to_approx(getattr(expected, name))

    factors = pd.read_parquet(tmp_path / "factors").set_index("id").sort_index()
    assert (factors.features[9999].tolist(), factors.bias[9999]) == ([1] * 6, 2)
    corrected_scores = (USERS @ np.stack(factors.features).T + factors.bias.to_numpy())[:, :-1]
    [selected] = [point for point in report.corrections if point.chosen]
    assert_metrics(selected, MATRIX, compute_dense_top_lists(corrected_scores, MATRIX), HELD_OUT_MATRIX)
    weights = pd.read_parquet(tmp_path / "weights").sort_values("id")
    weighted_scores = users @ items.T * weights.weight.to_numpy() + weights.offset.to_numpy()
    np.testing.assert_allclose(weighted_scores, corrected_scores, atol=1e-5)

    lists = compute_dense_top_lists(users @ items.T, MATRIX)
    assert_metrics(report.slices[1], MATRIX, {user: lists[user] for user in lists if user % 2})
    shares = np.bincount(np.concatenate(list(lists.values())) % 3) / (10 * len(lists))
    expected_shares = dict(zip("012", shares, strict=True))
    assert {entry.category: entry.exposure_share for entry in report.categories} == to_approx(expected_shares)
    assert f"item {report.over_exposed[0].item} (" in " ".join(report.summary().split())


def test_slices_read_on_the_driver_are_joined_with_factors_read_by_spark(spark, tmp_path):
    log_path = tmp_path / "log.parquet"
    LOG.assign(market=LOG.user_id % 2).to_parquet(log_path)
    factors = {"user_factors": make_factor_frame(USERS), "item_factors": make_factor_frame(ITEMS)}
    report = audit_model(str(log_path), **factors, held_out=HELD_OUT, slice_by="market", k=2)
    lists = compute_dense_top_lists(USERS @ ITEMS.T, MATRIX)
    assert_metrics(report.slices[1], MATRIX, {user: lists[user] for user in lists if user % 2})


def test_pipeline_indices_are_mapped_through_its_string_indexer(spark, command, tmp_path):
    """The log has one user and one item more than the training data, and integer ids that overlap the indices."""
    indexer = StringIndexer(inputCols=["user_id", "item_id"], outputCols=["u", "i"])
    als = ALS(rank=4, maxIter=2, implicitPrefs=True, userCol="u", itemCol="i", ratingCol="one", seed=0).setNumBlocks(1)
    pipeline = Pipeline(stages=[indexer, als]).fit(spark.createDataFrame(LOG.assign(one=1.0)))
    pipeline_path = tmp_path / "pipeline"
    pipeline.save(str(pipeline_path))
    indexer_model, als_model = pipeline.stages
    user_labels, item_labels = indexer_model.labelsArray
    users = sort_factors_by_label(als_model.userFactors.toPandas(), user_labels).astype(np.float32)
    items = sort_factors_by_label(als_model.itemFactors.toPandas(), item_labels).astype(np.float32)
    matrix = np.pad(MATRIX, (0, 1))
    matrix[-1, -1] = 1
    log_path = write_log_file(tmp_path, reference.convert_to_events(matrix).to_csv(index=False))

    report = audit_model(str(log_path), model=pipeline, k=1)
    assert_metrics(report, matrix, compute_dense_top_lists(users @ items.T, MATRIX))

    arguments = ["audit-model", log_path, "--out", tmp_path / "out", "--k", 1]
    [row] = command(*arguments, "--model", pipeline_path, "--json", "--write-factors", tmp_path / "factors").rows
    assert (row["avg_popularity"], row["model"]) == (pytest.approx(report.avg_popularity), "pipeline")
    shrunk_items = sort_factors_by_label(pd.read_parquet(tmp_path / "factors"), item_labels)
    assert_metrics(report.what_if[2], matrix, compute_dense_top_lists(users @ shrunk_items.T, MATRIX), tolerance=1e-3)

    als_path = next(pipeline_path.glob("stages/*ALS*"))
    command(*arguments, "--model", als_path).assert_error(2, "--user-map")


def test_suggested_command_writes_the_reported_lists(spark, command, tmp_path, monkeypatch):
    scores = USERS @ ITEMS.T - 5
    candidates = compute_dense_top_lists(scores, MATRIX, 50)
    rows = [(user, f"i{item}", scores[user, item]) for user, items in candidates.items() for item in items]
    served = pd.DataFrame(rows, columns=["user", "item", "prediction"]).assign(rating=1)
    served_path = write_log_file(tmp_path, served.to_csv(index=False), "it's.csv")
    log_path, held_out_path = (
        write_log_file(tmp_path, events.assign(item_id="i" + events.item_id.astype(str)).to_csv(index=False), name)
        for events, name in ((LOG, "log.csv"), (HELD_OUT, "later.csv"))
    )
    table_path = tmp_path / "out"
    options = ["--recommendations", served_path, "--held-out", held_out_path, "--max-loss", 0.1, "--k", 1]
    [row] = command("audit-model", log_path, "--out", table_path, *options, "--json").rows
    assert row["corrected_lists"] == "served"
    assert row["effective_items_after"] > 1.1 * row["effective_items"]

    output_directory = tmp_path / "new"
    _, *arguments = shlex.split(build_correction_command(row).replace("corrected/", str(output_directory)))
    result = command(*arguments, "--out", table_path)
    assert (result.code, result.out.splitlines()[-1]) == (0, f"Wrote the lists to {output_directory}")
    exported = pd.read_parquet(output_directory).sort_values("rank")
    lists = {int(user): items.str[1:].astype(int).tolist() for user, items in exported.groupby("user")["item"]}
    [selected] = [point for point in row["corrections"] if point["chosen"]]
    assert_metrics(pd.Series(selected), MATRIX, lists, HELD_OUT_MATRIX)
    command(*arguments, "--out", table_path).assert_error(2, "exists already")
    with run_webhook_server(tmp_path, monkeypatch) as server:
        assert command(*arguments, "--out", table_path, "--notify", server.address).code == 0


def test_retry_after_a_failed_delivery_keeps_the_written_correction(spark, tmp_path, monkeypatch):
    directory = tmp_path / "factors"
    with run_webhook_server(tmp_path, monkeypatch) as server:
        options = {**ARRAY_OPTIONS, "what_if": [], "write_factors": directory, "notify": server.address}
        options["thresholds"] = {"model": {"coverage": {"max": 0}}}
        server.status = 503
        with pytest.raises(DeliveryError):
            audit_model(LOG, str(tmp_path / "out"), **options)
        file_contents = {file: file.read_bytes() for file in directory.iterdir()}
        server.status = 200
        audit_model(LOG, str(tmp_path / "out"), **options)
        assert get_message_titles(server) == ["1 new incident"]
        with pytest.raises(InputError, match="exists already"):
            audit_model(LOG, str(tmp_path / "out"), **options, shrink=0.4)
    assert {file: file.read_bytes() for file in directory.iterdir()} == file_contents


def test_command_fails_after_storing_the_report_if_no_correction_is_written(spark, command, tmp_path):
    # Each user's top item is unique and is their held-out item, so no correction shows more items.
    users = np.arange(40)
    log = pd.DataFrame({"user": users, "item": users})
    held_out = log.assign(item=(users + 1) % 40)
    served = pd.concat(log.assign(item=(users + rank) % 40, p=1 / rank) for rank in (1, 2))
    log_path, held_out_path, served_path = (
        write_log_file(tmp_path, frame.to_parquet(index=False), f"{name}.parquet")
        for name, frame in (("log", log), ("later", held_out), ("served", served))
    )
    inputs = [log_path, "--recommendations", served_path, "--list-score", "p", "--held-out", held_out_path]
    outputs = ["--out", tmp_path / "out", "--write-lists", tmp_path / "new", "--outcome", tmp_path / "outcome.json"]
    result = command("audit-model", *inputs, *outputs, "--max-loss", 0.05, "--top-n", 1, "--k", 1, "--details")
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert (result.code, outcome["outcome"]) == (6, "uncorrected")
    assert "nothing was written" in outcome["error"]
    assert "List columns: user 'user', item 'item', score 'p'" in result.out
    assert (tmp_path / "out").exists()
    assert not (tmp_path / "new").exists()


def test_in_memory_model_does_not_overwrite_a_different_model(spark, tmp_path):
    table_path = str(tmp_path / "out")
    first = audit_model(LOG, table_path, **ARRAY_OPTIONS)
    rerun = audit_model(LOG, table_path, **ARRAY_OPTIONS)
    assert first.model_source == rerun.model_source
    assert json.loads(first.model_inputs) == {}
    with pytest.raises(InputError, match="--model-name"):
        audit_model(LOG, table_path, **ARRAY_OPTIONS | {"item_factors": ITEMS * 2})


def test_early_held_out_events_are_excluded_unless_random_split_is_set(spark):
    dates = np.where(HELD_OUT.index % 3, "2026-02-01", "2026-01-20")
    log = LOG.assign(timestamp="2026-01-31")
    held_out = HELD_OUT.assign(timestamp=dates)
    report = audit_model(log, held_out=held_out, **ARRAY_OPTIONS)
    assert (report.held_out_early, report.held_out_pairs) == (np.sum(dates < "2026-02"), np.sum(dates > "2026-02"))
    report = audit_model(log, held_out=held_out, random_split=True, **ARRAY_OPTIONS)
    assert report.held_out_pairs == len(HELD_OUT)
