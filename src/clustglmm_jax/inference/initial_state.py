"""A chain's first position: a least-squares fit of one cluster."""

import numpy as np
from jaxtyping import Float

from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import get_stage_names
from clustglmm_jax.inference.tuning import HMCParameters, Surrogate, Tuning
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.likelihood import Data, Evaluation
from clustglmm_jax.models.parameters import Parameters, PriorArrays
from clustglmm_jax.models.state import State


def initialize_chain(data: Data, hyper: PriorArrays, *, sparse: bool) -> Chain:
    """Return a one-cluster chain, by least squares on each family's estimated predictors."""
    structure, n = data.structure, data.counts.shape[1]
    component_count, d = structure.component_count, structure.effect_count
    coefficients, effects = _fit_least_squares(data)
    parameters = Parameters(
        np.full(component_count, -np.log(component_count)),
        np.asarray(hyper.e0_shape / hyper.e0_rate),
        np.tile(coefficients + hyper.coefficient_mean, (component_count, 1)),
        np.ones((structure.count_copies("sigma"), len(structure.outcomes))),
        np.ones(len(structure.outcomes)),
        np.tile(np.eye(d), (structure.count_copies("covariance"), 1, 1)),
        np.tile(np.eye(d), (structure.count_copies("covariance_scale"), 1, 1)),
    )
    by_outcome, by_position = np.zeros(data.counts.shape), np.zeros((structure.size, n))
    state = State(parameters, np.zeros(n, np.int32), effects, Evaluation(by_outcome, by_position))
    surrogate = Surrogate(
        by_outcome,
        by_position,
        np.zeros((structure.pairs.shape[1], n)),
        by_position,
        np.ones((structure.coefficient_count, n)),
    )
    step_sizes = np.ones((len(get_stage_names(structure)), component_count))
    basis_size = 0 if sparse or component_count == 1 else Coordinates(structure).size
    hmc = HMCParameters(np.zeros((basis_size, basis_size)), np.float64(0.4), np.int64(0))
    tuning = Tuning(surrogate, step_sizes, np.True_, np.False_, hmc)
    return Chain(np.zeros(2, np.uint32), np.int64(0), state, tuning)


def _fit_least_squares(
    data: Data,
) -> tuple[Float[np.ndarray, " p"], Float[np.ndarray, "d subject"]]:
    """Newton's method overshoots a large count from below, so counts must start near the data."""
    structure, n = data.structure, data.counts.shape[1]
    coefficients, effects = (
        np.zeros(structure.coefficient_count),
        np.zeros((structure.effect_count, n)),
    )
    subjects = np.append(np.arange(n), data.chunk_subject_indices)
    for stack, rows in zip(structure.stacks, data.stacks, strict=True):
        for k, outcome in enumerate(stack.outcomes):
            slots, is_observed = structure.outcomes[outcome], rows.weight[k] > 0
            estimates = stack.family.estimate_predictors(rows.response[k][is_observed])
            if estimates is None:
                continue
            residuals = estimates - rows.offset[0, k][is_observed]
            fixed, random = np.split(
                rows.design[: len(slots.columns), 0, k][:, is_observed], [len(slots.coefficients)]
            )
            solution = np.linalg.lstsq(fixed.T, residuals)[0]
            coefficients[list(slots.coefficients)] = solution
            columns = np.vstack([random, residuals - solution @ fixed])
            sums = np.zeros((n, len(random), len(columns)))
            products = random.T[:, :, None] * columns.T[:, None]
            np.add.at(sums, subjects[np.nonzero(is_observed)[1]], products)
            ridge = sums[..., :-1] + 0.01 * np.eye(len(random))
            positions = np.array(slots.effects, int) - structure.coefficient_count
            effects[positions] = np.linalg.solve(ridge, sums[..., -1:])[..., 0].T
    return coefficients, effects
