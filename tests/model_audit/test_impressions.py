"""The metrics of impressions, and the comparison of reports on different users, on the local engine."""

import datetime
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from popbias_spark import InputError, ModelReport, SettingsError, compare_models
from popbias_spark.config.model_settings import ModelSettings
from popbias_spark.kernels.id_hashing import hash_ids
from popbias_spark.maths.unpaired_intervals import compare_unpaired, has_different_users
from popbias_spark.maths.user_sums import UserSums, build_metric_estimates, sum_user_deviations
from popbias_spark.storage.history_evaluation import evaluate_reports
from tests.support import impressions as support
from tests.support.model_reports import generate_split_log, make_audited_model_report, make_list_table

LOG = support.generate_log()
IMPRESSIONS = support.generate_impressions()
ALL_COLUMNS = {"arm": "variant", "position": "slot", "reward": "revenue", "slice_by": "surface", "top_n": 5}
MATRIX, HELD_OUT = generate_split_log(users=1500)


def make_served_report(name, users, **options):
    """Audit one random recommender's lists for the rows `users` of MATRIX."""
    scores = np.log(MATRIX.sum(axis=0)) * 2 + np.random.default_rng(0).gumbel(size=MATRIX.shape)
    lists = dict(zip(users, np.argsort(-scores)[users, :5], strict=True))
    return make_audited_model_report(MATRIX, name, served=make_list_table(lists), top_n=5, k=1, **options)


@pytest.fixture(scope="module")
def full_report():
    return make_served_report("full", np.arange(len(MATRIX)), held_out=HELD_OUT)


@pytest.fixture(scope="module")
def audit_arms(full_report):
    """A function that audits impressions against LOG, and returns the reports."""

    def build_reports(impressions, **options):
        provenance = replace(full_report.provenance, settings=ModelSettings(**options).model_dump_json())
        return [
            ModelReport(replace(full_report, provenance=provenance, model=arm or "live", figures=figures))
            for arm, figures in support.measure_impression_figures(LOG, impressions, **options).items()
        ]

    return build_reports


@pytest.fixture(scope="module")
def arms(audit_arms):
    return audit_arms(IMPRESSIONS, **ALL_COLUMNS, block_rows=500)


@settings(max_examples=8)
@given(seed=st.integers(0, 2**16), user_count=st.integers(1, 40), block_rows=st.sampled_from([20, 10**6]))
def test_figures_match_pandas_for_few_users_and_any_block_size(seed, user_count, block_rows):
    impressions = support.generate_impressions(user_count, seed).sample(frac=1.0, random_state=seed)
    figures = support.measure_impression_figures(LOG, impressions, block_rows=block_rows, trust_ids=True)[""]
    catalogue = sorted({*LOG.item_id, *impressions.item_id})
    rows = support.annotate_impressions(LOG, impressions)
    support.assert_figures(figures, support.compute_expected_exposure(rows, catalogue))
    assert (figures.n_impressions, figures.reward_per_user, figures.first_position) == (len(rows), None, None)


def test_positions_from_zero_give_the_same_figures(arms):
    figures = support.measure_impression_figures(LOG, IMPRESSIONS.assign(slot=IMPRESSIONS.slot - 1), **ALL_COLUMNS)
    assert (figures["control"].first_position, arms[0].first_position) == (0, 1)
    names = ("n_impressions", "discounted_effective_items", "reward_per_user")
    support.assert_figures(figures["control"], {name: getattr(arms[0], name) for name in names})


def test_exploration_with_new_items_increases_effective_items():
    is_exploration = IMPRESSIONS.slot > 4
    explored = IMPRESSIONS.assign(item_id=IMPRESSIONS.item_id.mask(is_exploration, 1000 + IMPRESSIONS.index % 500))
    before = support.measure_impression_figures(LOG, IMPRESSIONS)[""]
    after = support.measure_impression_figures(LOG, explored)[""]
    assert after.effective_items > 1.5 * before.effective_items
    assert after.new_item_share == pytest.approx((explored.item_id > LOG.item_id.max()).mean())


def test_unpaired_interval_of_a_mean_is_welchs_over_users(arms):
    rows = support.annotate_impressions(LOG, IMPRESSIONS[IMPRESSIONS.slot <= 5]).groupby(["variant", "user_id"])
    differences = compare_models(arms, against="control").differences["treatment"]
    for metric, values in (("reward_per_user", rows.revenue.sum()), ("tail_share", rows.is_tail.mean())):
        expected = stats.ttest_ind(values["treatment"], values["control"], equal_var=False).confidence_interval()
        assert differences[metric].interval == pytest.approx(tuple(expected))


def test_coverage_and_gini_are_compared_in_a_subsample_of_the_larger_arm(arms):
    displayed = support.annotate_impressions(LOG, IMPRESSIONS[IMPRESSIONS.slot <= 5])
    control = displayed[displayed.variant == "control"]
    user_ids = control.user_id.unique()
    sampled_ids = user_ids[np.argsort(hash_ids(pa.array(user_ids)))[: arms[1].users_listed]]
    catalogue = sorted({*LOG.item_id, *displayed.item_id})
    expected = support.compute_expected_exposure(control[control.user_id.isin(sampled_ids)], catalogue)
    for metric in ("coverage", "exposure_gini", "entropy"):
        comparison = compare_models(arms, against="control", no_worse={metric: "5%"})
        [result] = comparison.verdicts
        assert (result.value, result.baseline) == pytest.approx((getattr(arms[1], metric), expected[metric]))
        assert "at 110 users each" in comparison.summary().splitlines()[-1]


def test_arms_of_separate_runs_are_compared_over_the_larger_catalogue(audit_arms):
    [first] = audit_arms(IMPRESSIONS)
    sample = first.subsamples[-1]
    padded_sample = replace(sample, coverage=sample.coverage / 2, exposure_gini=(1 + sample.exposure_gini) / 2)
    padded_row = first.row() | {"catalogue_items": 2 * first.catalogue_items, "subsamples": [asdict(padded_sample)]}
    for metric in ("coverage", "exposure_gini"):
        comparison = compare_unpaired(first.row(), padded_row, metric)
        assert comparison.value == pytest.approx(comparison.baseline)


def test_gate_uses_the_measured_difference_and_says_when_the_interval_is_too_wide(arms):
    def evaluate_limits(against, limits):
        comparison = compare_models(arms, against=against, no_worse=limits)
        return comparison.passed, "too wide to decide" in comparison.summary()

    assert evaluate_limits("control", "effective_items=0") == (True, False)
    assert evaluate_limits("treatment", "effective_items=5%") == (False, False)
    loss = arms[1].effective_items - arms[0].effective_items
    assert evaluate_limits("treatment", {"effective_items": 1.01 * loss}) == (True, True)
    assert evaluate_limits("treatment", {"effective_items": 0.99 * loss}) == (False, True)
    assert evaluate_limits("control", "reward_per_user=90%") == (True, False)


@pytest.mark.parametrize("treated_share", [0.5, 0.1])
def test_a_a_splits_exclude_zero_in_3_to_8_percent_of_trials(treated_share):
    impressions = support.generate_impressions(3000, treatment_skew=1.0)
    counts = sparse.csr_array(support.build_exposure_matrix(impressions))
    rewards = impressions.groupby("user_id").revenue.sum().to_numpy()
    users = UserSums.from_users({"effective_items": counts}, {"reward_per_user": (rewards, np.ones(len(rewards)))})
    rng = np.random.default_rng(0)
    exclusions = []
    for _ in range(500):
        labels = (rng.random(len(rewards)) < treated_share).astype(int)
        totals = users.merge_cohorts(labels, 2)
        rows = []
        for arm in (0, 1):
            deviation_sums = sum_user_deviations(users.take(np.flatnonzero(labels == arm)), totals, arm)
            estimates = [vars(estimate) for estimate in build_metric_estimates(totals, arm, deviation_sums)]
            rows.append({"users_listed": totals.user_counts[arm], "estimates": estimates})
        intervals = [compare_unpaired(*rows, metric).interval for metric in ("effective_items", "reward_per_user")]
        exclusions.append([low > 0 or high < 0 for low, high in intervals])
    rates = np.mean(exclusions, axis=0)
    assert np.all((rates >= 0.03) & (rates <= 0.08)), rates


def test_served_lists_for_different_users_are_detected_and_compared_without_the_size_effect(full_report):
    users = np.arange(len(MATRIX))
    small, large, even, odd, most = (
        make_served_report(name, users[is_listed], held_out=HELD_OUT)
        for name, is_listed in {
            "small": users % 20 == 0,
            "large": users % 20 > 0,
            "even": users % 2 == 0,
            "odd": users % 2 == 1,
            "most": users > 10,
        }.items()
    )
    assert has_different_users(even.row(), odd.row())
    assert not has_different_users(most.row(), full_report.row())

    reports = [ModelReport(small), ModelReport(large)]
    assert small.coverage < 0.7 * large.coverage
    comparison = compare_models(reports, against="large", no_worse="effective_items=25%,coverage=25%")
    assert comparison.passed
    effective_items = comparison.verdicts[0]
    assert effective_items.value > small.effective_items
    assert effective_items.interval[0] < 0 < effective_items.interval[1]
    with pytest.raises(InputError, match=r"different users, .* no list scores 0"):
        compare_models(reports, against="large", no_worse="ndcg=2%")
    # A model that omits half of the users is less accurate, and not an arm.
    assert not compare_models([ModelReport(even), ModelReport(full_report)], against="full", no_worse="ndcg=2%").passed

    without_statistics = ModelReport(replace(small, figures=replace(small.figures, unpaired=None)))
    with pytest.raises(InputError, match="depends on the number of users"):
        compare_models([without_statistics, reports[1]], against="large", no_worse="coverage=1%")


def test_gate_rejects_impressions_that_are_not_comparable(arms, audit_arms, full_report):
    [untruncated] = audit_arms(IMPRESSIONS, top_n=5)
    for other, limits, message in (
        (ModelReport(full_report), "coverage=1%", "only one describes --impressions"),
        (untruncated, "coverage=1%", "only one was truncated by --position"),
        (untruncated, "reward_per_user=1%", "with --impressions and --reward"),
    ):
        with pytest.raises(InputError, match=message):
            compare_models([arms[0], other], against="control", no_worse=limits)


def test_drift_towards_popular_items_raises_an_alert(audit_arms):
    reports = []
    for day, skew in enumerate([0.8] * 8 + [1.6]):
        [report] = audit_arms(support.generate_impressions(seed=day, skew=skew, treatment_skew=skew))
        snapshot = datetime.date(2026, 1, 1) + datetime.timedelta(7 * day)
        reports.append(replace(report.stored, provenance=replace(report.provenance, snapshot=snapshot)))
    *earlier_reports, last_report = evaluate_reports(reports, None, ModelSettings()).reports
    assert not any(report.alerts for report in earlier_reports)
    assert "effective_items" in [alert.metric for alert in last_report.alerts]


MOVED_ROWS = IMPRESSIONS[IMPRESSIONS.variant == "control"].drop_duplicates("user_id")[:7].assign(variant="treatment")


@pytest.mark.parametrize(
    ("impressions", "error_type", "message"),
    [
        (pd.concat([IMPRESSIONS, MOVED_ROWS, MOVED_ROWS]), InputError, "7 of 330 users are in more than one arm"),
        (IMPRESSIONS.assign(variant=IMPRESSIONS.user_id.astype(str)), SettingsError, "the limit is 50 arms"),
        (IMPRESSIONS.assign(variant=IMPRESSIONS.variant + "@example.com"), SettingsError, "--arm .* email addresses"),
        (
            IMPRESSIONS.assign(user_id="u" + IMPRESSIONS.user_id.astype(str)).pipe(
                lambda rows: rows.assign(variant=np.resize(rows.user_id.unique()[:3], len(rows)))
            ),
            SettingsError,
            "--arm column 'variant' contains user ids",
        ),
        (IMPRESSIONS[:200].assign(variant=IMPRESSIONS.user_id.astype(str)), SettingsError, "would identify users"),
        (IMPRESSIONS.assign(slot=IMPRESSIONS.slot / 2), InputError, "negative or not an integer"),
        (IMPRESSIONS.assign(slot=IMPRESSIONS.slot + 5), InputError, "no position within --top-n 5"),
        (IMPRESSIONS.assign(slot=IMPRESSIONS.slot - (IMPRESSIONS.variant == "control")), InputError, "start at 0"),
        (IMPRESSIONS.assign(revenue=np.inf), InputError, "--reward column has a value"),
        (IMPRESSIONS.assign(item_id=IMPRESSIONS.item_id + 100), InputError, "item ids of --impressions do not match"),
        (IMPRESSIONS.assign(user_id=-IMPRESSIONS.user_id), InputError, "user ids of --impressions do not match"),
    ],
)
def test_invalid_impressions_are_rejected_without_a_user_id(impressions, error_type, message):
    with pytest.raises(error_type, match=message) as error:
        support.measure_impression_figures(LOG, impressions, **ALL_COLUMNS)
    assert str(support.FIRST_USER_ID)[:4] not in str(error.value)


def test_one_impression_of_a_new_user_has_a_summary_and_a_page(audit_arms, arms):
    [report] = audit_arms(IMPRESSIONS[-1:], reward="revenue", position="slot", trust_ids=True)
    assert (report.effective_items, report.popularity_lift) == (None, None)
    assert "The 1 impression of 1 user" in report.summary()
    for displayed_report in (report, arms[0]):
        assert displayed_report._repr_html_()


def test_impressions_without_any_reward_have_no_reward_interval():
    [figures] = support.measure_impression_figures(
        support.generate_log(), support.generate_impressions().assign(revenue=0.0), reward="revenue"
    ).values()
    [estimate] = [estimate for estimate in figures.estimates if estimate.metric == "reward_per_user"]
    assert (estimate.value, estimate.low, estimate.high) == (0, None, None)
