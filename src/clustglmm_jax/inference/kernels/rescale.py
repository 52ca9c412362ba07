"""Multiply all of a categorical outcome's linear predictor by one factor (Liu and Wu 1999).

Where random slopes nearly separate each subject's categories, as with a status that changes once,
the data fix where the predictor crosses a threshold and hardly fix its scale. The surrogate's
averaged curvature misses that direction, so the other moves take very short steps along it.

The coefficients, cutpoints and effects are scaled, and Σ and Ψ with them. The step is a Newton
proposal in the log factor. Its curvature is minus the outcome's log-likelihood, which the true one
approaches where the predictors are large.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.fusion import jit_without_inlining
from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference.kernels.coefficients import move_coefficients
from clustglmm_jax.inference.kernels.metropolis import AcceptanceInfo, accept_proposal
from clustglmm_jax.inference.kernels.subjects import move_effects
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models.families import FAMILIES
from clustglmm_jax.models.likelihood import Data, Evaluation
from clustglmm_jax.models.parameters import (
    Parameters,
    PriorArrays,
    compute_coefficient_log_prior,
    get_prior_fractions,
)
from clustglmm_jax.models.state import State, build_subject_vectors, update_evaluation
from clustglmm_jax.models.structure import Structure

LogFactors = Float[Array, " rescaled"]
_SUPPORTS = ("binary", "ordered", "nominal")
MAX_REPEATS = 4
_MIN_EFFECT_SIZE = 2.5  # the root mean square, in logits, below which the other moves suffice
_CURVATURE_INFLATION = 1e4
_MIN_CURVATURE = 10.0


def list_rescaled_outcomes(structure: Structure) -> Int[np.ndarray, " rescaled"]:
    return np.flatnonzero(
        [FAMILIES[x.family].support in _SUPPORTS and len(x.effects) > 1 for x in structure.outcomes]
    )


def _count_repeats(data: Data, tuning: Tuning) -> Int[Array, ""]:
    """Return how often to repeat the moves, by the size of the largest mean effects.

    The surrogate is constant after warm-up, so the count does not depend on the state.
    """
    structure, random = data.structure, slice(data.structure.coefficient_count, None)
    effect_mask = list_rescaled_outcomes(structure)[:, None] == structure.outcome_indices[random]
    squares = tuning.surrogate.center[random] ** 2 @ data.is_present.astype(float)
    size = jnp.sqrt((effect_mask @ squares).max() / data.is_present.sum())
    return jnp.clip(jnp.ceil(size - _MIN_EFFECT_SIZE), 0, MAX_REPEATS).astype(int)


def alternate_scales_and_effects(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> State:
    """Alternate both moves, as each limits the other's step. The mode search makes each once."""
    count = len(list_rescaled_outcomes(data.structure))
    effect_count, subject_count = state.effects.shape
    draws = (
        variates.normal(MAX_REPEATS, count),
        variates.uniform(MAX_REPEATS, count),
        variates.normal(MAX_REPEATS, effect_count, subject_count),
        variates.uniform(MAX_REPEATS, 2, subject_count),
    )

    def apply_moves(index: Array, state: State) -> State:
        inputs = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in draws]
        state, _ = move_scales(data, hyper, state, *inputs[:2])
        return move_effects(data, tuning, state, *inputs[2:])[0]

    repeat_count = _count_repeats(data, tuning)
    max_repeats = jnp.where(tuning.accept_if_improved, 1, MAX_REPEATS)
    return lax.fori_loop(0, jnp.minimum(repeat_count, max_repeats), apply_moves, state)


def move_coefficients_centered(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[State, AcceptanceInfo]:
    """Call `move_coefficients`, in half of the sweeps with these outcomes' predictors fixed.

    An inflated curvature makes the effects cancel every change that they can. That step needs no
    tuning, so its `accepted` is NaN.
    """
    structure, outcomes = data.structure, list_rescaled_outcomes(data.structure)
    is_centered = (variates.uniform() < 0.5) & ~tuning.accept_if_improved
    is_centered &= _count_repeats(data, tuning) > 0
    is_rescaled = np.isin(structure.outcome_indices[structure.pairs[0]], outcomes)
    factors = jnp.where(is_centered & is_rescaled, _CURVATURE_INFLATION, 1)[:, None]
    tuning = tuning._replace(
        surrogate=tuning.surrogate._replace(curvature=tuning.surrogate.curvature * factors),
        step_sizes=jnp.where(is_centered, 1, tuning.step_sizes),
    )
    state, acceptance = move_coefficients(variates, data, hyper, tuning, state)
    return state, acceptance._replace(accepted=jnp.where(is_centered, jnp.nan, acceptance.accepted))


def move_scales(
    data: Data, hyper: PriorArrays, state: State, normal: LogFactors, uniform: LogFactors
) -> tuple[State, AcceptanceInfo]:
    """Take one step for each of `list_rescaled_outcomes`. Their factors are independent."""
    structure, outcomes = data.structure, list_rescaled_outcomes(data.structure)
    position_mask = (outcomes[:, None] == structure.outcome_indices).astype(float)
    fixed, present = structure.coefficient_count, data.is_present.astype(float)

    def scale_parameters(log_factors: LogFactors) -> Parameters:
        old = state.parameters
        by_coefficient, by_effect = jnp.split(log_factors @ position_mask, [fixed])
        products = jnp.exp(by_effect[:, None] + by_effect)
        return old._replace(
            coefficients=jnp.where(
                structure.is_gap,
                old.coefficients + by_coefficient,
                old.coefficients * jnp.exp(by_coefficient),
            ),
            random_precision=old.random_precision / products,
            random_scale=old.random_scale * products,
        )

    def scale_effects(log_factors: LogFactors) -> Array:
        return state.effects * jnp.exp(log_factors @ position_mask[:, fixed:])[:, None]

    def compute_log_prior(log_factor: Array, unit: Array) -> Array:
        """Include its Jacobian. Those of the effects and of Σ cancel against their densities."""
        new = scale_parameters(log_factor * unit)
        copies = get_prior_fractions(structure) * structure.component_count * ~structure.is_gap
        power = unit @ position_mask[:, :fixed] @ copies
        power += unit @ position_mask[:, fixed:].sum(1) * hyper.scale_df * len(new.random_scale)
        prior = compute_coefficient_log_prior(structure, hyper, new.precision, new.coefficients)
        trace = jnp.trace(new.random_scale, axis1=1, axis2=2).sum()
        return prior.sum() + power * log_factor - hyper.scale_rate * trace / 2

    @jit_without_inlining
    def evaluate(log_factors: LogFactors, scaled: State) -> tuple[Array, Array, Array]:
        """Return the log-density, and the mean and precision of a step from there."""
        prior, gradient = jax.vmap(jax.value_and_grad(compute_log_prior))(
            log_factors, np.eye(len(outcomes))
        )
        kernel, score = scaled.evaluation
        log_likelihood = kernel[outcomes] @ present
        gradient += position_mask @ ((score * build_subject_vectors(data, scaled)) @ present)
        curvature = _MIN_CURVATURE - log_likelihood
        return prior + log_likelihood, gradient / curvature, curvature

    before, drift, curvature = evaluate(jnp.zeros_like(normal), state)
    step = jnp.nan_to_num(drift + normal / jnp.sqrt(curvature))
    proposal = state._replace(parameters=scale_parameters(step), effects=scale_effects(step))
    proposal = update_evaluation(data, proposal)
    after, drift, reverse_curvature = evaluate(step, proposal)
    correction = normal**2 - (step + drift) ** 2 * reverse_curvature
    correction += jnp.log(reverse_curvature / curvature)
    acceptance = accept_proposal(uniform, after - before + correction / 2, jnp.array(False))

    step = step * acceptance.accepted
    is_changed = jnp.zeros(len(structure.outcomes), bool).at[outcomes].set(acceptance.accepted)
    (new_log_prob, new_score), (log_prob, score) = proposal.evaluation, state.evaluation
    evaluation = Evaluation(
        jnp.where(is_changed[:, None], new_log_prob, log_prob),
        jnp.where(is_changed[structure.outcome_indices, None], new_score, score),
    )
    return State(scale_parameters(step), state.labels, scale_effects(step), evaluation), acceptance
