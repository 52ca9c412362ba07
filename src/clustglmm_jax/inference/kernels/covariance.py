"""Transform all random effects at once, and their covariance with them: b → A b, Σ → A Σ A'.

With little data on each subject, Σ and the effects are strongly dependent and mix slowly. These
moves change both and keep the standardized effects fixed. They are generalized Gibbs steps (Liu
and Sabatti 2000) on groups of matrices that are lower triangular in a random order of the effects:

- *scale*: A is diagonal.
- *shear*: A is any such matrix, which moves the correlations too.

The linear predictors are linear in A's entries, which get a Newton proposal. Each component's
coefficients shift by regression: for a binary outcome, intercept and scale must move together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from clustglmm_jax._jax import chunked
from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax._jax.linalg import take
from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.kernels.coefficients import (
    add_prior_gradient,
    scale_score,
    unconstrain_curvature,
)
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
from clustglmm_jax.models.parameters import Parameters, PriorArrays
from clustglmm_jax.models.state import (
    State,
    build_membership,
    compute_log_likelihood,
    gather_copies,
)
from clustglmm_jax.models.structure import Structure

_MAX_EFFECTS = 8  # in one move; its cost grows with their fourth power


class Group(NamedTuple):
    """The matrices ``A = I + Σ_j x_j e(target_j) e(source_j)'`` over the entries in use."""

    order: Int[Array, " effect"]
    is_used: Bool[Array, " entry"]
    moves_scale: Bool[Array, ""]  # Ψ → A Ψ A' as well

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        return np.tril_indices(min(self.order.shape[-1], _MAX_EFFECTS))

    @property
    def target(self) -> Int[Array, " entry"]:
        return take(self.order, self.entries[0])

    @property
    def source(self) -> Int[Array, " entry"]:
        return take(self.order, self.entries[1])


def move_covariance(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[State, AcceptanceInfo]:
    """Make the scale move and, with two or more effects, a shear in each of two opposite orders.

    The `AcceptanceInfo` of a skipped stage is NaN.
    """
    structure = data.structure
    fixed, members = structure.coefficient_count, build_membership(data, state.labels)
    pairs = surrogate.scale_curvature(data, tuning.surrogate, state)
    fixed_block = gather_block(structure, pairs @ members.T, slice(fixed), slice(fixed))
    groups = _draw_groups(variates, structure, hyper)
    count, width = groups.is_used.shape

    def move(state: State, group: Group, *stage_fields: Array) -> tuple[State, AcceptanceInfo]:
        targets = prevent_fusion(fixed + group.target)
        sources = prevent_fusion(take(state.effects, group.source) * group.is_used[:, None])

        def apply_shift(shift: Shift) -> State:
            parameters = _transform_covariance(state.parameters, group, shift[:, fixed:])
            coefficients = parameters.coefficients + shift[:, :fixed]
            parameters = parameters._replace(coefficients=coefficients)
            change = gather_copies(shift[:, fixed:], state.labels) * sources
            change = (jnp.arange(fixed, structure.size)[:, None] == targets) @ change
            return state._replace(parameters=parameters, effects=state.effects + change)

        @jit_without_inlining
        def compute_density(shift: Shift, moved: State) -> tuple[Array, Shift]:
            score = prevent_fusion(scale_score(data, moved))
            terms = (
                compute_log_likelihood(data, moved),
                score[:fixed],
                take(score, targets) * sources,
            )
            likelihood, score, slopes = jnp.split(
                members @ jnp.vstack(prevent_fusion(terms)).T, [1, 1 + fixed], 1
            )
            prior, gradient = add_prior_gradient(structure, hyper, moved.parameters, score)
            rest, rest_gradient = _evaluate_prior(hyper, state.parameters, group, shift[:, fixed:])
            return likelihood[:, 0] + prior + rest, jnp.hstack([gradient, slopes + rest_gradient])

        def sum_curvatures(pairs: Array, sources: Array, members: Array) -> list[Array]:
            cross = gather_block(structure, pairs, targets, slice(fixed)) * sources[:, None]
            within = gather_block(structure, pairs, targets, targets) * sources * sources[:, None]
            return [jnp.moveaxis(x @ members.T, 2, 0) for x in (cross, within)]

        # The curvature lists the coefficients first, then the entries.
        cross, within = chunked.sum_blocks(
            sum_curvatures, pairs, sources, members, width=width * (fixed + width)
        )
        within += _approximate_prior_curvature(structure, hyper, state.parameters, group)
        curvature = jnp.block([[jnp.moveaxis(fixed_block, 2, 0), cross.mT], [cross, within]])
        curvature = unconstrain_curvature(data, hyper, tuning, state, curvature)
        stage = NewtonStage(*_compute_basis(structure, curvature), *stage_fields)
        target = ShiftTarget(apply_shift, compute_density)
        return take_newton_step(data, state, target, stage, tuning.accept_if_improved)

    normal = variates.normal(count, structure.component_count, width)
    uniform = variates.uniform(count, 2, structure.component_count)
    stages = groups, tuning.step_sizes[-count:], normal, uniform

    def take_stage(k: Array, carry: tuple[State, AcceptanceInfo]) -> tuple[State, AcceptanceInfo]:
        inputs = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, k, keepdims=False), stages)
        state, info = move(carry[0], *inputs)
        return state, jax.tree.map(lambda rows, x: rows.at[k].set(x.astype(float)), carry[1], info)

    # A shear that moves Ψ includes the scale move, and the collapsed move includes the shears.
    first = groups.moves_scale[-1] * (count - 1) // 2
    # A search needs speed more than mixing, so it takes one stage at random.
    first = jnp.where(tuning.accept_if_improved, (variates.uniform() * count).astype(int), first)
    last = jnp.where(tuning.accept_if_improved | (tuning.hmc.step_count > 0), first + 1, count)
    skipped = AcceptanceInfo(*jnp.full((2, count, structure.component_count), jnp.nan))
    return lax.fori_loop(first, last, take_stage, (state, skipped))


def _draw_groups(variates: RandomVariatePool, structure: Structure, hyper: PriorArrays) -> Group:
    """Return the scale group and the two shear groups, on a leading axis."""
    count = 3 if structure.effect_count > 1 else 1
    draws = variates.uniform(structure.effect_count)
    order = (draws[:, None] > draws).sum(1)
    order = jnp.stack([order, order, order[::-1]])[:count]
    row, column = np.tril_indices(min(structure.effect_count, _MAX_EFFECTS))
    is_diagonal = np.arange(count) == 0
    is_used = (row == column) | ~is_diagonal[:, None]
    # Ψ is transformed too where no other Σ shares it, and the move keeps a diagonal one diagonal.
    is_unshared = structure.count_copies("covariance") == structure.count_copies("covariance_scale")
    return Group(order, jnp.array(is_used), is_unshared & (hyper.is_scale_full | is_diagonal))


def _compute_basis(structure: Structure, curvature: Array) -> tuple[Array, Array]:
    """Return directions for the entries, with the cluster coefficients shifted by regression."""
    k, size = structure.cluster_coefficient_count, curvature.shape[1]
    is_pooled = structure.count_copies("covariance") == 1
    indices = np.r_[:k, structure.coefficient_count : size]
    root = compute_inverse_root(curvature[:, :k, :k])
    curvature = curvature[:, indices[:, None], indices]
    basis = compute_trailing_basis(curvature, root, is_pooled=is_pooled)
    return jnp.eye(size)[:, indices] @ basis, jnp.array(is_pooled)


def _build_matrices(group: Group, x: Float[Array, "copy entry"]) -> tuple[Array, Array]:
    """Return A and its inverse."""
    d = len(group.order)
    units = np.eye(d)[group.entries[0], :, None] * np.eye(d)[group.entries[1], None]
    triangle = jnp.eye(d) + jnp.tensordot(x * group.is_used, units, 1)
    # Newton's iteration squares the residual, which is strictly triangular and so reaches 0.
    inverse = jnp.eye(d) / jnp.diagonal(triangle, axis1=1, axis2=2)[:, None]
    for _ in range((min(d, _MAX_EFFECTS) - 1).bit_length()):
        inverse = 2 * inverse - inverse @ triangle @ inverse
    permutation = (group.order[:, None] == jnp.arange(d)).astype(float)
    return tuple(permutation.T @ jnp.stack([triangle, inverse]) @ permutation)


def _transform_covariance(
    parameters: Parameters, group: Group, x: Float[Array, "component entry"]
) -> Parameters:
    """Return `parameters` with Σ and Ψ after the move."""
    precision, scale = parameters.random_precision, parameters.random_scale
    matrix, inverse = _build_matrices(group, x[: len(precision)])
    new_scale = (matrix @ scale @ matrix.mT)[: len(scale)]
    return parameters._replace(
        random_precision=inverse.mT @ precision @ inverse,
        random_scale=jnp.where(group.moves_scale, new_scale, scale),
    )


def _evaluate_prior(
    hyper: PriorArrays, start: Parameters, group: Group, x: Float[Array, "component entry"]
) -> tuple[Float[Array, " component"], Float[Array, "component entry"]]:
    """Return the log-density in x of all but the data and the coefficients, and its gradient.

    The effects' density cancels against their Jacobian. With their Jacobians, the Wishart
    densities of Σ⁻¹ and Ψ leave their traces and a power of |A|.
    """

    def compute_density(x: Array) -> tuple[Array, Array]:
        moved = _transform_covariance(start, group, x)
        rate = moved.random_precision + hyper.scale_rate * jnp.eye(len(group.order))
        traces = (moved.random_scale * rate).sum((1, 2))
        diagonal = 1 + x[: len(traces)] * (group.is_used & np.equal(*group.entries))
        power = jnp.where(group.moves_scale, hyper.scale_df, -hyper.random_df)
        power -= _compute_haar_exponents(group)
        density = (power * jnp.log(abs(diagonal))).sum(1) - traces / 2
        return density.sum(), jnp.pad(density, (0, len(x) - len(density)))

    gradient, density = jax.grad(compute_density, has_aux=True)(x)
    return density, gradient


def _compute_haar_exponents(group: Group) -> Float[Array, " entry"]:
    """The left Haar measure divides by each diagonal entry once for every entry in its row."""
    row = group.entries[0]
    return ((row[:, None] == row) & group.is_used).sum(1)


def _approximate_prior_curvature(
    structure: Structure, hyper: PriorArrays, parameters: Parameters, group: Group
) -> Float[Array, "component entry entry"]:
    """Approximate the curvature of `_evaluate_prior`, with 1 for entries not in use.

    The proposal must not depend on which point of the orbit is the current one. So only the factor
    for an entry's source may change along the orbit, and it must transform as Σ does.
    """
    target, source, is_used = group.target, group.source, group.is_used
    scale, precision = parameters.random_scale, parameters.random_precision
    root = compute_inverse_root(precision)
    diagonal = jnp.diagonal(scale, axis1=1, axis2=2)
    rows = jnp.where(group.moves_scale, hyper.scale_rate, hyper.random_df**2 / diagonal)
    columns = jnp.where(group.moves_scale, scale, root @ root.mT)
    curvature = (
        rows[:, target, None] * (target[:, None] == target) * columns[:, source[:, None], source]
    )
    curvature = jnp.where(is_used[:, None] & is_used, curvature, jnp.eye(len(is_used)))
    return curvature / (structure.component_count // len(curvature))
