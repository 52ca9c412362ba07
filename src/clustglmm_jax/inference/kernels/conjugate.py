"""Gibbs steps for the weights, precisions and covariances, and for empty components.

Each hyperparameter is drawn first, with the parameters of empty components integrated out (for
e0, all the weights). Everything that was integrated out is drawn after it, which makes each such
pair one blocked step. Conditioning on empty components instead would only slow the chain.

A component of weight 0 is inactive and keeps that weight, so one program serves every number of
clusters up to its number of components.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float

from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference.kernels.metropolis import (
    AcceptanceInfo,
    accept_proposal,
    compute_inverse_root,
)
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.mixture import compute_e0_log_prior
from clustglmm_jax.models.parameters import (
    Coefficients,
    Parameters,
    PriorArrays,
    compute_prior_precision,
    sum_by_copy,
    sum_scaled_prior_terms,
    unconstrain,
)
from clustglmm_jax.models.state import State, build_membership
from clustglmm_jax.models.structure import Structure


def move_conjugate(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, state: State
) -> tuple[State, AcceptanceInfo]:
    """Draw every parameter that has a standard conditional, and take a step in e0."""
    structure, old = data.structure, state.parameters
    d, n = state.effects.shape
    members = build_membership(data, state.labels)
    sizes = members.sum(1)
    is_filled = sizes > 0
    is_active = old.log_weights > -jnp.inf
    e0, acceptance = _move_e0(variates, hyper, old.e0, sizes, is_active)

    precision_count, covariance_count = len(old.precision), len(old.random_precision)
    shapes, rates = sum_scaled_prior_terms(structure, hyper, old, is_filled)
    shapes += sum_by_copy(members @ data.counts.T, precision_count) / 2
    rates -= sum_by_copy(members @ state.evaluation.unnormalized_log_prob.T, precision_count)
    is_precision_used = (sum_by_copy(sizes, precision_count) > 0)[:, None] & structure.has_sigma

    products = (state.effects[:, None] * state.effects).reshape(d * d, n)
    scatter = sum_by_copy(members @ products.T, covariance_count).reshape(covariance_count, d, d)
    covariance_sizes = sum_by_copy(sizes, covariance_count)
    is_used, scale_count = covariance_sizes > 0, len(old.random_scale)
    scale_df = hyper.scale_df + hyper.random_df * sum_by_copy(is_used, scale_count)

    concentration = jnp.where(hyper.cutpoint_concentration > 0, hyper.cutpoint_concentration, 1)
    log_weights, *gammas = variates.log_gamma(
        e0 + sizes,
        hyper.precision_rate_shape + hyper.precision_shape * is_precision_used.sum(0),
        hyper.precision_shape + shapes,
        (scale_df[:, None] - hyper.is_scale_full * np.arange(d)) / 2,
        (hyper.random_df + covariance_sizes[:, None] - np.arange(d)) / 2,
        jnp.full((len(sizes), structure.category_masks.shape[1]), concentration),
    )
    rate_gamma, precision_gamma, scale_gamma, cov_gamma, cutpoint_gamma = map(jnp.exp, gammas)

    rate = rate_gamma / (hyper.precision_rate_rate + (is_precision_used * old.precision).sum(0))
    rate = jnp.where(hyper.precision_rate > 0, hyper.precision_rate, rate)
    precision = jnp.where(structure.has_sigma, precision_gamma / (rate + rates), 1)

    mask = jnp.where(hyper.is_scale_full, 1, jnp.eye(d))
    scale_rate = sum_by_copy(
        jnp.where(is_used[:, None, None], old.random_precision, 0), scale_count
    )
    scale_rate = mask * scale_rate + hyper.scale_rate * jnp.eye(d)
    scale = _draw_wishart(variates, scale_gamma, scale_rate, mask)
    random_precision = _draw_wishart(variates, cov_gamma, scale + scatter, 1)

    prior_draws = _draw_prior_coefficients(variates, structure, hyper, precision, cutpoint_gamma)
    is_kept = is_filled[:, None] | (
        np.arange(structure.coefficient_count) >= structure.cluster_coefficient_count
    )
    coefficients = jnp.where(is_kept, old.coefficients, prior_draws)
    log_weights = jax.nn.log_softmax(jnp.where(is_active, log_weights, -jnp.inf))
    new = Parameters(log_weights, e0, coefficients, precision, rate, random_precision, scale)
    return state._replace(parameters=new), acceptance


def _move_e0(
    variates: RandomVariatePool,
    hyper: PriorArrays,
    e0: Array,
    sizes: Float[Array, " component"],
    is_active: Bool[Array, " component"],
) -> tuple[Array, AcceptanceInfo]:
    """Take a random-walk step in log e0 under the Dirichlet-multinomial likelihood of the sizes."""
    candidates = e0 * jnp.exp(np.array([0, 1.3]) * variates.normal(1))
    prior = candidates[:, None] * jnp.append(np.ones(len(sizes)), is_active.sum())
    log_gamma = gammaln(jnp.stack([prior + jnp.append(sizes, sizes.sum()), prior]))
    likelihood = (log_gamma[0] - log_gamma[1]) @ np.append(np.ones(len(sizes)), -1)
    log_density = likelihood + compute_e0_log_prior(hyper, candidates)
    uniform, log_ratio = variates.uniform(), log_density[1] - log_density[0]
    acceptance = accept_proposal(uniform, log_ratio, jnp.array(False))
    return jnp.where(acceptance.accepted, candidates[1], e0), acceptance


def _draw_wishart(
    variates: RandomVariatePool,
    gammas: Float[Array, "copy d"],
    rate: Float[Array, "copy d d"],
    mask: Array | int,
) -> Float[Array, "copy d d"]:
    """Draw a Wishart matrix by Bartlett's method, with scale ``rate⁻¹`` and 0 outside `mask`."""
    bartlett = jnp.tril(variates.normal(*rate.shape), -1) * mask
    root = compute_inverse_root(rate) @ (
        bartlett + jnp.sqrt(2 * gammas)[:, None] * jnp.eye(rate.shape[1])
    )
    return root @ root.mT


def _draw_prior_coefficients(
    variates: RandomVariatePool,
    structure: Structure,
    hyper: PriorArrays,
    precision: Float[Array, "copy outcome"],
    gammas: Float[Array, "component category"],
) -> Coefficients:
    normal = variates.normal(structure.component_count, structure.coefficient_count)
    sd = compute_prior_precision(structure, hyper, precision) ** -0.5
    coefficients = hyper.coefficient_mean + sd * normal
    if not structure.is_cutpoint.any():
        return coefficients
    odds = jnp.divide(*(jnp.maximum(gammas, 1e-100) @ structure.category_masks))
    cutpoints = unconstrain(structure, jnp.where(structure.is_cutpoint, jnp.log(odds), 0))
    is_dirichlet = structure.is_cutpoint & (hyper.cutpoint_concentration > 0)
    return jnp.where(is_dirichlet, cutpoints, coefficients)
