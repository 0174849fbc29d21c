"""Paired confidence intervals from random folds of users, so that models can be compared with no per-user data.

A fold has the same users for every model, so user effects cancel in the difference between two models. The folds are
independent, so the dispersion of their differences estimates the variance (the method of random groups).
"""

from dataclasses import dataclass
from math import inf, sqrt

import numpy as np
from scipy.special import stdtrit

from popbias_spark.maths.sample_estimates import estimate_ratio
from popbias_spark.schema.column_declaration import Row
from popbias_spark.schema.model_report import Fold

PAIRED_METRICS = ("recall", "ndcg")
FOLD_COUNT = 64
# A stored fold is an average over at least this many users.
_MIN_USERS_PER_FOLD = 10
_MIN_FOLD_COUNT = 4


@dataclass(frozen=True)
class FoldSums:
    """Sums over the held-out users, each an array of user groups × FOLD_COUNT."""

    evaluated_user_count: np.ndarray
    recall: np.ndarray
    ndcg: np.ndarray

    def __add__(self, other: "FoldSums") -> "FoldSums":
        return FoldSums(
            self.evaluated_user_count + other.evaluated_user_count, self.recall + other.recall, self.ndcg + other.ndcg
        )

    def to_report_folds(self) -> list[Fold]:
        """Merge folds until each has enough users, and return their means. Return [] if too few folds remain."""
        fold_count = FOLD_COUNT
        while fold_count >= _MIN_FOLD_COUNT:
            user_counts, recall_sums, ndcg_sums = (
                sums.reshape(-1, fold_count).sum(axis=0) for sums in (self.evaluated_user_count, self.recall, self.ndcg)
            )
            if user_counts.min() >= _MIN_USERS_PER_FOLD:
                return [
                    Fold(round(user_count), float(recall / user_count), float(ndcg / user_count))
                    for user_count, recall, ndcg in zip(user_counts, recall_sums, ndcg_sums, strict=True)
                ]
            fold_count //= 2
        return []


@dataclass(frozen=True)
class RatioEstimate:
    """An estimate and its 95% confidence interval. A field is None if there are too few users to compute it."""

    value: float | None
    low: float | None
    high: float | None


def compute_margin_of_error(variance: float, sample_count: int) -> float:
    """Compute the half-width of Student's 95% interval for an estimate with this `variance`; inf for one sample."""
    return float(stdtrit(sample_count - 1, 0.975)) * sqrt(variance) if sample_count > 1 else inf


def estimate_ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> RatioEstimate:
    """Estimate Σnumerators / Σdenominators over independent folds, with the linearised interval of a ratio."""
    denominator = denominators.sum()
    if denominator <= 0:
        return RatioEstimate(None, None, None)
    if np.count_nonzero(denominators) < _MIN_FOLD_COUNT:
        return RatioEstimate(float(numerators.sum() / denominator), None, None)
    ratio, standard_error = estimate_ratio(numerators, denominators)
    margin = compute_margin_of_error(standard_error**2, len(denominators))
    return RatioEstimate(ratio, ratio - margin, ratio + margin)


def compute_paired_interval(row: Row, baseline: Row, metric: str) -> tuple[float, float] | None:
    """Compute the 95% interval of the difference in `metric` between two model reports.

    Args:
        row: The report of one model.
        baseline: The report whose value is subtracted.
        metric: One of PAIRED_METRICS.

    Returns:
        The lower and upper bounds, or None if the reports have too few folds or different held-out pairs.
    """
    if not row["folds"] or row["held_out_id"] != baseline["held_out_id"]:
        return None
    user_counts = np.array([fold["users"] for fold in row["folds"]])
    means = np.array([fold[metric] for fold in row["folds"]])
    baseline_means = np.array([fold[metric] for fold in baseline["folds"]])
    estimate = estimate_ratio_interval(user_counts * (means - baseline_means), user_counts)
    return None if estimate.low is None or estimate.high is None else (estimate.low, estimate.high)
