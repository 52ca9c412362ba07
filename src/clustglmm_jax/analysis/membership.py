"""Predictors of cluster membership: a multinomial logit for latent labels."""

import itertools
import warnings
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import ndtri, softmax

from clustglmm_jax.analysis.subjects import build_subject_table, describe_subjects
from clustglmm_jax.analysis.two_step import (
    Estimate,
    FirstStep,
    QuadraticExpansion,
    Vector,
    fit_laplace_approximation,
    pool_estimates,
)
from clustglmm_jax.design.formulas.parser import list_formula_columns
from clustglmm_jax.design.formulas.terms import learn_terms
from clustglmm_jax.design.rank import check_rank
from clustglmm_jax.design.standardization import compute_whitening_basis

Columns = Float[np.ndarray, "term subject"]
Likelihoods = Float[np.ndarray, "cluster subject"]

PRIOR_SD = 2.5  # of the log odds ratio between any two clusters, for one SD of a covariate
_MAX_PRIOR_SHRINKAGE = 0.5  # of any subject's log odds; separation gives about 1 or more


def build_covariate_matrix(
    data: pd.DataFrame, ids: pd.Index, formula: str, *, dropna: bool
) -> pd.DataFrame:
    """Return the design matrix of the subjects with no missing covariate."""
    names = list_formula_columns(formula)
    table = build_subject_table(data, ids, names, role="covariate")
    for name, column in table.items():
        if column.isna().all():
            raise ValueError(f"The covariate {name!r} has no value. Leave it out of the formula.")
        if column.hasnans and not dropna:
            raise ValueError(
                f"The covariate {name!r} is missing for {describe_subjects(ids[column.isna()])}. "
                "Fill in those values, or leave those subjects out with dropna=True."
            )
    table = table.dropna()
    if len(table) == 0:
        raise ValueError(f"No subject has all of {names}. Use fewer covariates.")
    terms = learn_terms(formula, table)
    if "Intercept" not in terms.names:
        raise ValueError(
            f"The formula {formula!r} has no intercept, but each cluster needs its own. "
            "Leave out its '0' or '- 1'."
        )
    matrix = terms.build_matrix(table)
    check_rank(matrix, terms.names)
    return pd.DataFrame(matrix, table.index, terms.names)


def compute_odds_ratios(
    first_step: FirstStep, design: pd.DataFrame, reference_index: int, tails: tuple[float, float]
) -> pd.DataFrame:
    """Return the table of `Fit.membership`. `reference_index` is zero-based."""
    first_step = first_step.select_subjects(first_step.ids.isin(design.index))
    basis = compute_whitening_basis(design.to_numpy())
    columns, cluster_count = basis.T @ design.to_numpy().T, first_step.weights.shape[1]
    estimates = fit_logits(first_step, columns)
    pooled = pool_estimates(estimates)
    other_indices = np.delete(np.arange(cluster_count), reference_index)
    identity = np.eye(cluster_count)
    contrasts = (identity[other_indices] - identity[reference_index])[:, 1:]

    prior_precision = _build_prior_precision(cluster_count, len(columns))
    shrinkage = np.median([x.covariance @ prior_precision @ x.mean for x in estimates], axis=0)
    shrinkage = contrasts @ shrinkage.reshape(cluster_count - 1, -1)
    max_shrinkage = abs(shrinkage @ columns).max(1)
    if max_shrinkage.max() > _MAX_PRIOR_SHRINKAGE:
        worst_index = max_shrinkage.argmax()
        term = (abs(basis @ shrinkage[worst_index]) * design.std()).idxmax()
        warnings.warn(
            f"{term!r} almost completely separates clusters {other_indices[worst_index] + 1} and "
            f"{reference_index + 1}, or one of them has too few members for it. Only the prior "
            "keeps that odds ratio finite, so report its direction and not its size, or merge rare "
            "levels and drop terms.",
            stacklevel=4,
        )

    to_data_scale = np.kron(contrasts, basis)
    mean = to_data_scale @ pooled.mean
    sd = np.linalg.norm(to_data_scale @ np.linalg.cholesky(pooled.covariance), axis=1)
    with np.errstate(over="ignore"):  # the intercept, where a covariate is far from 0
        values = np.exp(mean[:, None] + np.outer(sd, ndtri([0.5, *tails])))
    index = pd.MultiIndex.from_product(
        [other_indices + 1, design.columns], names=["cluster", "term"]
    )
    table = pd.DataFrame(values, index, ["odds_ratio", "lower", "upper"]).reset_index()
    table.attrs = {"subjects": len(design), "reference": reference_index + 1}
    return table


def fit_logits(first_step: FirstStep, columns: Columns) -> list[Estimate]:
    """Estimate, for each draw, the coefficients of every other cluster against the first."""
    point, estimates = np.zeros((first_step.weights.shape[1] - 1) * len(columns)), []
    for draw in range(len(first_step.weights)):
        expand = partial(_expand_log_posterior, first_step.compute_likelihoods(draw), columns)
        estimates.append(fit_laplace_approximation(expand, point))
        point = estimates[0].mean
    return estimates


def _expand_log_posterior(
    likelihoods: Likelihoods, columns: Columns, point: Vector
) -> QuadraticExpansion:
    """Expand ``Σ_i log Σ_g π_g(x_i) p(y_i | g)`` plus the log prior; π is the logits' softmax."""
    cluster_count, term_count = len(likelihoods), len(columns)
    coefficients = np.append(np.zeros(term_count), point).reshape(cluster_count, term_count)
    priors = softmax(coefficients @ columns, axis=0)
    joint = priors * likelihoods
    marginal = joint.sum(0)
    priors, posteriors = priors[1:], joint[1:] / marginal

    # The complete-data information, minus the missing information of the latent labels.
    blocks = np.empty((cluster_count - 1, term_count, cluster_count - 1, term_count))
    for g, h in itertools.combinations_with_replacement(range(cluster_count - 1), 2):
        covariance = priors[g] * ((g == h) - priors[h]) - posteriors[g] * ((g == h) - posteriors[h])
        blocks[g, :, h] = blocks[h, :, g] = (columns * covariance) @ columns.T
    prior_precision = _build_prior_precision(cluster_count, term_count)
    return QuadraticExpansion(
        np.log(marginal).sum() - point @ prior_precision @ point / 2,
        ((posteriors - priors) @ columns.T).ravel() - prior_precision @ point,
        blocks.reshape(prior_precision.shape) + prior_precision,
    )


def _build_prior_precision(cluster_count: int, term_count: int) -> np.ndarray:
    """Return the precision of differences of independent normals, symmetric in the clusters."""
    centering = np.eye(cluster_count - 1) - 1 / cluster_count
    return np.kron(centering, np.eye(term_count)) * 2 / PRIOR_SD**2
