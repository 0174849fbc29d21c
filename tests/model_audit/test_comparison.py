"""Model comparison: paired intervals, the comparison table and the --no-worse gate."""

import datetime

import numpy as np
import pytest
from scipy import stats

from popbias_spark import InputError, ModelReport, SettingsError
from popbias_spark.maths.paired_intervals import FOLD_COUNT, FoldSums, compute_paired_interval, estimate_ratio_interval
from popbias_spark.model_audit.model_comparison import evaluate_gate
from popbias_spark.pipelines.compare import compare_models
from popbias_spark.storage.report_table import open_report_table
from tests.support.model_reports import (
    compute_dense_accuracy,
    compute_dense_top_lists,
    compute_svd_factors,
    generate_split_log,
    make_audited_model_report,
)
from tests.support.report_tables import copy_format_1_table

MATRIX, HELD_OUT = generate_split_log(users=900)
RANKS = {"live": 6, "weak": 3}


def audit_svd_model(name, rank, **options):
    users, items = compute_svd_factors(MATRIX, rank)
    defaults = {"held_out": HELD_OUT, "what_if": [], "k": 2}
    return make_audited_model_report(MATRIX, name=name, users=users, items=items, **defaults | options)


def compute_svd_accuracy(rank):
    users, items = compute_svd_factors(MATRIX, rank)
    return compute_dense_accuracy(compute_dense_top_lists(users @ items.T, MATRIX), HELD_OUT)


@pytest.fixture(scope="module")
def reports():
    return {name: audit_svd_model(name, rank) for name, rank in RANKS.items()}


@pytest.fixture(scope="module")
def table_path(reports, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("compare") / "models")
    for report in (audit_svd_model("old", 2, day=datetime.date(2026, 1, 3)), *reports.values()):
        open_report_table(path).replace([report])
    return path


def test_paired_interval_matches_a_paired_t_test_over_users(reports):
    live = compute_svd_accuracy(RANKS["live"])
    weak = compute_svd_accuracy(RANKS["weak"])
    for metric in ("recall", "ndcg"):
        low, high = compute_paired_interval(reports["weak"].row(), reports["live"].row(), metric)
        expected_low, expected_high = stats.ttest_rel(weak[metric], live[metric]).confidence_interval()
        assert low + high == pytest.approx(expected_low + expected_high)
        assert high - low == pytest.approx(expected_high - expected_low, rel=0.25)


def test_fold_interval_has_95_percent_coverage():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(1000):
        folds = rng.integers(0, 16, 300)
        differences = (rng.random(300) < 0.3) * rng.normal(0.1, 0.3, 300)
        estimate = estimate_ratio_interval(np.bincount(folds, differences), np.bincount(folds))
        covered_count += estimate.low < 0.03 < estimate.high
    assert 930 < covered_count < 970


@pytest.mark.parametrize(("user_count", "expected_fold_count"), [(30, 0), (200, 8), (5000, FOLD_COUNT)])
def test_every_stored_fold_has_at_least_10_users(user_count, expected_fold_count):
    counts = np.bincount(np.random.default_rng(0).integers(0, FOLD_COUNT, user_count), minlength=FOLD_COUNT)[None]
    folds = FoldSums(counts, counts / 2, counts / 4).to_report_folds()
    assert len(folds) == expected_fold_count
    assert all(fold.users >= 10 and (fold.recall, fold.ndcg) == (0.5, 0.25) for fold in folds)


def test_summary_lists_the_models_of_the_latest_snapshot_and_the_reference_models(table_path, reports):
    lines = compare_models(table_path, against="live").summary().splitlines()[4:]
    assert [line.split("  ")[0] for line in lines] == ["live", "weak", "Most popular items", "The log's own forecast"]
    assert f"{reports['weak'].ndcg - reports['live'].ndcg:+.4f} (-" in lines[1]


@pytest.mark.parametrize("metric", ["ndcg", "effective_items", "avg_popularity"])
def test_gate_uses_the_direction_of_each_metric(reports, metric):
    live_value = getattr(reports["live"], metric)
    difference = abs(getattr(reports["weak"], metric) - live_value)
    model_reports = [ModelReport(report) for report in reports.values()]

    def is_gate_passed(against, allowance):
        return compare_models(model_reports, against=against, no_worse={metric: allowance}).passed

    assert is_gate_passed("weak", 0)
    assert is_gate_passed("live", 1.01 * difference)
    assert not is_gate_passed("live", 0.99 * difference)
    assert is_gate_passed("live", f"{101 * difference / live_value}%")
    assert not is_gate_passed("live", f"{99 * difference / live_value}%")


def test_failed_gate_exits_with_3_and_prints_the_reason(command, table_path, tmp_path):
    config_path = tmp_path / "audit.toml"
    config_path.write_text('window = "28d"\nagainst = "live"\n[no_worse]\nndcg = "2%"\n')
    failed = command("compare", table_path, "--config", config_path)
    assert failed.code == 3
    assert (failed.out + failed.err).count("FAIL weak: ndcg is") == 1
    assert "paired 95% interval" in failed.out
    assert "weak on ndcg" in failed.err
    assert "FAIL weak: ndcg is" in command("compare", table_path, "--config", config_path, "--json").err
    passed = command("compare", table_path, "--against", "weak", "--no-worse", "ndcg=0,coverage=1%", "--json")
    assert passed.code == 0
    assert [[verdict["passed"] for verdict in row["verdicts"]] for row in passed.rows] == [[], [True, True]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": None}, "has no ndcg"),
        ({"held_out": HELD_OUT * (np.arange(len(HELD_OUT)) > 5)[:, None]}, "same held-out pairs"),
        ({"top_n": 5}, "top_n differs"),
        ({"count_repeats": True}, "--count-repeats"),
    ],
)
def test_gate_rejects_incomparable_reports(reports, options, message):
    model_reports = [ModelReport(reports["live"]), ModelReport(audit_svd_model("new", 6, **options))]
    with pytest.raises(InputError, match=message):
        compare_models(model_reports, against="live", no_worse="ndcg=50%")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"against": "old"}, InputError, "Audit it on the same snapshot"),
        ({"against": "live", "candidate": "typo"}, InputError, "no report for model typo"),
        ({"against": "old", "snapshot": "2026-01-03", "no_worse": "ndcg=1"}, InputError, "Audit the candidate too"),
        ({"against": "live", "no_worse": "ndgc=1%"}, SettingsError, "Did you mean 'ndcg'"),
        ({"against": "live", "no_worse": "ndcg"}, SettingsError, "such as 2%"),
        ({"against": "live", "no_worse": ""}, SettingsError, "--no-worse"),
        ({"no_worse": "ndcg=1%"}, SettingsError, "needs --against"),
    ],
)
def test_gate_with_a_missing_model_or_limit_raises_instead_of_passing(table_path, options, error_type, message):
    with pytest.raises(error_type, match=message):
        compare_models(table_path, **options)


def test_format_1_model_reports_can_be_compared(tmp_path):
    comparison = compare_models(copy_format_1_table("model_reports", tmp_path))
    assert f"{comparison.rows[0]['coverage']:.1%}" in comparison.summary()
    with pytest.raises(InputError, match="reports on logs"):
        compare_models(copy_format_1_table("reports", tmp_path))


def test_model_names_are_escaped_in_html(reports):
    model_reports = [ModelReport(audit_svd_model("<b>x", 3)), ModelReport(reports["live"])]
    html = compare_models(model_reports, against="<b>x")._repr_html_()
    assert "<b>" not in html
    assert "&lt;b&gt;x" in html


@pytest.mark.parametrize("metric", ["ndcg", "coverage", "seen_share", "alignment_gain"])
def test_absolute_allowance_beyond_the_range_of_the_metric_is_rejected(reports, metric):
    with pytest.raises(InputError, match=r"would pass any model.* write 2%"):
        evaluate_gate(reports["weak"].row(), reports["live"].row(), metric, "2")
