"""The moves that outcomes with a variance for each subject need.

Given each subject's multiplier λ of the precision, such an outcome is a weighted Gaussian one, and
all other moves apply. So a sweep draws λ, runs them on weighted data, and then discards λ.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import gamma
from jaxtyping import Array, Float

from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference.kernels import subjects
from clustglmm_jax.inference.kernels.metropolis import AcceptanceInfo, accept_proposal
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models import subject_variance
from clustglmm_jax.models.likelihood import Data, Evaluation, expand_to_chunks
from clustglmm_jax.models.parameters import (
    Parameters,
    PriorArrays,
    sum_by_copy,
    sum_scaled_prior_terms,
)
from clustglmm_jax.models.state import State, build_membership, gather_copies
from clustglmm_jax.models.structure import Structure

Weights = Float[Array, "outcome subject"]  # λ, for the outcomes that have it
SHAPE_STEP_COUNT = 6


def move_subjects(
    variates: RandomVariatePool, data: Data, tuning: Tuning, state: State
) -> tuple[State, AcceptanceInfo, Float[Array, "component subject"], Weights]:
    """Draw λ, and move the subjects with ``λ·τ^κ`` fixed, for a random κ.

    With λ fixed, a subject with many rows would rarely change its label. With its precision λτ
    fixed, labels would rarely change where ν is large. Also returns the new λ.
    """
    structure, parameters, labels = data.structure, state.parameters, state.labels
    outcomes = structure.subject_variance_outcomes
    precision, nu = _get_shapes(structure, parameters)
    kernel, counts = state.evaluation.unnormalized_log_prob[outcomes], data.counts[outcomes]
    shape, rate = subject_variance.compute_posterior(
        kernel, counts, precision[..., None], nu[..., None]
    )
    index = (labels, slice(None), jnp.arange(len(labels)))
    (log_gamma,) = variates.log_gamma(shape[index].T)
    tau_power = precision ** variates.uniform()
    weights = jnp.exp(log_gamma) / rate[index].T * gather_copies(tau_power, labels)

    remainder = parameters.precision.at[:, outcomes].divide(tau_power[: len(parameters.precision)])
    start = state._replace(parameters=parameters._replace(precision=remainder))
    moved, acceptance, log_joint = subjects.move_subjects(
        variates, *apply_weights(data, tuning, start, weights, tau_power)
    )
    # Dividing by the conditional density of the weights approximately integrates them out.
    conditional = gamma.logpdf(weights, shape, scale=tau_power[..., None] / rate)
    log_joint += (data.counts[outcomes] * jnp.log(weights) / 2 - conditional).sum(1)
    state = scale_evaluation(structure, moved._replace(parameters=parameters), 1 / weights)
    return state, acceptance, log_joint, weights / gather_copies(tau_power, state.labels)


def apply_weights(
    data: Data, tuning: Tuning, state: State, weights: Weights, mean: Array | float = 1.0
) -> tuple[Data, Tuning, State]:
    """Return the posterior given `weights`, which have this `mean` in each component."""
    structure, surrogate = data.structure, tuning.surrogate
    factors = _expand_weights(structure, weights)
    chunk_factors = expand_to_chunks(data, factors)[:, None]
    stacks = [
        rows._replace(weight=rows.weight * chunk_factors[np.array(stack.outcomes)])
        for stack, rows in zip(structure.stacks, data.stacks, strict=True)
    ]
    shape = _get_shapes(structure, state.parameters)[1] / 2
    log_odds = gamma.logpdf(weights, shape[..., None], scale=(mean / shape)[..., None]).sum(1)
    log_odds += 0 if data.log_odds is None else data.log_odds
    surrogate = surrogate._replace(
        constant=surrogate.constant * factors,
        linear=surrogate.linear * factors[structure.outcome_indices],
        curvature=surrogate.curvature * factors[structure.outcome_indices[structure.pairs[0]]],
    )
    data = data._replace(stacks=tuple(stacks), log_odds=log_odds)
    return data, tuning._replace(surrogate=surrogate), scale_evaluation(structure, state, weights)


def apply_expected_weights(data: Data, tuning: Tuning, state: State) -> tuple[Data, Tuning, State]:
    """Call `apply_weights` with each subject's conditional mean of λ."""
    if not len(outcomes := data.structure.subject_variance_outcomes):
        return data, tuning, state
    shapes = (gather_copies(x, state.labels) for x in _get_shapes(data.structure, state.parameters))
    kernel, counts = state.evaluation.unnormalized_log_prob[outcomes], data.counts[outcomes]
    shape, rate = subject_variance.compute_posterior(kernel, counts, *shapes)
    return apply_weights(data, tuning, state, shape / rate)


def scale_evaluation(structure: Structure, state: State, weights: Weights) -> State:
    factors, (kernel, score) = _expand_weights(structure, weights), state.evaluation
    evaluation = Evaluation(kernel * factors, score * factors[structure.outcome_indices])
    return state._replace(evaluation=evaluation)


def move_shapes(variates: RandomVariatePool, data: Data, hyper: PriorArrays, state: State) -> State:
    """Take `SHAPE_STEP_COUNT` random-walk steps in log τ and log ν, with λ integrated out."""
    structure, parameters = data.structure, state.parameters
    outcomes, log_nu, copies = (
        structure.subject_variance_outcomes,
        structure.log_nu_indices,
        len(parameters.precision),
    )
    members = sum_by_copy(build_membership(data, state.labels), copies)
    shapes, rates = sum_scaled_prior_terms(structure, hyper, parameters)
    shapes = (hyper.precision_shape + shapes)[:, outcomes]
    rates = (parameters.precision_rate + rates)[:, outcomes]

    def compute_density(x: Float[Array, "2 copy outcome"]) -> Float[Array, "copy outcome"]:
        precision, nu = (gather_copies(jnp.exp(row), state.labels) for row in x)
        kernel = state.evaluation.unnormalized_log_prob[outcomes]
        terms = subject_variance.compute_log_likelihood(
            kernel, data.counts[outcomes], precision, nu
        )
        deviation = x[1] - hyper.coefficient_mean[log_nu]
        prior = shapes * x[0] - rates * jnp.exp(x[0])
        return members @ terms.T + prior - hyper.coefficient_precision[log_nu] * deviation**2 / 2

    def take_step(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (x, before), (change, uniform) = carry, inputs
        after = compute_density(x + change)
        accepted = accept_proposal(uniform, after - before, jnp.array(False)).accepted
        return (jnp.where(accepted, x + change, x), jnp.where(accepted, after, before)), None

    start = jnp.log(jnp.stack(_get_shapes(structure, parameters))[:, :copies])
    step_sizes = np.array([1.2, 5])[:, None, None] / jnp.sqrt(members.sum(1)[:, None] + 8)
    changes = step_sizes * variates.normal(SHAPE_STEP_COUNT, *start.shape)
    uniforms = variates.uniform(SHAPE_STEP_COUNT, *start.shape[1:])
    (x, _), _ = lax.scan(take_step, (start, compute_density(start)), (changes, uniforms))
    parameters = parameters._replace(
        precision=parameters.precision.at[:, outcomes].set(jnp.exp(x[0])),
        coefficients=parameters.coefficients.at[:, log_nu].set(x[1]),
    )
    return state._replace(parameters=parameters)


def _get_shapes(structure: Structure, parameters: Parameters) -> tuple[Array, Array]:
    """Return τ and ν, by component and outcome with subject variances."""
    nu = jnp.exp(parameters.coefficients[:, structure.log_nu_indices])
    return jnp.broadcast_to(
        parameters.precision[:, structure.subject_variance_outcomes], nu.shape
    ), nu


def _expand_weights(structure: Structure, weights: Weights) -> Float[Array, "outcome subject"]:
    return (
        jnp.ones((len(structure.outcomes), weights.shape[1]))
        .at[structure.subject_variance_outcomes]
        .set(weights)
    )
