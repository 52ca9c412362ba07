"""A test for counts that vary more than their family allows, cheap enough for every fit.

If the model is right, the data have their family's distribution given any one posterior draw of
the parameters, labels and random effects (Johnson, 2007). So the score statistic of Dean and
Lawless (1989) has its usual null distribution at each draw, and its mean over draws varies less.
Spurious clusters and random effects absorb differences between subjects, but not the excess
from visit to visit, which is what remains in these residuals.

A misspecified mean curve also leaves large residuals, but needs a different fix. Those residuals
correlate between rows of one cluster with similar covariates, so that term is subtracted.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import gammaincc

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.rows import Clusters, OutcomeRows

SIGNIFICANCE_LEVEL = 0.001
_MIN_VARIANCE_RATIO = 1.05  # a smaller ratio is negligible even if significant
_MAX_ROW_COUNT = 20_000
_MAX_DRAW_COUNT = 12
_NEIGHBOR_COUNT = 10
_COLUMN_DTYPES = {"family": object, "rows": int, "variance_ratio": float, "p_value": float}
_HINTS = {
    "poisson": "Fit it with Outcome('negative_binomial', ...)",
    "binomial": (
        "Fit its empirical logit, log((y + 0.5) / (trials - y + 0.5)), as a gaussian outcome, or "
        "rare events as 'negative_binomial' with the log of the trials as offset="
    ),
}


def report_overdispersion(identified: IdentifiedPosterior) -> list[str]:
    """Return one message for each overdispersed outcome."""
    if identified.run.settings.coupled:
        return []
    table = compute_dispersion_table(identified)
    return [
        f"{row.Index!r} is overdispersed: within subjects it has {row.variance_ratio:.2f} times "
        f"the variance of a {row.family} outcome. That makes intervals too narrow, and a mixture "
        f"adds spurious clusters to absorb it. {_HINTS[row.family]}. "
        "A missing covariate or random slope can be the cause too."
        for row in table[table["overdispersed"]].itertuples()
    ]


def compute_dispersion_table(identified: IdentifiedPosterior) -> pd.DataFrame:
    """Return the table of `Fit.overdispersion`."""
    identified.raise_if_coupled("A test")
    regressions = [x for x in identified.dataset.design.regressions if x.family.name in _HINTS]
    index = pd.Index([regression.name for regression in regressions], name="outcome")
    rows = [(x.family.name, *_run_score_test(identified, x)) for x in regressions]
    table = pd.DataFrame(rows, index, list(_COLUMN_DTYPES)).astype(_COLUMN_DTYPES)
    is_large = table["variance_ratio"] > _MIN_VARIANCE_RATIO
    return table.assign(overdispersed=(table["p_value"] < SIGNIFICANCE_LEVEL) & is_large)


def _run_score_test(
    identified: IdentifiedPosterior, regression: Regression
) -> tuple[int, float, float]:
    """Return the row count, variance ratio and p-value. The last two are NaN if undetermined."""
    dataset = identified.dataset
    if not _find_stored_draws(identified).size:
        return 0, np.nan, np.nan
    values = regression.read_response(dataset.frame)
    row_indices = np.flatnonzero(~np.isnan(values))
    row_indices = row_indices[select_evenly_spaced_indices(len(row_indices), _MAX_ROW_COUNT)]
    frame = dataset.frame.iloc[row_indices]
    subject_indices = dataset.layout.index_observed_subjects(dataset.subjects.codes[row_indices])
    rows = OutcomeRows.from_frame(dataset.design, regression.name, frame)
    # The Poisson is the limit of the binomial with infinitely many trials.
    trials = rows.trials.clip(1) if regression.family.name == "binomial" else np.inf
    with np.errstate(all="ignore"):  # a chain with non-finite draws is reported separately
        labels, mean = _compute_conditional_means(identified, rows, subject_indices)
        variance, residual = mean * (1 - mean / trials), values[row_indices] - mean
        excess = residual**2 - (1 - 2 * mean / trials) * residual - variance
        # Without these weights, the few largest counts would dominate the score.
        weight = (trials > 1) / (1 + variance)
        weighted_variance = weight * variance

        shift_terms = weighted_variance * residual, weighted_variance * variance
        terms = np.array([*shift_terms, weighted_variance**2 * variance])
        misfits = [_estimate_misfit(terms, labels, frame[name]) for name in regression.variables]
        misfit, misfit_variance = max(misfits, default=(0.0, 0.0))
        sums = [
            (weight * excess).sum() - misfit,
            (2 * weighted_variance**2 * (1 - 1 / trials)).sum() + misfit_variance,
            (4 * weighted_variance**2 * (weight + 2 * weighted_variance)).sum(),
        ]
        # A gamma with the score's three moments, since rare counts make it skewed.
        score, second_cumulant, third_cumulant = np.divide(sums, len(mean))
        shape = 4 * second_cumulant**3 / third_cumulant**2
        scale = third_cumulant / (2 * second_cumulant)
        p_value = gammaincc(shape, np.maximum(shape + score / scale, 0))
        return len(row_indices), 1 + sums[0] / weighted_variance.sum(), p_value


def _estimate_misfit(
    terms: Float[np.ndarray, "3 draw row"], labels: Clusters, covariate: pd.Series
) -> tuple[float, float]:
    """Return the component of the score that neighboring rows share, and its null variance.

    `terms` are each row's score for a shift of its predictor, the information on that shift, and
    the score's variance. Only products of different rows count, so the null mean is 0.
    """
    order = np.argsort(pd.factorize(covariate, sort=True)[0], kind="stable")
    order = order[np.argsort(labels[:, order], kind="stable")]
    group_count = len(covariate) // _NEIGHBOR_COUNT
    scores, information, variances = np.take_along_axis(
        terms, order[None, :, : group_count * _NEIGHBOR_COUNT], 2
    ).reshape(3, len(labels) * group_count, _NEIGHBOR_COUNT)

    def sum_cross_products(x: np.ndarray) -> np.ndarray:
        return x.sum(1) ** 2 - (x**2).sum(1)

    scale = information.sum(1) * (1 - 1 / _NEIGHBOR_COUNT)
    misfit = np.nansum(sum_cross_products(scores) / scale)
    return misfit, 2 * np.nansum(sum_cross_products(variances) / scale**2)


def _find_stored_draws(identified: IdentifiedPosterior) -> Int[np.ndarray, "2 draw"]:
    """Return the chain and raw index of each identified draw with stored labels and effects."""
    run, selection = identified.run, identified.selection
    stride = max(run.labels.stride, run.effects.stride)
    chains, columns = np.nonzero((selection.draws + 1) % stride == 0)
    return np.array([selection.chains[chains], selection.draws[chains, columns]])


def _compute_conditional_means(
    identified: IdentifiedPosterior, rows: OutcomeRows, subject_indices: Int[np.ndarray, " row"]
) -> tuple[Clusters, Float[np.ndarray, "draw row"]]:
    """Return each row's component and mean under evenly spaced draws of `_find_stored_draws`."""
    run, stored = identified.run, _find_stored_draws(identified)
    chain, draw = stored[:, select_evenly_spaced_indices(stored.shape[1], _MAX_DRAW_COUNT)]
    labels, effects = (
        x.values[chain, draw // x.stride][..., subject_indices] for x in (run.labels, run.effects)
    )
    eta = rows.compute_eta(run.draws.select_draws((chain, draw)), labels, effects.swapaxes(0, 1))
    return labels, rows.compute_mean(eta)
