"""The accept step, and the Newton proposal that all parameter moves share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from clustglmm_jax._jax.fusion import prevent_fusion
from clustglmm_jax._jax.linalg import invert_cholesky_factors, take
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.state import State, update_evaluation

Shift = Float[Array, "component parameter"]


class AcceptanceInfo(NamedTuple):
    accepted: Bool[Array, " k"]
    log_ratio: Float[Array, " k"]


class ShiftTarget(NamedTuple):
    """The posterior along a family of moves, with the current state at shift 0."""

    apply_shift: Callable[[Shift], State]
    log_density: Callable[[Shift, State], tuple[Float[Array, " component"], Shift]]  # and gradient


class NewtonStage(NamedTuple):
    """One Newton step."""

    basis: Float[Array, "component parameter direction"]  # in which the curvature is the identity
    is_pooled: Bool[Array, ""]  # one step and one decision for all components, or one for each
    step_size: Float[Array, " component"]
    normal: Float[Array, "component direction"]
    uniform: Float[Array, "2 component"]


def accept_proposal(uniform: Array, log_ratio: Array, is_forced: Array) -> AcceptanceInfo:
    """Apply the Metropolis-Hastings rule. A NaN ratio rejects."""
    return AcceptanceInfo(prevent_fusion((jnp.log(uniform) < log_ratio) | is_forced), log_ratio)


def take_newton_step(
    data: Data, state: State, target: ShiftTarget, stage: NewtonStage, accept_if_improved: Array
) -> tuple[State, AcceptanceInfo]:
    """Propose ``x = s·gradient + √(s(2 − s))·normal`` in the stage's basis, and accept or reject.

    At s = 1 this is the Newton proposal, and any s in (0, 2) is exact for a normal target. Far
    from the mode a full step is never accepted, so s is sometimes much smaller, and the gradient
    is capped by a rule that the reverse proposal applies too.
    """

    def sum_if_pooled(x: Array) -> Array:
        return jnp.where(stage.is_pooled, x.sum(0), x)

    def share_if_pooled(x: Array) -> Array:
        return jnp.where(stage.is_pooled, x[0], x)

    def evaluate(shift: Shift, state: State) -> tuple[Array, Array]:
        log_density, gradient = target.log_density(shift, state)
        gradient = sum_if_pooled((gradient[..., None] * basis).sum(1))
        norm = jnp.sqrt((gradient**2).sum(1, keepdims=True))
        return sum_if_pooled(log_density), step_size * gradient * jnp.minimum(1, max_norm / norm)

    basis = jnp.nan_to_num(stage.basis)
    if len(data.structure.log_nu_indices):  # log ν has a separate move
        basis = basis.at[:, data.structure.log_nu_indices].set(0)
    max_norm = jnp.where(accept_if_improved, 1e6, 4 + basis.shape[2] ** 0.5)
    damping = jnp.minimum(stage.uniform[0] / jnp.where(accept_if_improved, 0.4, 0.1), 1) ** 3
    step_size = share_if_pooled(stage.step_size * damping)[:, None]
    variance, normal = step_size * (2 - step_size), share_if_pooled(stage.normal)

    before, drift = evaluate(jnp.zeros(basis.shape[:2]), state)
    forward = jnp.nan_to_num(drift) + jnp.sqrt(variance) * normal
    shift = (basis * forward[:, None]).sum(2)
    proposal = update_evaluation(data, target.apply_shift(shift))
    after, drift = evaluate(shift, proposal)
    correction = (normal**2 - (forward + drift) ** 2 / variance).sum(1) / 2
    uniform, log_ratio = share_if_pooled(stage.uniform[1]), after - before + correction
    acceptance = accept_proposal(uniform, log_ratio, accept_if_improved & (after > before))
    return _select_accepted(acceptance.accepted, proposal, state), acceptance


def compute_inverse_root(matrices: Float[Array, "k d d"]) -> Float[Array, "k d d"]:
    """Return an upper triangular R with ``R R' = matrix⁻¹``."""
    return invert_cholesky_factors(matrices).mT


def compute_trailing_basis(
    curvature: Float[Array, "component m m"], root: Float[Array, "component k k"], is_pooled: bool
) -> Float[Array, "component m m-k"]:
    """Return directions for all but the first k parameters, which shift with them by regression.

    `root` is `compute_inverse_root` of the leading block. The directions whiten the Schur
    complement, the curvature with the leading parameters integrated out.
    """
    k = root.shape[1]
    cross = root.mT @ curvature[:, :k, k:]
    schur = curvature[:, k:, k:] - cross.mT @ cross
    trailing = compute_inverse_root(schur.sum(0, keepdims=True) if is_pooled else schur)
    trailing = jnp.broadcast_to(trailing, schur.shape)
    return jnp.concatenate([-root @ cross @ trailing, trailing], axis=1)


def _select_accepted(accepted: Bool[Array, " component"], new: State, old: State) -> State:
    def select_by_component(new: Array, old: Array) -> Array:
        if new is old:
            return old
        return jnp.where(accepted[: len(new)].reshape(-1, *[1] * (new.ndim - 1)), new, old)

    def select_by_subject(new: Array, old: Array) -> Array:
        return jnp.where(is_subject_accepted, new, old)

    is_subject_accepted = prevent_fusion(take(accepted, old.labels))
    parameters = jax.tree.map(select_by_component, new.parameters, old.parameters)
    return State(parameters, old.labels, *jax.tree.map(select_by_subject, new[2:], old[2:]))
