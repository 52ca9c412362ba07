"""Move all parameters by Hamiltonian Monte Carlo, with the labels summed out.

Where clusters overlap, the labels, parameters and random effects are dependent and mix slowly.
Write a subject's effects in component g as ``b_g = R_g'(R_g r_g + z)``, where the surrogate's
posterior has precision ``P_g = (R_g'R_g)⁻¹`` and mean ``P_g⁻¹ r_g``. Then z is nearly independent
of the parameters, and given z the exact density of the parameters is::

    prior · Π_i Σ_g w_g · p(y_i, b_ig | g) · |R_ig|

The surrogate's error costs efficiency here, and never exactness.

Where the posterior has several modes, half of the trajectories are replaced by a jump from one
mode's normal approximation to the same standardized point in another's (Pompe, Holmes and
Łatuszyński 2020).

A sparse mixture makes the move on its filled components alone, if their number is the one that the
basis covers, and rejects it if one of them empties. So the set of components that defines the move
is the same before and after it.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.fusion import any_in_batch, prevent_fusion
from clustglmm_jax._jax.linalg import (
    compute_log_det,
    dot,
    exponentiate_columns,
    invert_cholesky,
    multiply_matrix_vector,
    multiply_transposed_matrix_vector,
)
from clustglmm_jax._jax.variates import RandomVariatePool
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.kernels.metropolis import accept_proposal
from clustglmm_jax.inference.tuning import ModeApproximations, Tuning
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.likelihood import Data, Evaluation, evaluate_vectors
from clustglmm_jax.models.mixture import compute_conditional_log_prior
from clustglmm_jax.models.parameters import (
    Parameters,
    PriorArrays,
    compute_prior_precision,
    constrain,
    select_components,
)
from clustglmm_jax.models.state import (
    State,
    build_membership,
    compute_log_density,
    select_by_label,
    sum_over_subjects,
    update_evaluation,
)
from clustglmm_jax.models.structure import Structure

Vector = Float[Array, " coordinate"]
_JUMP_PROBABILITY = 0.5
Innovations = Float[Array, "effect 1 subject"]


class IntegratorState(NamedTuple):
    log_density: Float[Array, ""]
    gradient: Vector
    parameters: Parameters
    effects: Float[Array, "effect component subject"]
    probabilities: Float[Array, "component subject"]  # of the labels, unnormalized


def move_collapsed(
    variates: RandomVariatePool, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[State, Float[Array, ""]]:
    """Make one HMC trajectory or mode jump, and draw new labels at its end.

    Also returns the trajectory's acceptance probability, or NaN if there was none.
    """
    basis, step_size, step_count, modes = tuning.hmc
    momentum, (jitter, uniform, jump_choice) = variates.normal(len(basis)), variates.uniform(3)
    angle = step_size * (0.7 + 0.6 * jitter)
    kick, drift = jnp.tan(angle / 2), jnp.sin(angle)  # exact for a standard normal at any angle
    label_uniform, mode_choices = variates.uniform(len(state.labels)), variates.uniform(2)
    is_jump = modes is not None and jump_choice < _JUMP_PROBABILITY
    count = jnp.where(is_jump, 1, step_count)

    def run_trajectory(data: Data, state: State) -> tuple[State, Array]:
        z = _compute_innovations(data, tuning, state)
        x, n = Coordinates(data.structure).pack(state.parameters), len(state.labels)
        target, jump_correction = (x, 0) if modes is None else propose_jump(modes, x, mode_choices)

        def leapfrog(k: Array, carry: tuple) -> tuple:
            x, p, start_density, _ = carry
            point = _evaluate_point(data, hyper, tuning, state, z, x)
            p += kick * jnp.where((k == 0) | (k == count), 1, 2) * (point.gradient @ basis)
            x = jnp.where(is_jump, target, x + drift * basis @ p)
            return x, p, jnp.where(k == 0, point.log_density, start_density), point

        zeros = jnp.zeros((data.structure.component_count, n))
        initial = IntegratorState(jnp.zeros(()), x, state.parameters, z * zeros, zeros)
        carry = x, momentum, initial.log_density, initial
        _, p, start_density, end = lax.fori_loop(0, count + 1, leapfrog, carry)
        correction = jnp.where(is_jump, jump_correction, (momentum @ momentum - p @ p) / 2)
        log_ratio = end.log_density - start_density + correction

        is_above = label_uniform * end.probabilities.sum(0) > jnp.cumsum(end.probabilities, 0)[:-1]
        labels = is_above.sum(0, dtype=state.labels.dtype)
        effects = select_by_label(end.effects, labels)
        moved = update_evaluation(data, State(end.parameters, labels, effects, state.evaluation))
        accepted = accept_proposal(uniform, log_ratio, jnp.array(False)).accepted
        if is_partial:
            accepted &= build_membership(data, labels).any(1).all()
        new_state = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), moved, state)
        probability = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
        return new_state, jnp.where(is_jump, jnp.nan, probability)

    def move() -> tuple[State, Array]:
        if not is_partial:
            return run_trajectory(data, state)
        components, filled_data, filled_state = _select_filled(data, state, covered_count)
        moved, probability = run_trajectory(filled_data, filled_state)
        return _merge_filled(data.structure, hyper, state, components, moved), probability

    covered_count, is_due = count_covered_components(data.structure, len(basis)), step_count > 0
    if is_partial := covered_count < data.structure.component_count:
        is_due &= build_membership(data, state.labels).any(1).sum() == covered_count

    def skip() -> tuple[State, Array]:
        return state, jnp.array(jnp.nan)

    return lax.cond(any_in_batch(jnp.asarray(is_due)), lambda: lax.cond(is_due, move, skip), skip)


def propose_jump(
    modes: ModeApproximations, x: Vector, uniforms: Float[Array, " 2"]
) -> tuple[Vector, Float[Array, ""]]:
    """Return the proposal x', and log q(x) − log q(x') for the equal mixture q of `modes`.

    The source mode is drawn given x, and the target uniformly among the others. The Jacobian of
    the affine map cancels the ratio of their densities, which leaves the ratio of q.
    """

    def standardize(x: Vector) -> tuple[Array, Array]:
        residuals = jnp.matvec(modes.inverse_roots, x - modes.means)
        log_scales = jnp.log(jnp.diagonal(modes.inverse_roots, axis1=1, axis2=2)).sum(1)
        return residuals, log_scales - (residuals**2).sum(1) / 2

    mode_count, (residuals, log_densities) = len(modes.means), standardize(x)
    source = (uniforms[0] > jnp.cumsum(jax.nn.softmax(log_densities))[:-1]).sum()
    target = (source + 1 + (uniforms[1] * (mode_count - 1)).astype(int)) % mode_count
    mean, root = jnp.asarray(modes.means)[target], jnp.asarray(modes.roots)[target]
    proposal = mean + root @ residuals[source]
    return proposal, jax.nn.logsumexp(log_densities) - jax.nn.logsumexp(standardize(proposal)[1])


def count_coordinates(structure: Structure, component_count: int) -> int:
    """Return the size of a basis that covers `component_count` components."""
    return Coordinates(replace(structure, component_count=component_count)).size


def count_covered_components(structure: Structure, coordinate_count: int) -> int:
    """Invert `count_coordinates`."""
    counts = range(structure.component_count, 0, -1)
    return next(k for k in counts if count_coordinates(structure, k) == coordinate_count)


@jax.jit
def compute_curvature(
    data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> Float[Array, "coordinate coordinate"]:
    """Return minus the collapsed log-density's Hessian. Finite differences compile faster."""
    covered_count = count_covered_components(data.structure, len(tuning.hmc.basis))
    if covered_count < data.structure.component_count:
        _, data, state = _select_filled(data, state, covered_count)
    x, z = (
        Coordinates(data.structure).pack(state.parameters),
        _compute_innovations(data, tuning, state),
    )
    points = x + 1e-6 * jnp.eye(len(x) + 1, len(x))
    gradients = lax.map(
        lambda x: _evaluate_point(data, hyper, tuning, state, z, x).gradient, points
    )
    return (gradients[-1] - gradients[:-1]) / 1e-6


def _select_filled(
    data: Data, state: State, count: int
) -> tuple[Int[Array, " filled"], Data, State]:
    """Return the `count` filled components, and the data and state of a mixture of them alone."""
    is_filled = build_membership(data, state.labels).any(1)
    components = jnp.flatnonzero(is_filled, size=count)
    labels = jnp.maximum(jnp.cumsum(is_filled) - 1, 0)[state.labels].astype(state.labels.dtype)
    data = data._replace(
        structure=replace(data.structure, component_count=count),
        log_odds=None if data.log_odds is None else data.log_odds[components],
    )
    parameters = select_components(state.parameters, components)
    parameters = parameters._replace(log_weights=jax.nn.log_softmax(parameters.log_weights))
    return components, data, state._replace(parameters=parameters, labels=labels)


def _merge_filled(
    structure: Structure, hyper: PriorArrays, state: State, components: Array, moved: State
) -> State:
    """Invert `_select_filled`.

    The filled components keep their total weight. Coefficients of empty components keep their
    distance from the prior mean in prior SDs, which can depend on a shared τ.
    """
    old, new = state.parameters, moved.parameters

    def merge(old: Array, new: Array) -> Array:
        return new if len(old) == 1 else old.at[components].set(new)

    precision = merge(old.precision, new.precision)
    before, after = (
        compute_prior_precision(structure, hyper, x) for x in (old.precision, precision)
    )
    rescaled = old.coefficients * jnp.where(
        hyper.is_scaled_by_precision, jnp.sqrt(before / after), 1
    )
    is_varying = np.arange(structure.coefficient_count) < structure.cluster_coefficient_count
    total_weight = jax.nn.logsumexp(old.log_weights[components])
    parameters = old._replace(
        log_weights=merge(old.log_weights, new.log_weights + total_weight),
        coefficients=merge(jnp.where(is_varying, rescaled, new.coefficients[0]), new.coefficients),
        precision=precision,
        random_precision=merge(old.random_precision, new.random_precision),
    )
    labels = components[moved.labels].astype(state.labels.dtype)
    return moved._replace(parameters=parameters, labels=labels)


def _compute_innovations(data: Data, tuning: Tuning, state: State) -> Innovations:
    equations = surrogate.build_normal_equations(data.structure, tuning.surrogate, state.parameters)
    matrix, vector = (select_by_label(x, state.labels) for x in equations)
    root = invert_cholesky(matrix)
    residual = prevent_fusion(multiply_matrix_vector(matrix, state.effects) - vector)
    return multiply_matrix_vector(root, residual)[:, None]


def _evaluate_point(
    data: Data, hyper: PriorArrays, tuning: Tuning, state: State, z: Innovations, x: Vector
) -> IntegratorState:
    structure = data.structure

    def evaluate_component(label: Array, component: Parameters, effects: Array) -> Array:
        coefficients = constrain(structure, component.coefficients).T
        coefficients = jnp.broadcast_to(coefficients, (len(coefficients), effects.shape[1]))
        vectors, labels = jnp.vstack([coefficients, effects]), jnp.full_like(state.labels, label)
        return compute_log_density(
            data, State(component, labels, effects, _linearize_rows(data, vectors))
        )

    def compute_density(x: Vector) -> tuple[Array, tuple]:
        parameters, prior = Coordinates(structure).unpack(x, state.parameters)
        prior += compute_conditional_log_prior(structure, hyper, parameters)
        equations = surrogate.build_normal_equations(structure, tuning.surrogate, parameters)
        effects, log_jacobian = _transform_innovations(*equations, z)
        terms = jax.vmap(evaluate_component, (0, 0, 1))(
            jnp.arange(structure.component_count), _split_components(parameters), effects
        )
        terms += parameters.log_weights[:, None] + log_jacobian
        terms += 0 if data.log_odds is None else data.log_odds
        probabilities, marginal = exponentiate_columns(terms)
        return prior + sum_over_subjects(data, marginal), (parameters, effects, probabilities)

    (value, auxiliary), gradient = jax.value_and_grad(compute_density, has_aux=True)(x)
    return IntegratorState(value, gradient, *auxiliary)


def _split_components(parameters: Parameters) -> Parameters:
    """Return each component as a one-component mixture, on a new first axis."""
    count = len(parameters.log_weights)
    arrays = {
        name: jnp.broadcast_to(x, (count, *x.shape[1:]))[:, None]
        for name, x in parameters._asdict().items()
        if name in ("coefficients", "precision", "random_precision")
    }
    return Parameters(**dict.fromkeys(parameters._fields) | arrays)


def _linearize_rows(data: Data, vectors: Float[Array, "position subject"]) -> Evaluation:
    """Evaluate the rows so that autodiff reuses the score instead of making a second pass."""
    fixed = prevent_fusion(lax.stop_gradient(vectors))
    kernel, score = evaluate_vectors(data, fixed)
    by_outcome = np.eye(len(kernel))[:, data.structure.outcome_indices]
    return Evaluation(kernel + by_outcome @ (score * (vectors - fixed)), score)


@jax.custom_vjp
def _transform_innovations(
    matrix: Float[Array, "d d copy n"], vector: Float[Array, "d component n"], z: Innovations
) -> tuple[Float[Array, "d component n"], Float[Array, "copy n"]]:
    """Return the effects b and log |R|."""
    return _transform_forward(matrix, vector, z)[0]


def _transform_forward(matrix: Array, vector: Array, z: Array) -> tuple[tuple, tuple]:
    root = invert_cholesky(matrix)
    center = prevent_fusion(multiply_matrix_vector(root, vector))
    outputs = multiply_transposed_matrix_vector(root, center + z), compute_log_det(root)
    return prevent_fusion(outputs), (root, center, z)


def _transform_backward(residuals: tuple, cotangents: tuple) -> tuple[Array, Array, None]:
    """With ``M = R dP R'``, dR is ``−M R`` with M's upper half dropped and its diagonal halved."""
    (root, center, z), (by_effects, by_determinant) = residuals, cotangents
    identity = np.eye(len(root))[..., None, None]
    lower = np.tri(len(root))[..., None, None] - identity / 2
    u = prevent_fusion(multiply_matrix_vector(root, by_effects))
    inner = (center[:, None] + lower * z[:, None]) * u
    inner = inner if inner.shape == root.shape else inner.sum(2, keepdims=True)
    inner = prevent_fusion(inner + identity * by_determinant / 2)
    half = prevent_fusion(dot(inner[:, :, None], root, -4))
    return (
        prevent_fusion(-dot(root[:, :, None], half[:, None], -5)),
        prevent_fusion(multiply_transposed_matrix_vector(root, u)),
        None,
    )


_transform_innovations.defvjp(_transform_forward, _transform_backward)
