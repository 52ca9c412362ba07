"""The mean of a distal outcome in each cluster, and contrasts between clusters."""

import itertools
import warnings
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from clustglmm_jax._validation import validate_choice
from clustglmm_jax.analysis.membership import fit_logits
from clustglmm_jax.analysis.mixture_means import estimate_means
from clustglmm_jax.analysis.subjects import build_subject_table
from clustglmm_jax.analysis.two_step import Estimate, FirstStep, Vector, pool_estimates
from clustglmm_jax.design.frames import format_values, is_numeric_column
from clustglmm_jax.design.levels import raise_if_number_or_time_text
from clustglmm_jax.design.responses import encode_response, learn_levels, validate_response
from clustglmm_jax.design.standardization import compute_whitening_basis
from clustglmm_jax.models.families import ALIASES, FAMILIES, Support

Values = Float[np.ndarray, " subject"]
Effects = Float[np.ndarray, "draw cluster subject effect"]

_FAMILIES = ("gaussian", "bernoulli", "poisson", "negative_binomial")
_MIN_EXPECTED_SIZE = 1.5
_CONTRAST_DRAW_COUNT = 2**13
_CONTRAST_TRANSFORMS = {  # to the scale on which the contrast is a difference, and back
    "difference": (np.positive, np.positive),
    "ratio": (np.log, np.exp),
    "odds_ratio": (special.logit, np.exp),
}
_CONTRASTS_BY_SUPPORT = {
    "real": ["difference"],
    "count": ["difference", "ratio"],
    "binary": list(_CONTRAST_TRANSFORMS),
}


class DistalOutcome(NamedTuple):
    """A distal outcome with one value per subject; NaN where it is missing."""

    name: str
    values: Values
    support: Support
    event: Any  # the level of a binary outcome that counts as 1


def read_distal_outcome(
    data: pd.DataFrame, ids: pd.Index, name: Hashable, family: str | None
) -> DistalOutcome:
    """Read, validate and encode the column `name` for the subjects `ids`."""
    if not isinstance(name, str):
        raise ValueError(
            f"column takes the name of a column, not a {type(name).__name__}. For values that are "
            "not in the fitted data, pass their table as data=."
        )
    table = build_subject_table(data, ids, [name], role="outcome")
    if table[name].isna().all():
        raise ValueError(f"The outcome {name!r} has no value for any fitted subject.")
    support = _infer_support(table[name].dropna())
    if family is not None:
        family = validate_choice("family", ALIASES.get(str(family), family), _FAMILIES)
        support = FAMILIES[family].support
    levels = learn_levels(table, name, support)
    values = encode_response(table, name, support, levels)
    validate_response(values, name, support)
    return DistalOutcome(name, values, support, levels and levels[1])


def _infer_support(column: pd.Series) -> Support:
    """Infer the support from the values. A text column must be binary."""
    if not is_numeric_column(column.astype(object), role="outcome"):
        if len(labels := column.unique()) <= 2:
            return "binary"
        raise_if_number_or_time_text(column, role="outcome", hint="")
        raise ValueError(
            f"The outcome {column.name!r} has more than two labels: {format_values(labels)}. "
            "Make a binary column for each one of interest, such as "
            f"data[{column.name!r}] == {format_values(labels[:1])}."
        )
    values = column.to_numpy(float)
    if np.isin(values, (0, 1)).all():
        return "binary"
    return "count" if ((values >= 0) & (values == values.round())).all() else "real"


def compute_distal_table(
    first_step: FirstStep,
    outcome: DistalOutcome,
    tails: tuple[float, float],
    *,
    contrasts: bool,
    covariates: pd.DataFrame | None = None,
    effects: Effects | None = None,
    has_cluster_covariances: bool = False,
) -> pd.DataFrame:
    """Return the table of `Fit.distal`. `covariates` is a design matrix, intercept first."""
    is_observed, shape = ~np.isnan(outcome.values), first_step.probabilities.shape
    cluster_count = shape[1]
    design = np.ones((len(is_observed), 1)) if covariates is None else covariates.to_numpy()
    design = design @ compute_whitening_basis(design)
    observed_step = first_step.select_subjects(is_observed)
    probabilities = observed_step.probabilities
    if (not is_observed.all() or design.shape[1] > 1) and cluster_count > 1:
        probabilities = _condition_probabilities(observed_step, design[is_observed].T)
    effects = (
        np.zeros((*shape, 0)) if effects is None else _standardize_effects(effects, first_step)
    )
    covariate_regressors = np.tile(design[:, 1:], (cluster_count, 1, 1))
    effect_count = effects.shape[-1]
    identity = np.eye(effect_count + covariate_regressors.shape[-1])
    transports = np.tile(identity, (cluster_count, cluster_count, 1, 1))
    if has_cluster_covariances:
        transports[..., :effect_count, :effect_count] = _compute_transports(effects, first_step)
    pooled = pool_estimates(
        [
            estimate_means(
                outcome.support,
                outcome.values,
                draw_probabilities,
                np.dstack([draw_effects, covariate_regressors]),
                population_probabilities,
                transports,
            )
            for draw_probabilities, draw_effects, population_probabilities in zip(
                probabilities, effects, first_step.probabilities, strict=True
            )
        ]
    )
    sizes = probabilities.sum(2).mean(0)
    if (is_too_small := sizes < _MIN_EXPECTED_SIZE).any():
        warnings.warn(
            f"Clusters {(np.flatnonzero(is_too_small) + 1).tolist()} have fewer than two "
            f"members with a value of {outcome.name!r}, so their means are NaN.",
            stacklevel=4,
        )
        pooled.mean[is_too_small] = np.nan

    compute_quantiles = partial(_compute_quantiles, outcome.support, pooled, sizes)
    if contrasts:
        draws = compute_quantiles(_sample_copula(pooled))
        table = _compute_contrasts(outcome.support, pooled, draws, tails)
    else:
        lower, upper = compute_quantiles(np.array(tails)[:, None])
        clusters = range(1, cluster_count + 1)
        table = pd.DataFrame(
            {"cluster": clusters, "estimate": pooled.mean, "lower": lower, "upper": upper}
        )
    table.attrs = {"subjects": int(is_observed.sum()), "event": outcome.event}
    return table


def _condition_probabilities(
    first_step: FirstStep, columns: Float[np.ndarray, "term subject"]
) -> Float[np.ndarray, "draw cluster subject"]:
    """Condition on the covariates and on having an outcome, as both can predict the cluster."""
    rng, probabilities = np.random.default_rng(0), np.empty_like(first_step.probabilities)
    for draw, estimate in enumerate(fit_logits(first_step, columns)):
        coefficients = np.append(np.zeros(len(columns)), rng.multivariate_normal(*estimate))
        weights = special.softmax(coefficients.reshape(-1, len(columns)) @ columns, axis=0)
        joint = weights * first_step.compute_likelihoods(draw)
        probabilities[draw] = joint / joint.sum(0)
    return probabilities


def _standardize_effects(effects: Effects, first_step: FirstStep) -> Effects:
    """Scale the effects to SD 1, and center them in each cluster: their modes are not centered.

    Each draw keeps its deviation from the center, which carries the first step's uncertainty.
    """
    weights = first_step.probabilities
    sums = np.einsum("dgn,dgne->ge", weights, effects)
    centered = effects - (sums / weights.sum((0, 2))[:, None].clip(1e-300))[:, None]
    variances = np.einsum("dgn,dgne,dgne->e", weights, centered, centered) / weights.sum()
    return centered / np.sqrt(variances.clip(1e-12))


def _compute_transports(
    effects: Effects, first_step: FirstStep
) -> Float[np.ndarray, "target cluster effect effect"]:
    """Return the linear maps that give each cluster's effects the covariance of each target's."""
    weights = first_step.probabilities / len(effects)
    scatter = np.einsum("dgn,dgne,dgnf->gef", weights, effects, effects)
    # One more subject of unit variance keeps the covariance of a tiny cluster invertible.
    covariances = (scatter + np.eye(effects.shape[-1])) / (weights.sum((0, 2)) + 1)[:, None, None]
    roots = np.linalg.cholesky(covariances)
    return roots[:, None] @ np.linalg.inv(roots)


def _compute_quantiles(
    support: Support, pooled: Estimate, sizes: Vector, probabilities: np.ndarray
) -> np.ndarray:
    """Return quantiles of each mean's posterior given known labels: t, gamma or beta."""
    mean, sd = pooled.mean, pooled.sd
    if support == "real":
        return mean + sd * special.stdtrit(np.maximum(sizes - 1, 1), probabilities)
    if support == "count":
        return special.gammaincinv((mean / sd) ** 2, probabilities) * sd**2 / mean
    trials = mean * (1 - mean) / sd**2
    return special.betaincinv(mean * trials, (1 - mean) * trials, probabilities)


def _sample_copula(pooled: Estimate) -> Float[np.ndarray, "point cluster"]:
    """Return quasi-random uniforms from the Gaussian copula of the pooled means."""
    from scipy.stats import qmc

    correlation = pooled.covariance / np.outer(pooled.sd, pooled.sd)
    normals = qmc.MultivariateNormalQMC(np.zeros(len(correlation)), correlation, rng=0)
    return special.ndtr(normals.random(_CONTRAST_DRAW_COUNT))


def _compute_contrasts(
    support: Support, pooled: Estimate, draws: np.ndarray, tails: tuple[float, float]
) -> pd.DataFrame:
    rows = []
    pairs = itertools.combinations(range(len(pooled.mean)), 2)
    for (reference, cluster), name in itertools.product(pairs, _CONTRASTS_BY_SUPPORT[support]):
        transform, back_transform = _CONTRAST_TRANSFORMS[name]
        means = np.vstack([pooled.mean, draws])
        with np.errstate(all="ignore"):
            values = back_transform(transform(means[:, cluster]) - transform(means[:, reference]))
        bounds = np.quantile(values[1:], tails, method="inverted_cdf")
        rows.append((cluster + 1, reference + 1, name, values[0], *bounds))
    columns = ["cluster", "reference", "contrast", "estimate", "lower", "upper"]
    return pd.DataFrame(rows, columns=columns)
