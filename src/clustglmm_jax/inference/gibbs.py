"""One sweep of all the moves, and the compiled loop over sweeps."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from clustglmm_jax._jax.linalg import AnyArray, exponentiate_columns
from clustglmm_jax._jax.variates import RandomVariatePool, create_key, offset_key
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.kernels import rescale, variances
from clustglmm_jax.inference.kernels.coefficients import move_coefficients
from clustglmm_jax.inference.kernels.collapsed import move_collapsed
from clustglmm_jax.inference.kernels.conjugate import move_conjugate
from clustglmm_jax.inference.kernels.covariance import move_covariance
from clustglmm_jax.inference.kernels.subjects import move_subjects
from clustglmm_jax.inference.tuning import Surrogate, Tuning
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Parameters, PriorArrays, constrain
from clustglmm_jax.models.state import State, build_membership, sum_over_subjects
from clustglmm_jax.models.structure import Structure

MIN_SWEEPS_PER_CALL, _MAX_SWEEPS_PER_CALL = 16, 100


class StepInfo(NamedTuple):
    """The values recorded for every sweep."""

    parameters: Parameters  # with the cutpoints themselves in place of their log gaps
    sizes: Float[AnyArray, " component"]
    approximate_log_likelihood: Float[AnyArray, ""]  # the surrogate's marginal, less a constant
    subjects_accepted: Float[AnyArray, ""]
    collapsed_accepted: Float[AnyArray, ""]  # NaN if the move was skipped
    stages_accepted: Float[AnyArray, "stage component"]
    e0_accepted: Float[AnyArray, ""]
    nuts: Float[AnyArray, " statistic"]  # empty unless NUTS ran; see `NUTS_STATISTICS`


class LatentVariables(NamedTuple):
    labels: Int[AnyArray, " subject"]
    effects: Float[AnyArray, "effect subject"]


class Trace(NamedTuple):
    """The output of one call of a loop, with a row for each sweep and the later rows empty."""

    records: StepInfo
    latent: LatentVariables


SweepFn = Callable[[PRNGKeyArray, Data, PriorArrays, Tuning, State], tuple[State, StepInfo]]
NUTS_STATISTICS = ("diverging", "n_steps", "energy", "acceptance_rate", "step_size")


def get_stage_names(structure: Structure) -> list[str]:
    """Return the names of a sweep's Newton steps, in order."""
    is_present = {
        "cluster coefficients": structure.cluster_coefficient_count > 0,
        "shared coefficients": structure.coefficient_count > structure.cluster_coefficient_count,
        "scale": structure.effect_count > 0,
        "shear": structure.effect_count > 1,
        "opposite shear": structure.effect_count > 1,
    }
    return [name for name in is_present if is_present[name]]


def run_sweep(
    key: PRNGKeyArray,
    data: Data,
    hyper: PriorArrays,
    tuning: Tuning,
    state: State,
    *,
    with_coefficients: bool = True,
) -> tuple[State, StepInfo]:
    """Apply every kernel once. If not `with_coefficients`, the caller must move those."""
    structure = data.structure
    variates = RandomVariatePool(key, *_count_variates(structure, len(state.labels)))
    if len(structure.subject_variance_outcomes):
        state, info, log_joint, weights = variances.move_subjects(variates, data, tuning, state)
        weighted = variances.apply_weights(data, tuning, state, weights)
        state, accepted = _move_parameters(variates, hyper, *weighted, with_coefficients)
        state = variances.scale_evaluation(structure, state, 1 / weights)
        state = variances.move_shapes(variates, data, hyper, state)
    else:
        state, info, log_joint = move_subjects(variates, data, tuning, state)
        state, accepted = _move_parameters(variates, hyper, data, tuning, state, with_coefficients)

    coefficients = constrain(structure, state.parameters.coefficients)
    sizes = build_membership(data, state.labels).sum(1)
    return state, StepInfo(
        state.parameters._replace(coefficients=coefficients),
        sizes,
        sum_over_subjects(data, exponentiate_columns(log_joint)[1]),
        jnp.sum(info.accepted & data.is_present) / sizes.sum(),
        *accepted,
        jnp.zeros(0),
    )


def _move_parameters(
    variates: RandomVariatePool,
    hyper: PriorArrays,
    data: Data,
    tuning: Tuning,
    state: State,
    with_coefficients: bool,
) -> tuple[State, tuple[Array, Array, Array]]:
    structure, hmc_acceptance = data.structure, jnp.array(jnp.nan)
    if tuning.hmc.basis.size:
        state, hmc_acceptance = move_collapsed(variates, data, hyper, tuning, state)
    stages = [jnp.zeros((0, structure.component_count))]
    is_rescaled = len(rescale.list_rescaled_outcomes(structure)) > 0 and data.factor is None
    if structure.coefficient_count and with_coefficients:
        move = rescale.move_coefficients_centered if is_rescaled else move_coefficients
        state, acceptance = move(variates, data, hyper, tuning, state)
        stages.append(acceptance.accepted)
    if structure.effect_count:
        state, acceptance = move_covariance(variates, data, hyper, tuning, state)
        stages.append(acceptance.accepted)
    if is_rescaled:
        state = rescale.alternate_scales_and_effects(variates, data, hyper, tuning, state)
    state, e0_info = move_conjugate(variates, data, hyper, state)
    return state, (hmc_acceptance, jnp.concatenate(stages), e0_info.accepted.astype(float))


def get_max_sweeps_per_call(data: Data) -> int:
    """Return the sweep limit for one call of a loop, low enough that Ctrl-C is handled promptly.

    Large data still take several, because each call allocates its memory again.
    """
    element_count = sum(rows.design.size for rows in data.stacks)
    return max(MIN_SWEEPS_PER_CALL, min(_MAX_SWEEPS_PER_CALL, 2**23 // element_count))


def schedule_updates(weights: ArrayLike, interval: int) -> Float[np.ndarray, " sweep"]:
    """Return a loop's `weights` with one update of the surrogate every `interval` sweeps."""
    schedule = np.full((np.size(weights), interval), np.nan)
    schedule[:, 0] = weights
    return schedule.ravel()


def build_sampling_loop(sweep_fn: SweepFn) -> jax.stages.Wrapped:
    """Compile a program that takes `count` sweeps, with the labels fixed in the first `hold_count`.

    Before a sweep whose entry in `weights` is not NaN, it evaluates the state and updates the
    surrogate there with that weight. `is_update_due` marks those sweeps for all chains of a
    block. It and `count` are not mapped, so under `vmap` the loops stay as they are.

    A sweep's key depends only on its index, so splitting a run into calls changes no draw.
    """

    @jax.jit
    def run_loop(
        data: Data,
        hyper: PriorArrays,
        chain: Chain,
        weights: Float[Array, " capacity"],
        hold_count: Int[Array, ""],
        is_update_due: Bool[Array, " capacity"],
        count: Int[Array, ""],
    ) -> tuple[Chain, Trace]:
        key, indices = create_key(chain.key), jnp.arange(len(weights))

        @jax.jit  # traced once, for its shapes and for the loop
        def take_sweep(i: Array, expansion: Surrogate, state: State) -> tuple[State, Trace]:
            tuning = chain.tuning._replace(surrogate=expansion, has_fixed_labels=i < hold_count)
            sweep_key = offset_key(key, chain.sweep_count + i)
            state, info = sweep_fn(sweep_key, data, hyper, tuning, state)
            return state, Trace(info, LatentVariables(state.labels.astype(jnp.int8), state.effects))

        def update(weight: Array, old: tuple[Surrogate, State]) -> tuple[Surrogate, State]:
            new = surrogate.update_expansion(data, *old, weight)
            return jax.tree.map(partial(jnp.where, jnp.isnan(weight)), old, new)

        def run_until_next_update(carry: tuple) -> tuple:
            start, expansion, state, trace = carry
            expansion, state = lax.cond(
                is_update_due[start], update, lambda _, old: old, weights[start], (expansion, state)
            )

            def record_sweep(i: Array, carry: tuple) -> tuple:
                state, row = take_sweep(i, expansion, carry[0])
                return state, jax.tree.map(
                    lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, i, 0), carry[1], row
                )

            stop = jnp.min(indices, where=is_update_due & (indices > start), initial=count)
            return stop, expansion, *lax.fori_loop(start, stop, record_sweep, (state, trace))

        shapes = take_sweep.eval_shape(count, chain.tuning.surrogate, chain.state)[1]
        empty = jax.tree.map(lambda x: jnp.zeros((len(weights), *x.shape), x.dtype), shapes)
        _, expansion, state, trace = lax.while_loop(
            lambda carry: carry[0] < count,
            run_until_next_update,
            (jnp.zeros_like(count), chain.tuning.surrogate, chain.state, empty),
        )
        new = chain._replace(sweep_count=chain.sweep_count + count, state=state)
        return new.replace_tuning(surrogate=expansion), trace

    return run_loop


run_sweeps = build_sampling_loop(run_sweep)


def _count_variates(structure: Structure, subject_count: int) -> tuple[int, int]:
    """Return bounds on the uniforms and normals of a sweep. Exceeding them fails at trace time."""
    d, p, component_count = (
        structure.effect_count,
        structure.coefficient_count,
        structure.component_count,
    )
    variance_count, outcome_count = (
        len(structure.subject_variance_outcomes),
        len(structure.outcomes),
    )
    shape_steps = variances.SHAPE_STEP_COUNT * variance_count
    uniforms = 2 * (p + outcome_count) + 3 * d + shape_steps + 22
    normals = 4 * p + 6 * d * d + 2 * shape_steps + outcome_count + 2
    repeats = rescale.MAX_REPEATS * bool(len(rescale.list_rescaled_outcomes(structure)))
    uniforms = (5 + variance_count + 2 * repeats) * subject_count + component_count * uniforms
    normals = d * (1 + repeats) * subject_count + component_count * normals
    return uniforms + repeats * outcome_count + 5, normals + repeats * outcome_count
