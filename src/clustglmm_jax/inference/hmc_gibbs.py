"""A sweep under NumPyro's HMCGibbs, in which NUTS moves the coefficients and cutpoints.

NUTS samples a *step* away from the coefficients that the Gibbs blocks left, in the coordinates of
the Newton move: whitened, and with the random effects shifted too. No fixed mass matrix could serve
instead, because components fill, empty and swap.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import NUTS, HMCGibbs, init_to_sample

from clustglmm_jax._jax.linalg import sum_arrays
from clustglmm_jax.inference import gibbs, sites
from clustglmm_jax.inference.gibbs import StepInfo
from clustglmm_jax.inference.kernels.coefficients import apply_shift, compute_bases
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.mixture import log_joint
from clustglmm_jax.models.parameters import PriorArrays, constrain
from clustglmm_jax.models.state import State, update_evaluation

_MAX_TREE_DEPTH = 6


class _GibbsSites(NamedTuple):
    """The Gibbs sites. Only sites can carry anything out of `gibbs_fn`."""

    state: State
    info: StepInfo
    bases: dict[bool, Array]
    effects_jacobian: Array


def _run_sweep(
    key: PRNGKeyArray, data: Data, hyper: PriorArrays, tuning: Tuning, state: State
) -> tuple[State, StepInfo]:
    structure = data.structure
    if not structure.coefficient_count:
        return gibbs.run_sweep(key, data, hyper, tuning, state)

    @jax.jit
    def update_sites(key: PRNGKeyArray, state: State) -> _GibbsSites:
        state, info = gibbs.run_sweep(key, data, hyper, tuning, state, with_coefficients=False)
        return _GibbsSites(state, info, *compute_bases(data, hyper, tuning, state))

    shapes = update_sites.eval_shape(key, state)
    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)._replace(state=state)
    steps = {
        is_pooled: jnp.zeros((1 if is_pooled else len(basis), basis.shape[2]))
        for is_pooled, basis in start.bases.items()
    }

    def apply_steps(values: _GibbsSites, steps: dict[bool, Array]) -> State:
        shift = sum_arrays(
            jnp.matvec(jnp.nan_to_num(values.bases[k]), step) for k, step in steps.items()
        )
        return apply_shift(structure, values.effects_jacobian, values.state, shift)

    def model() -> None:
        moved = apply_steps(sites.declare_sites("gibbs", start), sites.declare_sites("step", steps))
        numpyro.factor("density", log_joint(data, hyper, moved))

    def gibbs_fn(rng_key: PRNGKeyArray, gibbs_sites: dict, hmc_sites: dict) -> dict[str, Any]:
        current = sites.unflatten_sites("gibbs", start, gibbs_sites).state  # the step is still 0
        sweep_key = sites.derive_sweep_key(rng_key, jax.random.key_impl(key))
        return sites.flatten_sites("gibbs", update_sites(sweep_key, current))

    step_size = tuning.step_sizes[0, 0]
    nuts = NUTS(
        model,
        step_size=step_size,
        adapt_step_size=False,
        adapt_mass_matrix=False,
        max_tree_depth=_MAX_TREE_DEPTH,
        init_strategy=init_to_sample,
    )
    kernel = HMCGibbs(nuts, gibbs_fn, list(sites.flatten_sites("gibbs", start)))
    initial = sites.flatten_sites("gibbs", start) | sites.flatten_sites("step", steps)
    end = kernel.sample(kernel.init(key, 0, initial, (), {}), (), {})

    values, hmc = sites.unflatten_sites("gibbs", start, end.z), end.hmc_state
    state = update_evaluation(
        data, apply_steps(values, sites.unflatten_sites("step", steps, end.z))
    )
    coefficients = constrain(structure, state.parameters.coefficients)
    # Warm-up targets an acceptance rate of 0.7. Squaring makes that 0.84, which suits NUTS.
    accepted = jnp.full((len(steps), structure.component_count), hmc.accept_prob**2)
    return state, values.info._replace(
        parameters=state.parameters._replace(coefficients=coefficients),
        stages_accepted=jnp.concatenate([accepted, values.info.stages_accepted]),
        nuts=jnp.array([hmc.diverging, hmc.num_steps, hmc.energy, hmc.accept_prob, step_size]),
    )


run_sweeps = gibbs.build_sampling_loop(_run_sweep)
