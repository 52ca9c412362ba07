"""Each cluster's mean of a distal outcome z, from cluster probabilities and regressors.

``E[z | y] = Σ_g p(g | y) h(α_g + γ'w_g)``, where h is the inverse link and w_g holds a subject's
covariates and its predicted random effects in cluster g. The coefficients are estimated from that
equation alone, by quasi-likelihood (Wedderburn, 1974). For a binary z it is the likelihood. For the
others, a full mixture likelihood would attribute skewness or overdispersion to the clusters.
"""

import numpy as np
from jaxtyping import Float
from scipy import special

from clustglmm_jax.analysis.membership import PRIOR_SD
from clustglmm_jax.analysis.two_step import (
    Estimate,
    QuadraticExpansion,
    Vector,
    fit_laplace_approximation,
)
from clustglmm_jax.models.families import Support

Regressors = Float[np.ndarray, "cluster subject regressor"]

_WEAK_PRIOR_WEIGHT = 1e-3  # only keeps the mean of an empty cluster finite


def estimate_means(
    support: Support,
    values: Float[np.ndarray, " subject"],
    probabilities: Float[np.ndarray, "cluster observed"],
    regressors: Regressors,
    population_probabilities: Float[np.ndarray, "cluster subject"],
    transports: Float[np.ndarray, "target cluster regressor regressor"],
) -> Estimate:
    """Fit the subjects whose value is not NaN, and average over the regressors of all subjects.

    The regressors have mean 0 and SD 1. For the mean of a target cluster, `transports` maps the
    regressors of every cluster to the target's covariance. The covariance is a sandwich estimate.
    """
    is_observed, cluster_count = ~np.isnan(values), len(probabilities)
    values = values[is_observed]
    center, scale = (values.mean(), values.std()) if support == "real" else (0.0, 1.0)
    coefficients, subject_influence, prior_covariance = _fit_coefficients(
        support, (values - center) / scale, probabilities, regressors[:, is_observed]
    )
    intercepts, slopes = np.split(coefficients, [cluster_count])
    shifts = np.matvec(regressors, np.vecmat(slopes, transports))
    predictions, derivatives = (
        population_probabilities * x / len(is_observed)
        for x in _apply_inverse_link(support, intercepts[:, None, None] + shifts)[:2]
    )
    slope_jacobian = np.matvec(transports, np.vecmat(derivatives, regressors)).sum(1)
    jacobian = np.hstack([np.diag(derivatives.sum((1, 2))), slope_jacobian])
    contributions = predictions.sum(1)
    influence = contributions - contributions.mean(1, keepdims=True)
    influence[:, is_observed] += jacobian @ subject_influence
    covariance = influence @ influence.T + jacobian @ prior_covariance @ jacobian.T
    return Estimate(center + scale * contributions.sum(1), scale**2 * covariance)


def _fit_coefficients(
    support: Support,
    values: Float[np.ndarray, " subject"],
    probabilities: Float[np.ndarray, "cluster subject"],
    regressors: Regressors,
) -> tuple[Vector, Float[np.ndarray, "parameter subject"], np.ndarray]:
    """Return (α, γ), each subject's influence on them, and the prior's term of their covariance."""
    cluster_count, subject_count, regressor_count = regressors.shape
    # The prior is one pseudo-observation per cluster. With half an event it is Jeffreys' prior.
    pooled_mean = (values.sum() + 0.5) / (subject_count + 1)
    prior_value, prior_weight = {
        "real": (0.0, _WEAK_PRIOR_WEIGHT),
        "count": (
            (pooled_mean + 1) / 2 / _WEAK_PRIOR_WEIGHT,
            _WEAK_PRIOR_WEIGHT / (pooled_mean + 1),
        ),
        "binary": (0.5, 1.0),
    }[support]
    values = np.pad(values, (0, cluster_count), constant_values=prior_value)
    weights = np.pad(np.ones(subject_count), (0, cluster_count), constant_values=prior_weight)
    probabilities = np.hstack([probabilities, np.eye(cluster_count)])
    design = np.pad(regressors, ((0, 0), (0, cluster_count), (cluster_count, 0)))
    design[..., :cluster_count] = np.eye(cluster_count)[:, None]
    prior_precision = np.diag(np.repeat([0, PRIOR_SD**-2], [cluster_count, regressor_count]))

    def compute_derivatives(point: Vector) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mean, first_derivative, second_derivative = probabilities * _apply_inverse_link(
            support, design @ point
        )
        terms = weights * _compute_quasi_likelihood(support, values, mean.sum(0))
        return terms, np.einsum("gn,gnp->pn", first_derivative, design), second_derivative

    def expand_objective(point: Vector) -> QuadraticExpansion:
        (quasi_likelihood, slope, curvature), jacobian, second_derivative = compute_derivatives(
            point
        )
        information = (jacobian * curvature) @ jacobian.T + prior_precision
        information -= ((design * (slope * second_derivative)[..., None]).mT @ design).sum(0)
        penalty = prior_precision @ point
        return QuadraticExpansion(
            quasi_likelihood.sum() - point @ penalty / 2, jacobian @ slope - penalty, information
        )

    link = {"real": np.positive, "count": np.log, "binary": special.logit}[support]
    initial_point = np.repeat([link(pooled_mean), 0], [cluster_count, regressor_count])
    coefficients, bread = fit_laplace_approximation(expand_objective, initial_point)
    (_, slope, curvature), jacobian, _ = compute_derivatives(coefficients)
    observed, prior = slice(subject_count), slice(subject_count, None)
    if support != "binary":
        # Correct the residuals for leverage, which shrinks them, especially in a small cluster.
        columns = np.einsum("gn,gnp->pn", probabilities, design)
        gram = (columns * weights) @ columns.T + prior_precision
        slope[observed] /= np.sqrt(1 - (np.linalg.solve(gram, columns) * columns).sum(0)[observed])
    meat = (jacobian * curvature)[:, prior] @ jacobian[:, prior].T + prior_precision
    return coefficients, bread @ (jacobian * slope)[:, observed], bread @ meat @ bread


def _apply_inverse_link(support: Support, eta: np.ndarray) -> Float[np.ndarray, "3 ..."]:
    """Return the mean, and its first and second derivatives."""
    if support == "real":
        return np.array([eta, np.ones_like(eta), np.zeros_like(eta)])
    if support == "count":
        return np.array([np.exp(eta)] * 3)
    mean = special.expit(eta)
    return np.array([mean, mean * (1 - mean), mean * (1 - mean) * (1 - 2 * mean)])


def _compute_quasi_likelihood(
    support: Support, z: np.ndarray, mean: np.ndarray
) -> Float[np.ndarray, "3 subject"]:
    """Return each subject's term, with its slope and minus its second derivative in the mean."""
    if support == "real":
        return np.array([-((z - mean) ** 2) / 2, z - mean, np.ones_like(z)])
    events = np.array([-special.kl_div(z, mean), z / mean - 1, z / mean**2])
    if support == "count":
        return events
    return events + _compute_quasi_likelihood("count", 1 - z, 1 - mean) * [[1], [-1], [1]]
