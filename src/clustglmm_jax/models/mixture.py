"""The log prior and the log joint density of a mixture, up to constants.

The measure is Lebesgue's on the log ratios of the weights, the unconstrained coefficients, τ and
the entries of Σ⁻¹. For e0, the rate of τ and Ψ it is the measure that rescaling leaves invariant,
which for a scalar is Lebesgue's on its logarithm. See `models.parameters` for the model.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from clustglmm_jax._jax.linalg import compute_half_log_det, invert_cholesky_factors
from clustglmm_jax.models import subject_variance
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import (
    Parameters,
    PriorArrays,
    compute_coefficient_log_prior,
    sum_by_copy,
    sum_scaled_prior_terms,
)
from clustglmm_jax.models.state import (
    State,
    compute_log_density,
    gather_copies,
    select_by_label,
    update_evaluation,
)
from clustglmm_jax.models.structure import Structure

Scalar = Float[Array, ""]
_E0_GRID = np.arange(-40, 10, 0.5)  # in about conditional SDs of log e0


def log_prior(structure: Structure, hyper: PriorArrays, parameters: Parameters) -> Scalar:
    """Return the log prior of all parameters, including e0, the rate of τ and Ψ."""
    return (
        compute_conditional_log_prior(structure, hyper, parameters)
        + compute_log_normalizer(structure, hyper, parameters)
        + _compute_log_hyperprior(structure, hyper, parameters)
    )


def log_joint(data: Data, hyper: PriorArrays, state: State) -> Scalar:
    """Return the log-density of the parameters, labels, random effects and data."""
    if data.log_odds is None:
        log_odds = state.parameters.log_weights[:, None].repeat(len(state.labels), 1)
        data = data._replace(log_odds=log_odds)
    prior = log_prior(data.structure, hyper, state.parameters)
    return prior + compute_subjects_log_density(data, state)


def compute_conditional_log_prior(
    structure: Structure, hyper: PriorArrays, parameters: Parameters
) -> Scalar:
    """Return the terms of `log_prior` that involve the weights, coefficients, τ or Σ."""
    precision, random_precision = parameters.precision, parameters.random_precision
    power = hyper.precision_shape - 1 + sum_scaled_prior_terms(structure, hyper, parameters)[0]
    terms = (
        parameters.e0 * parameters.log_weights,
        compute_coefficient_log_prior(structure, hyper, precision, parameters.coefficients),
        (power * jnp.log(precision) - parameters.precision_rate * precision) * structure.has_sigma,
        (hyper.random_df - structure.effect_count - 1) * compute_half_log_det(random_precision),
        -parameters.random_scale * random_precision / 2,
    )
    return jnp.concatenate([term.ravel() for term in terms]).sum()


def compute_log_normalizer(
    structure: Structure, hyper: PriorArrays, parameters: Parameters
) -> Scalar:
    """Return what normalises `compute_conditional_log_prior`, given e0, the rate of τ and Ψ."""
    count, e0, rates = structure.component_count, parameters.e0, parameters.precision_rate
    precision_term = hyper.precision_shape * jnp.log(rates[structure.has_sigma]).sum()
    covariance_term = hyper.random_df * compute_half_log_det(parameters.random_scale).mean()
    return (
        gammaln(count * e0)
        - count * gammaln(e0)
        + len(parameters.precision) * precision_term
        + len(parameters.random_precision) * covariance_term
    )


def compute_e0_log_prior(hyper: PriorArrays, e0: Array) -> Array:
    return hyper.e0_shape * jnp.log(e0) - hyper.e0_rate * e0


def compute_marginal_log_prior(
    structure: Structure, hyper: PriorArrays, parameters: Parameters
) -> Scalar:
    """Integrate e0, the rate of τ and Ψ out of `log_prior`. Their given values are ignored.

    The conditionals of the last two are gamma and Wishart, with constant shapes. So their integral
    is proportional to the density at the inverse of their conditional rate. e0 has a grid.
    """
    identity = jnp.eye(structure.effect_count)
    scale_rate = sum_by_copy(parameters.random_precision, len(parameters.random_scale))
    root = invert_cholesky_factors(
        jnp.where(hyper.is_scale_full, 1, identity) * scale_rate + hyper.scale_rate * identity
    )
    rate = 1 / (hyper.precision_rate_rate + parameters.precision.sum(0))
    parameters = parameters._replace(
        precision_rate=jnp.where(hyper.precision_rate > 0, hyper.precision_rate, rate),
        random_scale=root.mT @ root,
    )
    shape = hyper.e0_shape + structure.component_count - 1
    grid = shape / hyper.e0_rate * jnp.exp(_E0_GRID / jnp.sqrt(shape))
    values = jax.vmap(lambda e0: log_prior(structure, hyper, parameters._replace(e0=e0)))(grid)
    return jax.nn.logsumexp(values)


def _compute_log_hyperprior(
    structure: Structure, hyper: PriorArrays, parameters: Parameters
) -> Scalar:
    rates, scale = parameters.precision_rate[structure.has_sigma], parameters.random_scale
    rate_terms = hyper.precision_rate_shape * jnp.log(rates) - hyper.precision_rate_rate * rates
    trace = jnp.trace(scale, axis1=1, axis2=2)
    scale_terms = hyper.scale_df * compute_half_log_det(scale) - hyper.scale_rate * trace / 2
    return compute_e0_log_prior(hyper, parameters.e0) + rate_terms.sum() + scale_terms.sum()


@jax.jit
def compute_subjects_log_density(data: Data, state: State) -> Float[Array, ""]:
    """Return the differentiable log-density of all data and effects given the labels.

    With `data.log_odds`, it includes the labels' log-probabilities.
    """
    structure, state = data.structure, update_evaluation(data, state)
    parameters, labels = state.parameters, state.labels
    terms = compute_log_density(data, state)
    if data.log_odds is not None:
        terms += select_by_label(data.log_odds, labels)
    if len(outcomes := structure.subject_variance_outcomes):
        log_prob, count = state.evaluation.unnormalized_log_prob[outcomes], data.counts[outcomes]
        precision = gather_copies(parameters.precision[:, outcomes], labels)
        nu = gather_copies(jnp.exp(parameters.coefficients[:, structure.log_nu_indices]), labels)
        gaussian = precision * log_prob + count * jnp.log(precision) / 2
        student = subject_variance.compute_log_likelihood(log_prob, count, precision, nu)
        terms += (student - gaussian).sum(0)
    return jnp.sum(terms, where=data.is_present)
