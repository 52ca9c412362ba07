"""Move coefficients and cutpoints, and shift the random effects to compensate.

Given the random effects, a coefficient that is confounded with them hardly moves. So each subject's
effects shift with the coefficients as their conditional mean under the surrogate does. The map is
a shear, with Jacobian 1. Where the effects can cancel a coefficient exactly and the data are
informative this is the classical shift move, and for Gaussian outcomes it is a draw with the
effects integrated out.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from scipy.linalg import block_diag

from clustglmm_jax._jax import chunked
from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax._jax.linalg import (
    dot,
    invert_cholesky,
    multiply_matrix_vector,
    multiply_transposed_matrix_vector,
)
from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.kernels.metropolis import (
    AcceptanceInfo,
    NewtonStage,
    Shift,
    ShiftTarget,
    compute_inverse_root,
    compute_trailing_basis,
    take_newton_step,
)
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models.likelihood import Data, gather_block
from clustglmm_jax.models.parameters import (
    Coefficients,
    Parameters,
    PriorArrays,
    compute_coefficient_log_prior,
    compute_prior_precision,
    constrain,
    get_prior_fractions,
)
from clustglmm_jax.models.state import (
    State,
    build_membership,
    compute_log_likelihood,
    gather_copies,
)
from clustglmm_jax.models.structure import Structure


class Geometry(NamedTuple):
    """The surrogate's derivatives in the coefficients, independent of them and of the effects."""

    curvature: Float[Array, "component coefficient coefficient"]  # with effects integrated out
    effects_jacobian: Float[Array, "effect coefficient subject"]  # of their conditional mean


def move_coefficients(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[State, AcceptanceInfo]:
    """Take a Newton step in each component's coefficients, then one in the shared ones."""
    structure = data.structure
    component_count, members = structure.component_count, build_membership(data, state.labels)
    bases, jacobian = compute_bases(data, hyper, tuning, state)
    width = max(basis.shape[2] for basis in bases.values())
    stages = NewtonStage(
        jnp.stack([jnp.pad(b, ((0, 0), (0, 0), (0, width - b.shape[2]))) for b in bases.values()]),
        jnp.array(list(bases)),
        tuning.step_sizes[: len(bases)],
        variates.normal(len(bases), component_count, width),
        variates.uniform(len(bases), 2, component_count),
    )

    def take_stage(state: State, stage: NewtonStage) -> tuple[State, AcceptanceInfo]:
        def compute_density(_: Shift, state: State) -> tuple[Array, Shift]:
            sums = members @ jnp.vstack(prevent_fusion(evaluate_subjects(data, jacobian, state))).T
            prior, gradient = add_prior_gradient(structure, hyper, state.parameters, sums[:, 1:])
            return sums[:, 0] + prior, gradient

        target = ShiftTarget(partial(apply_shift, structure, jacobian, state), compute_density)
        return take_newton_step(data, state, target, stage, tuning.accept_if_improved)

    return lax.scan(take_stage, state, stages)


def apply_shift(structure: Structure, jacobian: Array, state: State, shift: Shift) -> State:
    """Add `shift` to the unconstrained coefficients, and shift the effects along `jacobian`."""
    old, new = state.parameters.coefficients, state.parameters.coefficients + shift
    change = constrain(structure, new) - constrain(structure, old)
    effects = state.effects + multiply_matrix_vector(jacobian, gather_copies(change, state.labels))
    effects = prevent_fusion(effects)
    return state._replace(parameters=state.parameters._replace(coefficients=new), effects=effects)


def compute_bases(
    data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[dict[bool, Float[Array, "component coefficient direction"]], Array]:
    """Return whitening bases, by whether all components share the step, and `effects_jacobian`."""
    k, size = data.structure.cluster_coefficient_count, data.structure.coefficient_count
    curvature, jacobian = compute_geometry(data, hyper, tuning, state)
    root = compute_inverse_root(curvature[:, :k, :k])
    bases = {
        False: jnp.pad(root, ((0, 0), (0, size - k), (0, 0))),
        True: compute_trailing_basis(curvature, root, is_pooled=True),
    }
    return {is_pooled: basis for is_pooled, basis in bases.items() if basis.size}, jacobian


def compute_geometry(data: Data, hyper: PriorArrays, tuning: Tuning, state: State) -> Geometry:
    structure = data.structure
    fixed, random = slice(structure.coefficient_count), slice(structure.coefficient_count, None)
    members = build_membership(data, state.labels)
    pairs = surrogate.scale_curvature(data, tuning.surrogate, state)
    prior = gather_copies(state.parameters.random_precision, state.labels)
    root = invert_cholesky(gather_block(structure, pairs, random, random) + prior)[:, :, None]
    cross = prevent_fusion(
        multiply_matrix_vector(root, gather_block(structure, pairs, random, fixed))
    )
    schur_term = chunked.sum_blocks(_sum_outer_products, cross, members, width=cross.shape[1] ** 2)
    curvature = gather_block(structure, pairs @ members.T, fixed, fixed) - schur_term
    curvature = unconstrain_curvature(data, hyper, tuning, state, jnp.moveaxis(curvature, 2, 0))
    return Geometry(curvature, -multiply_transposed_matrix_vector(root, cross))


def _sum_outer_products(
    x: Float[Array, "effect coefficient subject"], members: Float[Array, "component subject"]
) -> Float[Array, "coefficient coefficient component"]:
    return dot(x[:, :, None], x[:, None], -4) @ members.T


@jit_without_inlining
def evaluate_subjects(
    data: Data, jacobian: Float[Array, "effect coefficient subject"], state: State
) -> tuple[Float[Array, " subject"], Float[Array, "coefficient subject"]]:
    """Return each subject's log-density of data and effects, and its gradient along the shear."""
    fixed, random = jnp.split(scale_score(data, state), [data.structure.coefficient_count])
    precision = gather_copies(state.parameters.random_precision, state.labels)
    prior_slope = prevent_fusion(multiply_matrix_vector(precision, state.effects))
    log_density = compute_log_likelihood(data, state) - dot(state.effects, prior_slope, -2) / 2
    return log_density, fixed + multiply_transposed_matrix_vector(jacobian, random - prior_slope)


def scale_score(data: Data, state: State) -> Float[Array, "position subject"]:
    """Return the gradient of each subject's log-likelihood."""
    precision = state.parameters.precision[:, data.structure.outcome_indices]
    return state.evaluation.score * gather_copies(precision, state.labels)


@jit_without_inlining
def add_prior_gradient(
    structure: Structure, hyper: PriorArrays, parameters: Parameters, score: Coefficients
) -> tuple[Float[Array, " component"], Coefficients]:
    """Return the log prior, and its unconstrained gradient plus that of a likelihood's `score`."""

    def compute_objective(coefficients: Array) -> tuple[Array, Array]:
        prior = compute_coefficient_log_prior(structure, hyper, parameters.precision, coefficients)
        return prior.sum() + jnp.vdot(score, constrain(structure, coefficients)), prior

    gradient, prior = jax.grad(compute_objective, has_aux=True)(parameters.coefficients)
    return prior, gradient


def compute_prior_curvature(structure: Structure, hyper: PriorArrays, state: State) -> Array:
    """Return the prior's typical curvature in each unconstrained coefficient."""
    cutpoints = np.where(structure.is_gap, 1.5, 0.5) * structure.is_cutpoint
    normal = compute_prior_precision(structure, hyper, state.parameters.precision)
    return normal + hyper.cutpoint_concentration * cutpoints


def unconstrain_curvature(
    data: Data,
    hyper: PriorArrays,
    tuning: Tuning,
    state: State,
    curvature: Float[Array, "component m m"],
) -> Float[Array, "component m m"]:
    """Change the leading rows and columns from cutpoints to log gaps, and add their prior.

    The Jacobian uses the gaps at which the members' surrogates were expanded. The current gaps
    would make the curvature depend on the coefficients that it moves.
    """
    structure = data.structure
    extra_count = curvature.shape[1] - structure.coefficient_count
    padding = (0, 0), (0, extra_count)
    if structure.is_gap.any():
        members = build_membership(data, state.labels)
        gaps = members @ tuning.surrogate.gaps.T / jnp.maximum(members.sum(1, keepdims=True), 1)
        accumulate = block_diag(structure.cumsum_matrix, np.eye(extra_count))
        jacobian = jnp.pad(gaps, padding, constant_values=1)[..., None] * accumulate
        curvature = jacobian @ curvature @ jacobian.mT
    prior = compute_prior_curvature(structure, hyper, state) * get_prior_fractions(structure)
    return curvature + jnp.pad(prior, padding)[:, None] * np.eye(curvature.shape[1])
