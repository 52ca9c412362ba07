"""Move each subject's label and random effects together."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax._jax.linalg import (
    dot,
    exponentiate_columns,
    invert_cholesky,
    multiply_matrix_vector,
    multiply_transposed_matrix_vector,
    sum_short_axis,
)
from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.kernels.metropolis import AcceptanceInfo, accept_proposal
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.state import (
    State,
    build_subject_vectors,
    compute_log_density,
    evaluate_factor,
    select_by_label,
    update_evaluation,
)

_FALLBACK_PROBABILITY = 0.03


def move_subjects(
    variates: RandomVariatePool, data: Data, tuning: Tuning, state: State
) -> tuple[State, AcceptanceInfo, Float[Array, "component subject"]]:
    """Take one Metropolis-Hastings step for every subject, with a randomly chosen proposal.

    The main proposal is reversible under the surrogate's posterior, so the ratio is the change
    in the surrogate's error. The surrogate can be poor far from where it was expanded, and its
    tails are light, so two proposals do not use it: a random walk of the effects, and a label
    drawn from the weights.

    Also returns the surrogate's log-density of each label and subject's data, a by-product.
    """
    structure, parameters, n = data.structure, state.parameters, len(state.labels)
    log_joint, root, center = surrogate.compute_conditional(data, tuning.surrogate, parameters)

    is_exact = structure.is_quadratic.all() and data.factor is None
    fallback_rate = 0 if is_exact else _FALLBACK_PROBABILITY * (1 + 6 * tuning.accept_if_improved)
    choice, label_uniform = variates.uniform(2, n)
    is_jump = (choice < fallback_rate) & (structure.component_count > 1)
    is_walk = (choice > 1 - fallback_rate) & (structure.effect_count > 0)

    posterior, _ = exponentiate_columns(log_joint)
    probabilities = jnp.where(is_jump, jnp.exp(parameters.log_weights)[:, None], posterior)
    labels = _propose_antithetic_labels(variates, probabilities, state.labels, label_uniform)
    labels = prevent_fusion(jnp.where(is_walk | tuning.has_fixed_labels, state.labels, labels))
    mean = jnp.where(is_walk, 0, select_by_label(center, labels))
    effects = multiply_transposed_matrix_vector(
        select_by_label(root, labels), mean + variates.normal(structure.effect_count, n)
    )
    effects = prevent_fusion(jnp.where(is_jump, state.effects, effects + is_walk * state.effects))
    proposal = update_evaluation(data, state._replace(labels=labels, effects=effects))

    improvement = _compute_log_density(data, proposal) - _compute_log_density(data, state)
    error = _compute_error(data, tuning, proposal) - _compute_error(data, tuning, state)
    log_ratio = jnp.where(is_jump | is_walk, improvement, error)
    uniform, is_forced = variates.uniform(n), tuning.accept_if_improved & (improvement > 10)
    acceptance = accept_proposal(uniform, log_ratio, is_forced)
    return _select_accepted(acceptance, proposal, state), acceptance, log_joint


def move_effects(
    data: Data,
    tuning: Tuning,
    state: State,
    normal: Float[Array, "effect subject"],
    uniform: Float[Array, "2 subject"],
) -> tuple[State, AcceptanceInfo]:
    """Take one autoregressive step in every subject's effects, with its label fixed.

    The proposal is reversible under the surrogate's posterior. Its correlation is random, so that
    a subject in a tail that the surrogate misses can also leave it in short steps.
    """
    equations = surrogate.build_normal_equations(data.structure, tuning.surrogate, state.parameters)
    matrix, vector = (select_by_label(x, state.labels) for x in equations)
    root, correlation = invert_cholesky(matrix), jnp.maximum(1.4 * uniform[0] - 0.5, 0)
    innovation = (1 - correlation) * multiply_matrix_vector(root, vector)
    innovation += jnp.sqrt(1 - correlation**2) * normal
    effects = correlation * state.effects
    effects += multiply_transposed_matrix_vector(root, prevent_fusion(innovation))
    effects = prevent_fusion(effects)
    proposal = update_evaluation(data, state._replace(effects=effects))
    log_ratio = _compute_error(data, tuning, proposal) - _compute_error(data, tuning, state)
    acceptance = accept_proposal(uniform[1], log_ratio, jnp.array(False))
    return _select_accepted(acceptance, proposal, state), acceptance


def _select_accepted(acceptance: AcceptanceInfo, proposal: State, state: State) -> State:
    moved = jax.tree.map(partial(jnp.where, acceptance.accepted), proposal[1:], state[1:])
    return State(state.parameters, *moved)


def _propose_antithetic_labels(
    variates: RandomVariatePool,
    probabilities: Float[Array, "component subject"],
    labels: Int[Array, " subject"],
    uniform: Float[Array, " subject"],
) -> Int[Array, " subject"]:
    """Propose labels reversibly under `probabilities`, changing them as often as possible.

    Draw a quantile in the current label's interval of the CDF, and add about ½ modulo 1.
    """
    if len(probabilities) == 1:
        return labels
    cumulative = jnp.tri(len(probabilities)) @ probabilities
    fractions = jnp.clip(labels + uniform - jnp.arange(len(probabilities))[:, None], 0, 1)
    start = dot(probabilities, fractions, -2)
    quantile = start / cumulative[-1] + 0.4 + 0.2 * variates.uniform(len(labels))
    threshold = prevent_fusion((quantile - jnp.floor(quantile)) * cumulative[-1])
    return sum_short_axis((cumulative[:-1] <= threshold).astype(labels.dtype), 0)


@jit_without_inlining
def _compute_error(data: Data, tuning: Tuning, state: State) -> Float[Array, " subject"]:
    """Return the exact log-likelihood minus the surrogate's. Gaussian outcomes have no error."""
    vectors = build_subject_vectors(data, state)
    approximate = surrogate.evaluate_quadratic(data.structure, tuning.surrogate, vectors)
    errors = (state.evaluation.unnormalized_log_prob - approximate) * ~data.structure.is_quadratic[
        :, None
    ]
    return sum_short_axis(errors, 0) + evaluate_factor(data, state)


@jit_without_inlining
def _compute_log_density(data: Data, state: State) -> Float[Array, " subject"]:
    log_odds = 0 if data.log_odds is None else select_by_label(data.log_odds, state.labels)
    return compute_log_density(data, state) + log_odds
