"""Sample a log density with NumPyro's NUTS, in compiled chunks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._threads import create_thread_pool

CHAIN_COUNT = 4

_WARMUP_STEPS = 500
_CHUNK_STEPS = 50


def sample_chains(
    log_density: Partial,
    center: Float[np.ndarray, " theta"],
    scale: Float[np.ndarray, "theta theta"],
    draw_counts: Iterable[int],
    rng: np.random.Generator,
    track_steps: Callable[[int], AbstractContextManager[Callable[[int], None]]],
) -> Iterator[tuple[Float[np.ndarray, "chains draws theta"], Bool[np.ndarray, "chains draws"]]]:
    """Run chains from dispersed starts; at each draw count, yield all draws and which diverged.

    Chunks need one program for any number of draws, and let Ctrl-C through.

    Parameters
    ----------
    log_density
        A function of θ. Its bound arguments are traced, so other data reuse the programs.
    center, scale
        The chains move in z, where θ = center + scale z. It should be roughly standard normal.
    track_steps
        Given the number of steps to run, provides the callback for completed steps.
    """
    target = jax.device_put((log_density, center, scale))
    starts = rng.uniform(-2, 2, (CHAIN_COUNT, len(center)))
    keys = map(jax.random.key, rng.integers(2**31, size=CHAIN_COUNT))
    states = tuple(map(partial(_initialize_chain, target), starts, keys))

    def advance_chain(state: Any) -> tuple:
        # Both settings are thread-local.
        with enable_float64(), jax.default_device(target[1].device):
            return jax.block_until_ready(_run_chunk(target, state))

    chunks: list[list[np.ndarray]] = []
    with create_thread_pool(CHAIN_COUNT) as executor:
        for draw_count in draw_counts:
            step_count, completed_count = _WARMUP_STEPS + draw_count, _CHUNK_STEPS * len(chunks)
            with track_steps(step_count - completed_count) as report_steps:
                for _ in range(completed_count, step_count, _CHUNK_STEPS):
                    # The first chunk compiles, which threads would each do again.
                    results = (executor.map if chunks else map)(advance_chain, states)
                    states, chunk = zip(*results, strict=True)
                    chunks.append([np.stack(field) for field in zip(*chunk, strict=True)])
                    report_steps(_CHUNK_STEPS)
            positions, diverging = (
                np.hstack(field)[:, _WARMUP_STEPS:step_count] for field in zip(*chunks, strict=True)
            )
            yield center + positions @ scale.T, diverging


def _build_kernel(target: tuple, position: Array, key: Array) -> tuple:
    """Return the initial state and the transition, which NumPyro can only create together."""
    from numpyro.infer.hmc import hmc

    log_density, center, scale = target
    initialize, step = hmc(lambda z: -log_density(center + scale @ z))
    # A dense mass matrix adds little to these coordinates, and its first estimates are singular.
    state = initialize(position, _WARMUP_STEPS, step_size=0.3, target_accept_prob=0.9, rng_key=key)
    return state, step


@jax.jit
def _initialize_chain(target: tuple, position: Array, key: Array) -> tuple:
    state = _build_kernel(target, position, key)[0]
    # Weakly typed scalars would make the first chunk compile a separate program.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


@jax.jit
def _run_chunk(target: tuple, state: Any) -> tuple:
    _, step = _build_kernel(target, state.z, state.rng_key)

    def run_transition(state: Any, _: None) -> tuple:
        state = step(state)
        return state, (state.z, state.diverging)

    return jax.lax.scan(run_transition, state, length=_CHUNK_STEPS)
