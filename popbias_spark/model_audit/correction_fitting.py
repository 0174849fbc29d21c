"""Fit the item weights of each correction method, and propose the strengths to evaluate exactly.

Fitting runs on the driver, on the top candidates of a sample of the users. No reported metric comes from this sample:
all are computed afterwards from the exact lists of all users.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from popbias_spark.execution.engine import PartitionedCollection
from popbias_spark.execution.local_engine import LocalEngine
from popbias_spark.execution.planner import choose_driver_thread_count
from popbias_spark.kernels.accuracy import compute_user_accuracy
from popbias_spark.kernels.candidates import CandidateLists
from popbias_spark.kernels.topn import NO_ITEM
from popbias_spark.maths.corrections import CORRECTION_METHODS, Correction, CorrectionMethod, PenaltyRule
from popbias_spark.maths.exposure import compute_effective_items
from popbias_spark.maths.paired_intervals import estimate_ratio_interval
from popbias_spark.model_audit.candidate_sampling import sample_candidates
from popbias_spark.model_audit.recommendation_lists import Ranker
from popbias_spark.model_audit.user_shard import UserShard

_STRENGTH_GROWTH_FACTOR = 1.6
_BISECTION_STEPS = 4
_FIXED_POINT_ITERATIONS = 10
# The strengths to propose, as multiples of the best strength on the sample.
_STRENGTH_MULTIPLIERS = (0.3, 0.65, 0.88, 1, 1.3, 2.5)
# A weight of e⁻²⁰ is effectively 0, but does not underflow in float32.
_MAX_PENALTY = 20


@dataclass(frozen=True)
class _Sample:
    """The sampled users' candidates. `candidates` and `popularity` are indexed by position in `items`."""

    candidates: CandidateLists
    # The catalogue indices of the items that occur among the candidates.
    items: np.ndarray
    # Edge keys of the held-out pairs in the selection folds, with catalogue indices.
    relevant_keys: np.ndarray
    popularity: np.ndarray
    list_length: int
    # The sampled fraction of the log's users.
    user_fraction: float
    # The effective items of the uncorrected lists. It normalises strengths, so that they compare across models.
    exposure_scale: float = 1
    # The score that an offset of strength 1 subtracts from an item with 1/exposure_scale of the exposure.
    score_unit: float = 1


@dataclass(frozen=True)
class _Trial:
    """One method at one strength, fitted and evaluated on the sample."""

    strength: float
    # Per sample item: −log(weight), or for an offset rule, −offset in score units.
    penalties: np.ndarray
    effective_items: float
    # Of each sampled user with a held-out pair in the selection folds.
    ndcg: np.ndarray


def fit_corrections(
    shards: PartitionedCollection[UserShard],
    ranker: Ranker,
    popularity: np.ndarray,
    n_users: int,
    max_loss: float,
    identity: Correction,
    constant_axis: np.ndarray | None,
) -> list[Correction]:
    """Fit each method at several strengths around the best one within `max_loss`.

    Args:
        shards: The joined log and model inputs.
        ranker: The source of the lists to correct.
        popularity: The user count of each catalogue item.
        n_users: The log's user count.
        max_loss: The maximum fraction of NDCG that a correction may lose.
        identity: The identity correction, whose axis is used by the methods without offsets.
        constant_axis: An axis whose dot product with every user vector is 1. If None, offset methods are skipped.

    Returns:
        The proposed corrections, by method and then by ascending strength.
    """
    sample = _build_sample(shards, ranker, popularity, n_users)
    if not len(sample.items):
        return []
    baseline = _evaluate_trial(sample, CORRECTION_METHODS[0], 0, np.zeros(len(sample.items)))
    sample = replace(sample, exposure_scale=baseline.effective_items)
    methods = [
        method for method in CORRECTION_METHODS if constant_axis is not None or method.rule is not PenaltyRule.OFFSET
    ]
    local_engine = LocalEngine(choose_driver_thread_count(shards.engine))
    search = partial(_search_strengths, sample, baseline=baseline, max_loss=max_loss)
    trials_by_method = local_engine.parallelize(methods).map(search).collect()

    corrections = []
    for method, trials in zip(methods, trials_by_method, strict=True):
        axis = constant_axis if constant_axis is not None and method.rule is PenaltyRule.OFFSET else identity.axis
        offset_unit = _compute_offset_unit(sample, method)
        for trial in trials:
            penalties = np.zeros(len(popularity))
            penalties[sample.items] = trial.penalties
            weights, offsets = _compute_adjustments(method, trial.strength, penalties, popularity, offset_unit)
            corrections.append(Correction(method.name, trial.strength, weights, offsets, axis))
    return corrections


def _build_sample(
    shards: PartitionedCollection[UserShard], ranker: Ranker, popularity: np.ndarray, n_users: int
) -> _Sample:
    lists, scores, relevant_keys = sample_candidates(shards, ranker, n_users)
    items = np.flatnonzero(np.bincount(lists[lists >= 0]))
    # The extra last entry maps NO_ITEM (−1) to itself.
    sample_indices = np.full(len(popularity) + 1, NO_ITEM, np.int32)
    sample_indices[items] = np.arange(len(items))
    mean_score_range = 0.0
    if len(items):
        top_scores = np.ma.masked_invalid(scores[:, : 2 * ranker.length])
        mean_score_range = float(np.ma.filled(np.mean(top_scores.max(axis=1) - top_scores.min(axis=1)), 0))
    candidates = CandidateLists.from_dense(sample_indices[lists], scores)
    return _Sample(
        candidates=candidates,
        items=items,
        relevant_keys=relevant_keys,
        popularity=popularity[items],
        list_length=ranker.length,
        user_fraction=len(lists) / n_users,
        score_unit=mean_score_range or 1,
    )


def _search_strengths(sample: _Sample, method: CorrectionMethod, baseline: _Trial, max_loss: float) -> list[_Trial]:
    """Increase the strength until the loss far exceeds `max_loss`, bisect at that limit, and return trials near it.

    The bisection includes the margin of error that `select_correction` will apply, as predicted from the sample.
    """

    def compute_loss(trial: _Trial) -> float:
        return 1 - trial.ndcg.sum() / baseline.ndcg.sum() if baseline.ndcg.any() else 0

    def is_feasible(trial: _Trial) -> bool:
        loss = estimate_ratio_interval(baseline.ndcg - trial.ndcg, baseline.ndcg)
        margin = 0 if loss.high is None or loss.value is None else loss.high - loss.value
        return bool(compute_loss(trial) + margin * np.sqrt(sample.user_fraction) <= max_loss)

    trials = [baseline]
    strength = method.min_strength
    while strength <= method.max_strength:
        trials.append(_fit_penalties(sample, method, strength, trials[-1].penalties))
        # Stop only while the loss is rising: the popularity exponent alone can cause a large loss that a greater
        # strength recovers.
        if len(trials) > 2 and compute_loss(trials[-1]) > max(2.5 * max_loss, 0.1, compute_loss(trials[-2])):
            break
        strength *= _STRENGTH_GROWTH_FACTOR

    # These two trials extend the reported curve across `max_loss` itself, however large the margin is.
    crossing_index = max(index for index, trial in enumerate(trials) if compute_loss(trial) <= max_loss)
    crossing_strengths = [trial.strength for trial in trials[crossing_index : crossing_index + 2]]
    feasible_indices = [index for index, trial in enumerate(trials) if is_feasible(trial)]
    best_index = max(feasible_indices, key=lambda index: trials[index].effective_items)
    best = trials[best_index]
    if best_index + 1 < len(trials) and not is_feasible(trials[best_index + 1]):
        infeasible = trials[best_index + 1]
        for _ in range(_BISECTION_STEPS):
            midpoint = _fit_penalties(sample, method, (best.strength + infeasible.strength) / 2, best.penalties)
            trials.append(midpoint)
            if is_feasible(midpoint):
                best = midpoint
            else:
                infeasible = midpoint

    strengths = np.array([trial.strength for trial in trials[1:]])
    best_strength = best.strength or method.min_strength
    targets = [*(factor * best_strength for factor in _STRENGTH_MULTIPLIERS), *crossing_strengths]
    nearest_indices = {np.argmin(np.abs(strengths - target)) for target in targets}
    return sorted((trials[1 + index] for index in nearest_indices), key=lambda trial: trial.strength)


def _fit_penalties(sample: _Sample, method: CorrectionMethod, strength: float, penalties: np.ndarray) -> _Trial:
    """Solve for the penalties by fixed-point iteration, starting from `penalties`.

    Penalties and exposure depend on each other. Each step is damped by the slope of that dependence.
    """
    strength = float(f"{strength:.3g}")
    step_sizes = np.ones(len(penalties))
    previous_residuals = np.zeros(len(penalties))
    for _ in range(0 if method.rule is PenaltyRule.POPULARITY else _FIXED_POINT_ITERATIONS):
        counts = _count_exposure(sample, _rerank_sample(sample, method, strength, penalties))
        if method.rule is PenaltyRule.BALANCE:
            targets = strength * np.log1p(counts)
            slope = np.float64(strength)
        else:
            targets = strength * sample.exposure_scale * counts / max(counts.sum(), 1)
            slope = targets
        residuals = targets - penalties
        # Similar users switch items together, which causes oscillation. Halve the step where the sign flipped.
        step_sizes = np.where(residuals * previous_residuals < 0, step_sizes / 2, np.minimum(step_sizes * 1.2, 1))
        penalties = penalties + residuals * step_sizes * 0.5 / (1 + 3 * slope)
        previous_residuals = residuals
    return _evaluate_trial(sample, method, strength, penalties)


def _evaluate_trial(sample: _Sample, method: CorrectionMethod, strength: float, penalties: np.ndarray) -> _Trial:
    lists = _rerank_sample(sample, method, strength, penalties)
    catalogue_lists = np.append(sample.items, NO_ITEM)[lists]
    accuracy = compute_user_accuracy(catalogue_lists, sample.relevant_keys)
    ndcg = accuracy.ndcg[accuracy.is_evaluated]
    return _Trial(strength, penalties, compute_effective_items(_count_exposure(sample, lists)) or 0, ndcg)


def _rerank_sample(sample: _Sample, method: CorrectionMethod, strength: float, penalties: np.ndarray) -> np.ndarray:
    offset_unit = _compute_offset_unit(sample, method)
    weights, offsets = _compute_adjustments(method, strength, penalties, sample.popularity, offset_unit)
    return sample.candidates.rerank(weights, offsets, sample.list_length)


def _count_exposure(sample: _Sample, lists: np.ndarray) -> np.ndarray:
    """Count the lists that contain each sample item, ignoring NO_ITEM."""
    return np.bincount(lists.ravel() + 1, minlength=len(sample.items) + 1)[1:]


def _compute_offset_unit(sample: _Sample, method: CorrectionMethod) -> float:
    """Scale the score unit by the typical factor by which the popularity exponent multiplies the scores."""
    typical_popularity = float(np.average(sample.popularity, weights=sample.popularity))
    return sample.score_unit * typical_popularity**method.popularity_exponent


def _compute_adjustments(
    method: CorrectionMethod, strength: float, penalties: np.ndarray, popularity: np.ndarray, offset_unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Convert penalties to float32 item weights and offsets."""
    exponent = -strength if method.rule is PenaltyRule.POPULARITY else method.popularity_exponent
    weights = popularity ** float(exponent)
    if method.rule is PenaltyRule.OFFSET:
        return weights.astype(np.float32), (-offset_unit * penalties).astype(np.float32)
    weights = weights * np.exp(-np.minimum(penalties, _MAX_PENALTY))
    return weights.astype(np.float32), np.zeros(len(penalties), np.float32)
