"""Start the chains in the modes that matter, and let them jump between those.

A mode is negligible only if its evidence says so. Comparable modes each get a chain, so that R-hat
sees them.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from scipy.optimize import linear_sum_assignment

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax._jax.linalg import compute_cholesky_factors, invert_cholesky_factors
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax.inference import splits
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.mode_search import Labels
from clustglmm_jax.inference.run import Run
from clustglmm_jax.inference.tuning import ModeApproximations
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Parameters, select_components, unconstrain
from clustglmm_jax.models.structure import Structure

Probabilities = Float[np.ndarray, "cluster subject"]

# A mode this far below the best holds under 1% of the posterior, even if the estimate is off by 3.
_NEGLIGIBLE_LOG_EVIDENCE = 8.0
_SMALL_VALUE_COUNT, _LARGE_VALUE_COUNT = 4_000, 30_000
_CONFLICT_DISTANCE = 0.9  # total variation between two label distributions of one subject
_REGION_COUNT, _REGION_DRAW_COUNT = 6, 2000


def get_start_counts(value_count: float, is_sparse: bool) -> tuple[int, int]:
    """Return the number of searches that always run, and the number if one of these fails.

    Many observed values make a search slow, and its result depend less on its start. A sparse
    mixture needs fewer searches, since each starts with spare clusters.
    """
    if value_count > _LARGE_VALUE_COUNT:
        return 4, 8
    counts = (8, 24) if value_count < _SMALL_VALUE_COUNT else (8, 16)
    return (counts[0] // 2, counts[1] // 2) if is_sparse else counts


def is_same_partition(first: Probabilities, second: Probabilities) -> bool:
    """Whether no subject is confidently in different clusters, under the best match of labels."""
    count = max(len(first), len(second))
    first, second = (np.pad(x, ((0, count - len(x)), (0, 0))) for x in (first, second))
    _, order = linear_sum_assignment(np.nan_to_num(first @ second.T), maximize=True)
    return bool((abs(first - second[order]).sum(0) / 2 < _CONFLICT_DISTANCE).all())


def rank_comparable(log_evidence: Float[np.ndarray, " solution"]) -> list[int]:
    """Return the indices of the solutions that are not negligible, by falling evidence."""
    ranking = np.argsort(-log_evidence, kind="stable")
    return ranking[log_evidence[ranking] >= log_evidence.max() - _NEGLIGIBLE_LOG_EVIDENCE].tolist()


def select_modes(
    log_evidence: Float[np.ndarray, " solution"],
    probabilities: Float[np.ndarray, "solution component subject"],
    chain_count: int,
) -> tuple[Int[np.ndarray, " chain"], list[int]]:
    """Return the index of a solution for each chain, and the result of `rank_comparable`.

    Distinct modes come first, by falling evidence. A solution is used twice only if too few remain.
    """
    comparable = rank_comparable(log_evidence)
    distinct: list[int] = []
    for k in comparable:
        if not any(is_same_partition(probabilities[j], probabilities[k]) for j in distinct):
            distinct.append(k)
    return np.resize(list(dict.fromkeys(distinct + comparable)), chain_count), comparable


def add_jumps(
    data: Data, run: Run, sources: Sequence[int], chains: Sequence[Chain], rng: np.random.Generator
) -> list[Chain]:
    """Give `chains` one labeling, and jumps between the regions that `run`'s `sources` visited."""
    stride, count = run.labels.stride, data.structure.component_count
    reference = np.asarray(chains[0].state.labels)[data.is_present]

    def align_labels(parameters: Parameters, labels: Labels) -> tuple[Parameters, np.ndarray]:
        table = np.bincount(reference * count + labels[data.is_present], minlength=count**2)
        _, order = linear_sum_assignment(table.reshape(count, count), maximize=True)
        return select_components(parameters, order), order

    snapshot_count, draws = run.labels.values.shape[1], []
    indices = select_evenly_spaced_indices(len(sources) * snapshot_count, _REGION_DRAW_COUNT)
    for flat_index in np.resize(indices, _REGION_DRAW_COUNT):
        source, snapshot = divmod(flat_index, snapshot_count)
        index = sources[source], (snapshot + 1) * stride - 1
        parameters = Parameters(*(x[index] for x in run.records.parameters))
        draws.append(align_labels(parameters, run.labels.values[sources[source], snapshot])[0])
    directions = rng.normal(size=(splits.START_COUNT, Coordinates(data.structure).size))
    with enable_float64():
        stacked = Parameters(*map(np.stack, zip(*draws, strict=True)))
        regions = jax.device_get(fit_mode_approximations(data.structure, stacked, directions))

    aligned = []
    for chain in chains:
        parameters, order = align_labels(chain.state.parameters, chain.state.labels)
        labels = np.argsort(order)[chain.state.labels].astype(np.int32)
        chain = chain._replace(state=chain.state._replace(parameters=parameters, labels=labels))
        # The basis belongs to the old labeling, so the move waits until warm-up has a new one.
        hmc = chain.tuning.hmc
        hmc = hmc._replace(basis=np.zeros_like(hmc.basis), step_count=np.int64(0), modes=regions)
        aligned.append(chain.replace_tuning(hmc=hmc, step_sizes=chain.tuning.step_sizes[:, order]))
    return aligned


def pack_draw(structure: Structure, draw: Parameters) -> Float[Array, " coordinate"]:
    """Return the unconstrained `Coordinates` of a draw that has cutpoints, not their log gaps."""
    coefficients = unconstrain(structure, draw.coefficients)
    return Coordinates(structure).pack(draw._replace(coefficients=coefficients))


def pack_draws(structure: Structure, draws: Parameters) -> Float[Array, "draw coordinate"]:
    return lax.map(partial(pack_draw, structure), draws)


@jax.jit
def fit_mode_approximations(
    structure: Structure, draws: Parameters, directions: Float[Array, "start coordinate"]
) -> ModeApproximations:
    """Split the draws into regions, always the most bimodal first, and fit a normal to each."""
    points = pack_draws(structure, draws).T
    regions = jnp.arange(_REGION_COUNT)[:, None]

    def split_region(new_region: Array, labels: Array) -> Array:
        find_split = partial(splits.find_bimodal_split, points, directions=directions)
        gains, is_moved = lax.map(find_split, labels == regions)
        # Gains grow with the number of features where a region has few draws.
        is_large = (labels == regions).sum(1) > 4 * len(points)
        best = jnp.argmax(jnp.where(is_large, jnp.nan_to_num(gains), -jnp.inf))
        return jnp.where(is_moved[best], new_region, labels)

    labels = lax.fori_loop(1, _REGION_COUNT, split_region, jnp.zeros(points.shape[1], int))
    is_member = regions == labels
    weights = is_member + 1e-100
    means = weights @ points.T / weights.sum(1, keepdims=True)
    residuals = (points - means[..., None]) * is_member[:, None]
    scatter = residuals @ residuals.mT
    # Each covariance shrinks to the pooled one, by as many draws as there are coordinates.
    pooled = scatter.sum(0) / points.shape[1]
    pooled += jnp.diag(1e-3 * jnp.diag(pooled) + 1e-20)
    covariances = (scatter + len(points) * pooled) / (is_member.sum(1) + len(points))[:, None, None]
    roots = compute_cholesky_factors(covariances)
    return ModeApproximations(means, roots, invert_cholesky_factors(covariances))
