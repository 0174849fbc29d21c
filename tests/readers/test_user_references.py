"""A user id that a SQL expression compares with a column other than the user column is never stored."""

import json

import pandas as pd
import pytest

from popbias_spark.config.audit_settings import AuditSettings
from popbias_spark.config.model_settings import ModelSettings
from popbias_spark.errors import SettingsError
from popbias_spark.kernels.row_counts import RowCounts
from popbias_spark.readers import user_references
from popbias_spark.readers.impression_log import open_impression_sources
from popbias_spark.readers.interaction_log import open_log
from popbias_spark.readers.provenance import build_provenance

TEXT_EVENTS = pd.DataFrame(
    {
        "user": [f"u{index}" for index in range(12)],
        "item": "i1",
        "host": ["u1", "u2", "u3"] * 4,
        "guests": [["u1", "u2"]] * 12,
        "origin": ["search", "mail", "u4"] * 4,
        "variant": ["v1", "v2"] * 6,
        "rating": range(12),
    }
)
NAMED_EVENTS = pd.DataFrame({"user": ["ann", "bob", "buy"], "item": 1, "referrer": "ann", "kind": "buy"})
NUMERIC_EVENTS = pd.DataFrame(
    {
        "user": [170_003, 530_011, 910_021],
        "item": 1,
        "host": [530_011, 910_021, 170_003],
        "store": [170_003, 5, 700_000],
    }
)


def build_log_provenance(spark, events, **options):
    return build_provenance(open_log(spark, events, AuditSettings.from_options(options)), RowCounts(), None)


@pytest.mark.parametrize(
    ("events", "condition", "expected"),
    [
        (
            TEXT_EVENTS,
            "host != 'u1' AND rating >= 4 AND variant = 'v1'",
            "host != ? AND rating >= 4 AND variant = 'v1'",
        ),
        (TEXT_EVENTS, "lower(host) = 'u999' AND user != 'u2'", "lower(host) = ? AND user != ?"),
        (TEXT_EVENTS, "array_contains(guests, 'u1') OR origin = 'u4'", "array_contains(guests, ?) OR origin = ?"),
        (NAMED_EVENTS, "referrer != 'bob' AND kind = 'buy'", "referrer != ? AND kind = 'buy'"),
        (NUMERIC_EVENTS, "host != 530011 AND store != 700000", "host != ? AND store != 700000"),
    ],
)
def test_user_ids_are_masked(spark, events, condition, expected):
    assert json.loads(build_log_provenance(spark, events, where=condition).settings)["where"] == expected


@pytest.mark.parametrize(
    ("events", "condition", "user_id"),
    [(TEXT_EVENTS, "host != u11", "u11"), (NAMED_EVENTS, "referrer != bob", "bob")],
)
def test_unquoted_user_id_is_not_in_the_error(spark, events, condition, user_id):
    with pytest.raises(SettingsError, match=f"the name at character {condition.index(user_id) + 1} ") as error:
        build_log_provenance(spark, events, where=condition)
    assert user_id not in str(error.value)


def test_hashes_depend_neither_on_the_id_nor_on_the_rows(spark):
    first = build_log_provenance(spark, TEXT_EVENTS, where="host = 'u1'", weight="if(host = 'u2', rating, 0)")
    second = build_log_provenance(spark, TEXT_EVENTS[2:], where="host = 'u3'", weight="if(host = 'u1', rating, 0)")
    assert (first.settings, first.selection_id, first.settings_id) == (
        (second.settings, second.selection_id, second.settings_id)
    )


def test_impression_filter_is_masked(spark):
    sources = open_impression_sources(spark, TEXT_EVENTS, TEXT_EVENTS, ModelSettings(impression_where="host != 'u1'"))
    assert sources.log.settings.impression_where == "host != ?"


def test_ordinary_literals_run_no_job(spark, monkeypatch):
    monkeypatch.delattr(user_references, "select_user_like_values")
    condition = (
        "origin IN ('mail', '2026-01-01', '1.2.3') AND rating IN (4, 20260101) AND rating < 100000 AND item = 'i1'"
    )
    assert json.loads(build_log_provenance(spark, TEXT_EVENTS, where=condition).settings)["where"] == condition
