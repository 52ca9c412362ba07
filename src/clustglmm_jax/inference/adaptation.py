"""Warm-up: average the surrogate, and adapt the step sizes and the HMC basis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax.inference.blocks import Block, Program
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import Trace, schedule_updates
from clustglmm_jax.inference.kernels import collapsed
from clustglmm_jax.inference.tuning import HMCParameters
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import PriorArrays

_ROUND_SWEEPS, _UPDATE_INTERVAL = 9, 3
_TARGET_ACCEPTANCE, _TARGET_HMC_ACCEPTANCE = 0.7, 0.8
_MAX_STEP_SIZE = 1.5  # beyond 1 a step overshoots the mode, which makes the chain mix faster
_TRAJECTORY_LENGTH, _MAX_LEAPFROG_STEPS = 3.2, 16
_CURVATURE_COUNT = 8


class LabelStatistics(NamedTuple):
    """Label statistics of one warm-up round."""

    changed_fraction: Float[AnyArray, ""]  # of the subjects
    filled_count: Int[AnyArray, ""]


class WarmupResult(NamedTuple):
    chain: Chain
    label_statistics: LabelStatistics  # by round, on a last axis, after the first fifth
    empty_trace: Trace


def warm_up(
    block: Block,
    chain: Chain,
    min_change: Float[np.ndarray, "*block"],
    *,
    program: Program,
    sweep_count: int,
) -> WarmupResult:
    """Take `sweep_count` sweeps of `program`, in rounds.

    If the chain has a basis for the collapsed move, that move starts once more than `min_change`
    of the subjects change their label in a round.
    """
    weights = 3 / (np.arange(sweep_count / _UPDATE_INTERVAL) + 4)
    weights = schedule_updates(weights, _UPDATE_INTERVAL)[:sweep_count]
    chain, trace = block.advance(program, block.copy(chain), weights[:0])
    curvature_sum, curvature_count = np.zeros(chain.tuning.hmc.basis.shape), block.fill(0)
    rounds = [LabelStatistics(block.fill(0, float), block.fill(0))]
    for start in range(0, sweep_count, _ROUND_SWEEPS):
        if start and block.control.is_overdue():
            break
        if curvature_sum.size and start > sweep_count / 5:
            is_due = np.mean([x.changed_fraction for x in rounds[-3:]], axis=0) > min_change
            is_due &= curvature_count < _CURVATURE_COUNT
            covered = collapsed.count_covered_components(block.structure, curvature_sum.shape[-1])
            if covered < block.structure.component_count:
                is_due &= rounds[-1].filled_count == covered
            if is_due.any():
                curvature = block.call(collapsed.compute_curvature, chain.tuning, chain.state)
                curvature = jax.device_get(curvature)
                curvature_sum[is_due] += np.nan_to_num(curvature[is_due], posinf=0, neginf=0)
                curvature_count = curvature_count + is_due
                chain = _update_basis(chain, curvature_sum, curvature_count * is_due)

        round_weights = weights[start : start + _ROUND_SWEEPS]
        chain, trace = block.advance(program, chain, round_weights)
        arguments = chain.tuning.step_sizes, chain.tuning.hmc, trace
        shared = np.int64(start), np.int64(len(round_weights))
        step_sizes, changes, statistics = block.call(_adapt_step_sizes, *arguments, shared=shared)
        hmc = chain.tuning.hmc._replace(**changes)
        chain = chain.replace_tuning(step_sizes=step_sizes, hmc=hmc)
        rounds.append(jax.device_get(statistics))
    axis = len(block.shape)
    return WarmupResult(
        chain,
        jax.tree.map(lambda *x: np.stack(x, -1), *rounds[len(rounds) // 5 :]),
        jax.tree.map(lambda x: np.zeros((*block.shape, 0, *x.shape[axis + 1 :]), x.dtype), trace),
    )


@jax.jit
def _adapt_step_sizes(
    data: Data,
    hyper: PriorArrays,
    step_sizes: Float[Array, "stage component"],
    hmc: HMCParameters,
    trace: Trace,
    start: Array,
    count: Array,
) -> tuple[Array, dict[str, Array], LabelStatistics]:
    """Adapt the step sizes to the acceptance rates in the first `count` sweeps of `trace`."""
    records, labels = trace.records, trace.latent.labels
    row_mask = (jnp.arange(len(labels)) < count).astype(float)

    def compute_factor(accepted: Array, target: float) -> Array:
        excess = jnp.tensordot(row_mask, jnp.nan_to_num(accepted - target), 1)
        return jnp.exp(excess / jnp.sqrt(start + 16))

    step_sizes *= compute_factor(records.stages_accepted, _TARGET_ACCEPTANCE)
    size = hmc.step_size * compute_factor(records.collapsed_accepted, _TARGET_HMC_ACCEPTANCE)
    size = jnp.minimum(size, 1)
    step_count = jnp.minimum(jnp.ceil(_TRAJECTORY_LENGTH / size), _MAX_LEAPFROG_STEPS).astype(int)
    changed_fraction = jnp.mean(labels[0] != labels[count - 1], dtype=float, where=data.is_present)
    return (
        jnp.clip(step_sizes, 1e-3, _MAX_STEP_SIZE),
        {"step_size": size, "step_count": step_count * hmc.basis.any()},
        LabelStatistics(changed_fraction, jnp.count_nonzero(records.sizes[count - 1])),
    )


def _update_basis(
    chain: Chain, curvature_sum: Float[np.ndarray, "*block x x"], count: Int[np.ndarray, "*block"]
) -> Chain:
    """Whiten the mean curvature where `count` suffices. Far tails can make it indefinite."""
    if not (is_ready := 2 * count >= _CURVATURE_COUNT).any():
        return chain
    mean = curvature_sum[is_ready] / count[is_ready][:, None, None]
    scales = (abs(np.diagonal(mean, axis1=1, axis2=2))[..., None] + 0.1) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh((mean + mean.mT) / 2 * scales * scales.mT)
    basis = jax.device_get(chain.tuning.hmc.basis).copy()
    basis[is_ready] = scales * eigenvectors / np.sqrt(abs(eigenvalues[:, None]) + 0.02)
    return chain.replace_tuning(hmc=chain.tuning.hmc._replace(basis=basis))
