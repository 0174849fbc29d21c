"""Select a correction on half of the held-out users, and estimate its NDCG loss on the other half."""

from collections.abc import Sequence

import numpy as np

from popbias_spark.errors import InputError
from popbias_spark.maths.corrections import SHRINK_METHOD, Correction, is_selection_fold
from popbias_spark.maths.exposure import USER_GROUPS, compute_effective_items, compute_exposure_metrics
from popbias_spark.maths.paired_intervals import FOLD_COUNT, RatioEstimate, estimate_ratio_interval
from popbias_spark.model_audit.exposure_accumulators import ExposureAccumulator
from popbias_spark.schema.model_report import NO_CORRECTION, CorrectionCurvePoint, CorrectionSelection, GroupLoss

# A smaller ratio of corrected to uncorrected effective items does not justify changing a model.
_MIN_EFFECTIVE_ITEMS_RATIO = 1.01
_SELECTION_FOLD_MASK = is_selection_fold(np.arange(FOLD_COUNT))
_EVALUATION_FOLD_MASK = ~_SELECTION_FOLD_MASK
_NICHE_GROUP_INDEX = USER_GROUPS.index("niche")


def select_correction(
    corrections: Sequence[Correction],
    accumulators: Sequence[ExposureAccumulator],
    list_source: str,
    max_loss: float,
    n_users: int,
    require_item_weights: bool,
    required_method: str | None = None,
) -> tuple[int, CorrectionSelection]:
    """Select the correction with the most effective items among those that lose at most `max_loss` of the NDCG.

    A correction qualifies by the upper bound of its loss's 95% interval. The point estimate would favour the candidates
    whose loss is underestimated, and the true loss of the winner would often exceed `max_loss`.

    Args:
        corrections: The candidates. The first is the identity.
        accumulators: The sums over all users under each correction.
        list_source: "served" or "computed".
        max_loss: The maximum fraction of NDCG lost in the selection folds.
        n_users: The log's user count.
        require_item_weights: Whether to exclude shrinking, which cannot be exported as item weights.
        required_method: The only method that may be selected. None allows all.

    Returns:
        The index of the selected correction, which is 0 if none qualifies, and the report section on the search.

    Raises:
        InputError: The uncorrected NDCG is 0 in the selection folds, or `required_method` has no candidate.
    """
    methods = dict.fromkeys(correction.method for correction in corrections[1:])
    if required_method and required_method not in methods:
        raise InputError(
            f"--correction {required_method} does not apply to these {list_source} lists. Remove it, or pass one of:"
            f" {', '.join(methods)}."
        )
    baseline = accumulators[0]
    baseline_ndcg = _sum_selection_ndcg(baseline)
    if not baseline_ndcg:
        raise InputError(
            f"the {list_source} lists have an NDCG of 0 for the held-out users on whom a correction is selected, so"
            " its loss is undefined. Pass a larger --held-out, or remove --max-loss."
        )
    losses = [float(1 - _sum_selection_ndcg(accumulator) / baseline_ndcg) for accumulator in accumulators]
    loss_bounds = [
        _estimate_ndcg_loss(baseline, accumulator, slice(None), _SELECTION_FOLD_MASK).high
        for accumulator in accumulators
    ]
    exposures = [
        compute_exposure_metrics(accumulator.groups.merge_all_cohorts(), 0, n_users) for accumulator in accumulators
    ]
    effective_items = [exposure.effective_items or 0 for exposure in exposures]
    eligible_indices = [
        index
        for index, (correction, loss_bound) in enumerate(zip(corrections, loss_bounds, strict=True))
        if loss_bound is not None
        and loss_bound <= max_loss
        and effective_items[index] > _MIN_EFFECTIVE_ITEMS_RATIO * effective_items[0]
        and not (require_item_weights and correction.method == SHRINK_METHOD)
    ]

    def find_best_index(method: str | None) -> int:
        indices = [index for index in eligible_indices if method in (None, corrections[index].method)]
        return max(indices, key=effective_items.__getitem__, default=0)

    best_index = find_best_index(required_method)
    best_indices_of_methods = set(map(find_best_index, methods)) - {0}
    estimates = [_estimate_ndcg_loss(baseline, accumulator, slice(None)) for accumulator in accumulators]
    corrected = accumulators[best_index]
    if best_index:
        overall_loss = estimates[best_index]
        niche_loss = _estimate_ndcg_loss(baseline, corrected, [_NICHE_GROUP_INDEX])
    else:
        overall_loss = niche_loss = RatioEstimate(None, None, None)
    return best_index, CorrectionSelection(
        max_loss=max_loss,
        correction=corrections[best_index].method if best_index else NO_CORRECTION,
        correction_strength=corrections[best_index].strength,
        corrected_lists=list_source,
        effective_items_before=exposures[0].effective_items,
        effective_items_after=exposures[best_index].effective_items,
        ndcg_loss=overall_loss.value,
        ndcg_loss_low=overall_loss.low,
        ndcg_loss_high=overall_loss.high,
        niche_items_before=compute_effective_items(baseline.groups.get_exposure_counts(_NICHE_GROUP_INDEX)),
        niche_items_after=compute_effective_items(corrected.groups.get_exposure_counts(_NICHE_GROUP_INDEX)),
        niche_ndcg_loss=niche_loss.value,
        niche_ndcg_loss_low=niche_loss.low,
        niche_ndcg_loss_high=niche_loss.high,
        group_losses=_estimate_group_losses(baseline, corrected) if best_index else [],
        corrections=[
            CorrectionCurvePoint(
                method=correction.method,
                strength=correction.strength,
                chosen=best_index > 0 and index == best_index,
                choosing_loss=losses[index],
                choosing_loss_high=loss_bounds[index],
                exposure=exposures[index],
                best_of_method=index in best_indices_of_methods,
                ndcg_loss=estimates[index].value,
                ndcg_loss_low=estimates[index].low,
                ndcg_loss_high=estimates[index].high,
            )
            for index, correction in enumerate(corrections)
        ],
    )


def _estimate_group_losses(baseline: ExposureAccumulator, corrected: ExposureAccumulator) -> list[GroupLoss]:
    """Estimate the NDCG loss of each user group that has a user in the folds that were not used for the selection."""
    group_losses = []
    for index, name in enumerate(USER_GROUPS):
        user_count = round(baseline.folds.evaluated_user_count[index, _EVALUATION_FOLD_MASK].sum())
        if not user_count:
            continue
        loss = _estimate_ndcg_loss(baseline, corrected, [index])
        group_losses.append(
            GroupLoss(
                user_group=name,
                users_judged=user_count,
                ndcg_before=float(baseline.folds.ndcg[index, _EVALUATION_FOLD_MASK].sum() / user_count),
                ndcg_after=float(corrected.folds.ndcg[index, _EVALUATION_FOLD_MASK].sum() / user_count),
                ndcg_loss=loss.value,
                ndcg_loss_low=loss.low,
                ndcg_loss_high=loss.high,
            )
        )
    return group_losses


def _sum_selection_ndcg(accumulator: ExposureAccumulator) -> np.float64:
    return accumulator.folds.ndcg[:, _SELECTION_FOLD_MASK].sum()


def _estimate_ndcg_loss(
    baseline: ExposureAccumulator,
    corrected: ExposureAccumulator,
    user_groups: slice | list[int],
    fold_mask: np.ndarray = _EVALUATION_FOLD_MASK,
) -> RatioEstimate:
    """Estimate the fraction of NDCG that `user_groups` lose, in the folds of `fold_mask`."""
    baseline_ndcg = baseline.folds.ndcg[user_groups][:, fold_mask].sum(axis=0)
    corrected_ndcg = corrected.folds.ndcg[user_groups][:, fold_mask].sum(axis=0)
    return estimate_ratio_interval(baseline_ndcg - corrected_ndcg, baseline_ndcg)
