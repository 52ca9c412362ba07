"""The Gaussian mixed model that approximates the exact one in proposals.

With every row's log-density replaced by a quadratic, random effects integrate out in closed form
from a few numbers for each subject, and no row is read.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from clustglmm_jax._jax import chunked
from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax._jax.linalg import (
    compute_half_log_det,
    compute_log_det,
    dot,
    invert_cholesky,
    multiply_matrix_vector,
    select_columns,
    take,
)
from clustglmm_jax.inference.tuning import Surrogate
from clustglmm_jax.models.likelihood import (
    Data,
    compute_curvature,
    compute_predictors,
    evaluate_predictors,
    gather_block,
)
from clustglmm_jax.models.parameters import Parameters, compute_gaps, constrain
from clustglmm_jax.models.state import State, build_subject_vectors, clip_evaluation, gather_copies
from clustglmm_jax.models.structure import Structure


class Conditional(NamedTuple):
    """The surrogate's posterior of each subject's label and random effects.

    In a component, the effects are ``root' (center + standard normal)``.
    """

    log_joint: Float[Array, "component subject"]  # of the label and the subject's data
    root: Float[Array, "effect effect copy subject"]
    center: Float[Array, "effect component subject"]


def update_expansion(
    data: Data, old: Surrogate, state: State, weight: Float[Array, ""]
) -> tuple[Surrogate, State]:
    """Move the surrogate towards the Taylor expansion at `state`, and evaluate that state.

    Over a run this averages the curvature, the point and the slope there. The surrogate's
    posterior then has the mean of the exact one, however skewed that is.
    """
    structure, vectors = data.structure, build_subject_vectors(data, state)
    etas = compute_predictors(data, vectors)
    kernel, score = evaluation = evaluate_predictors(data, etas)

    def interpolate(old: Array, new: Array) -> Array:
        return old + weight * (new - old)

    hessian = _average_curvature(structure, old.curvature, compute_curvature(data, etas), weight)
    center = interpolate(old.center, vectors)
    old_slope = old.linear - _multiply_curvature(structure, old.curvature, old.center)
    slope = interpolate(old_slope, score)
    subject_gaps = take(compute_gaps(structure, state.parameters.coefficients), state.labels).T
    linear = slope + _multiply_curvature(structure, hessian, center)
    new = Surrogate(0 * kernel, linear, hessian, center, interpolate(old.gaps, subject_gaps))
    old_constant = evaluate_quadratic(structure, old, center)
    old_constant -= evaluate_quadratic(structure, new, center)
    constant = interpolate(old_constant, kernel - evaluate_quadratic(structure, new, vectors))
    is_finite = abs(constant).sum(0) < 1e100
    new = jax.tree.map(partial(jnp.where, is_finite), new._replace(constant=constant), old)
    return new, state._replace(evaluation=clip_evaluation(evaluation))


def _average_curvature(structure: Structure, old: Array, new: Array, weight: Array) -> Array:
    """Update a running mean that downweights high curvatures, much like a geometric mean.

    If a subject's binary values are all 0, its posterior is steep on one side and has the prior's
    tail on the other. The steep side would dominate a plain mean, so proposals would miss the tail.
    """
    first, second = structure.pairs
    outcomes = structure.outcome_indices[first]
    is_effect_diagonal = (first == second) & (first >= structure.coefficient_count)
    traces = np.eye(len(structure.outcomes))[:, outcomes] * is_effect_diagonal
    odds = weight * ((traces @ old + 1e-9) / (traces @ new + 1e-9)) ** 0.6
    return old + take(prevent_fusion(odds / (odds + 1 - weight)), outcomes) * (new - old)


def scale_curvature(data: Data, surrogate: Surrogate, state: State) -> Float[Array, "pair n"]:
    """Return the curvature of each subject's log-likelihood at its component's precisions."""
    outcomes = data.structure.outcome_indices[data.structure.pairs[0]]
    return surrogate.curvature * gather_copies(
        state.parameters.precision[:, outcomes], state.labels
    )


@jit_without_inlining
def evaluate_quadratic(
    structure: Structure, surrogate: Surrogate, vectors: Float[Array, "position subject"]
) -> Float[Array, "outcome subject"]:
    """Return the surrogate's unnormalized log-likelihood at `vectors`."""
    by_outcome = np.eye(len(structure.outcomes))[:, structure.outcome_indices]
    products = surrogate.curvature * _compute_pair_products(structure, vectors)
    quadratic = by_outcome[:, structure.pairs[0]] @ products
    return surrogate.constant + by_outcome @ (surrogate.linear * vectors) - quadratic


def compute_conditional(data: Data, surrogate: Surrogate, parameters: Parameters) -> Conditional:
    """Integrate every subject's random effects out, in every component."""
    compute_chunk = partial(_compute_conditional, data.structure, parameters)
    return chunked.map_blocks(compute_chunk, surrogate, data.counts, data.log_odds)


def _compute_conditional(
    structure: Structure,
    parameters: Parameters,
    surrogate: Surrogate,
    counts: Float[Array, "outcome subject"],
    log_odds: Float[Array, "component subject"] | None,
) -> Conditional:
    coefficients = prevent_fusion(constrain(structure, parameters.coefficients).T)
    precision = prevent_fusion(parameters.precision.T[structure.outcome_indices])

    vectors = jnp.pad(coefficients, ((0, structure.effect_count), (0, 0)))
    quadratic = precision[structure.pairs[0]] * _compute_pair_products(structure, vectors)
    without_effects = (  # a product that transposes its left side rounds differently by thread
        parameters.precision @ surrogate.constant
        + jnp.log(parameters.precision) @ counts / 2
        + prevent_fusion((precision * vectors).T) @ surrogate.linear
        - prevent_fusion(quadratic.T) @ surrogate.curvature
    )

    matrix, vector = build_normal_equations(structure, surrogate, parameters)
    root = invert_cholesky(matrix)
    center = prevent_fusion(multiply_matrix_vector(root, vector))

    effects = dot(center, center, -3) / 2 + prevent_fusion(compute_log_det(root))
    log_prior = prevent_fusion(
        parameters.log_weights + compute_half_log_det(parameters.random_precision)
    )
    log_joint = log_prior[:, None] + without_effects + effects
    log_joint += 0 if log_odds is None else log_odds
    log_joint = prevent_fusion(jnp.where(jnp.isnan(log_joint), -jnp.inf, log_joint))
    return Conditional(log_joint, root, center)


def build_normal_equations(
    structure: Structure, surrogate: Surrogate, parameters: Parameters
) -> tuple[Float[Array, "effect effect copy subject"], Float[Array, "effect component subject"]]:
    """Return the precision P of each subject's effects by component, and P times their mean."""
    fixed, random = slice(structure.coefficient_count), slice(structure.coefficient_count, None)
    coefficients = prevent_fusion(constrain(structure, parameters.coefficients).T)
    by_effect = select_columns(parameters.precision, structure.outcome_indices[random])
    precision = prevent_fusion(by_effect.T)[..., None]
    prior = jnp.moveaxis(parameters.random_precision, 0, -1)[..., None]
    within = gather_block(structure, surrogate.curvature, random, random)[:, :, None]
    cross = gather_block(structure, surrogate.curvature, random, fixed)[:, :, None]
    linear = surrogate.linear[random, None]
    residual = linear - multiply_matrix_vector(cross, coefficients[..., None])
    return precision[:, None] * within + prior, prevent_fusion(precision * residual)


def _multiply_curvature(structure: Structure, pairs: Float[Array, "pair k"], x: Array) -> Array:
    """Return ``curvature @ x``, for a curvature stored as `pairs`."""
    first, second = structure.pairs
    identity = np.eye(structure.size)
    mirrored = (identity[:, second] * (first != second)) @ (pairs * take(x, first))
    return identity[:, first] @ (pairs * take(x, second)) + mirrored


def _compute_pair_products(
    structure: Structure, x: Float[Array, "position k"]
) -> Float[Array, "pair k"]:
    """Return the factor of each stored pair in ``½ x' curvature x``."""
    first, second = structure.pairs
    return take(x, first) * take(x, second) * np.where(first == second, 0.5, 1)[:, None]
