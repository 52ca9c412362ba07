"""Find a good mode before sampling starts.

A Gibbs sampler changes the clusters one subject at a time, so with many subjects it takes very
long to empty a redundant component or to open a needed one. Each chain therefore starts from its
own random partition, and tries deleting and splitting clusters. It keeps a change that clearly
raises an estimate of the evidence, and leaves small differences to the sampler. None of this is
part of the Markov chain.

The search of a block goes in rounds. Every chain makes its own next proposal, all take the same
sweeps, and a mask accepts. The host reads only the clusters' sizes and the evidence.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax.inference import evidence, proposals
from clustglmm_jax.inference.blocks import Block, Mask, Program
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import MIN_SWEEPS_PER_CALL, StepInfo, schedule_updates
from clustglmm_jax.inference.proposals import AUTOMATIC, Request, SearchStatistics
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import (
    Draws,
    Parameters,
    PriorArrays,
    select_components,
    unconstrain,
)
from clustglmm_jax.models.state import State, build_membership

Labels = Int[np.ndarray, " subject"]
Start = Draws | Labels | None

PROPOSALS = (
    proposals.delete_component,
    proposals.split_at_gap,
    proposals.split_by_k_means,
    proposals.split_off_outliers,
)
_MARGIN = 2.0  # in log evidence
_UPDATE_WEIGHT = 0.7
_HOLD_SWEEPS, _TRIAL_SWEEPS, _SCORED_SWEEPS = 2, 14, 6
_RANDOM, _FROM_LABELS, _FROM_PARAMETERS = range(3)


class EncodedStart(NamedTuple):
    """A `Start` as arrays of one shape. The fields that its `kind` does not use are arbitrary."""

    kind: Int[AnyArray, ""]
    labels: Int[AnyArray, " subject"]
    parameters: Parameters


class ModeSummary(NamedTuple):
    """The few numbers by which modes are compared."""

    log_evidence: Float[AnyArray, ""]  # up to a constant of the data
    label_entropy: Float[AnyArray, ""]  # summed over subjects
    member_counts: Int[AnyArray, " component"]  # of subjects, by most probable component
    is_filled: Bool[AnyArray, " component"]

    @property
    def sizes(self) -> Int[np.ndarray, " cluster"]:
        return self.member_counts[self.is_filled]


class Solution(NamedTuple):
    """A chain in one mode, and that mode's mean and evidence."""

    chain: Chain
    mean: Parameters  # with cutpoints, not their log gaps
    probabilities: Float[AnyArray, "component subject"]
    summary: ModeSummary


class Trial(NamedTuple):
    chain: Chain
    statistics: SearchStatistics


def encode_start(data: Data, chain: Chain, start: Start) -> EncodedStart:
    labels, parameters = chain.state.labels, chain.state.parameters
    if start is None:
        return EncodedStart(_RANDOM, labels, parameters)
    if not isinstance(start, Draws):
        labels = np.pad(start, (0, len(labels) - len(start))).astype(labels.dtype)
        return EncodedStart(_FROM_LABELS, labels, parameters)
    spare_count = data.structure.component_count - len(start.weights)
    sources = np.arange(data.structure.component_count) % len(start.weights)
    with enable_float64():
        coefficients = np.asarray(unconstrain(data.structure, start.coefficients[sources]))

    def select_copies(values: AnyArray, template: AnyArray) -> AnyArray:
        return values[sources[: len(template)] % len(values)]

    parameters = parameters._replace(
        log_weights=np.log(np.pad(start.weights, (0, spare_count)).clip(1e-300)),
        coefficients=coefficients,
        precision=select_copies(start.precision, parameters.precision),
        random_precision=select_copies(start.random_precision, parameters.random_precision),
    )
    return EncodedStart(_FROM_PARAMETERS, labels, parameters)


def find_mode(block: Block, chain: Chain, start: EncodedStart, *, is_sparse: bool) -> Chain:
    """Take an initial one-cluster chain to a mode: near `start` if given, else the best found."""
    result = chain = fit_one_cluster(block, chain)
    if (is_random := start.kind == _RANDOM).any() and block.structure.component_count > 1:
        divided = partition_randomly(block, chain, block.structure.component_count)
        improved = _improve_mode(block, divided, is_random, is_sparse)
        result = block.where(is_random, improved, result)
    if (has_labels := start.kind == _FROM_LABELS).any():
        labeled = chain._replace(state=block.call(_apply_labels, chain.state, start.labels))
        result = block.where(has_labels, run_burn_in(block, labeled, 6, hold=True), result)
    if (has_parameters := start.kind == _FROM_PARAMETERS).any():
        state = block.call(_apply_parameters, chain, start.parameters)
        fitted = run_burn_in(block, chain._replace(state=state), 2, hold=True)
        result = block.where(has_parameters, fitted, result)
    return result.replace_tuning(accept_if_improved=block.fill(False, bool))


def fit_one_cluster(block: Block, chain: Chain) -> Chain:
    return block.run(chain, schedule_updates([1, *[_UPDATE_WEIGHT] * 5], 2), hold_count=12)[0]


def partition_randomly(
    block: Block, chain: Chain, count: ArrayLike, *, deactivates_empty: bool = False
) -> Chain:
    """Divide component 0, which holds all subjects, into `count` clusters, and fit them."""
    request = create_request(block, deactivates_empty, parent=0, child=1, count=count)
    chain = apply_proposal(block, proposals.split_by_k_means, create_trial(block, chain), request)
    return run_burn_in(block, run_burn_in(block, chain, 3, hold=True), 12)


def run_burn_in(block: Block, chain: Chain, round_count: int, *, hold: bool = False) -> Chain:
    """Run `round_count` groups of sweeps, and update the surrogate before each group."""
    weights = schedule_updates([_UPDATE_WEIGHT] * round_count, 2 if hold else 4)
    weights[0] = (
        0 if hold else _UPDATE_WEIGHT
    )  # held labels are new, and the state is far from a mode
    return block.run(chain, weights, hold_count=hold * len(weights))[0]


def hold_labels(block: Block, chain: Chain, sweep_count: int) -> Chain:
    """Let the parameters adapt to new labels, under the same surrogate."""
    return block.run(chain, schedule_updates([0], sweep_count), hold_count=sweep_count)[0]


def create_trial(block: Block, chain: Chain) -> Trial:
    return Trial(chain, block.call(proposals.compute_statistics, chain))


def create_request(
    block: Block,
    deactivates_empty: bool,
    *,
    parent: ArrayLike = AUTOMATIC,
    child: ArrayLike = 0,
    count: ArrayLike = 0,
    index: ArrayLike = 0,
) -> Request:
    options = map(block.fill, (parent, child, count, index))
    return Request(*options, deactivates_empty=block.fill(deactivates_empty, bool))  # type: ignore[misc]


def apply_proposal(block: Block, proposal: Program, source: Trial, request: Request) -> Chain:
    return source.chain._replace(state=block.call(proposal, *source, request))


def run_trial(
    block: Block, chain: Chain, is_baseline: ArrayLike = False
) -> tuple[Trial, Float[np.ndarray, "*block"]]:
    """Run sweeps from a proposal, and estimate the log evidence.

    Proposals share a surrogate, and so its error. Only a chain that `is_baseline` updates it.
    """
    updates = np.full((2, _TRIAL_SWEEPS), np.nan)
    updates[0, 0], updates[1, [0, 4]] = 0, _UPDATE_WEIGHT
    is_baseline = block.fill(is_baseline)
    chain, (records, _) = block.run(chain, updates[is_baseline], _HOLD_SWEEPS * (1 - is_baseline))
    trial = create_trial(block, chain)
    sizes, penalty = jax.device_get((trial.statistics.sizes, trial.statistics.complexity_penalty))
    fits = jax.device_get(records.approximate_log_likelihood)[..., :_TRIAL_SWEEPS][
        ..., -_SCORED_SWEEPS:
    ]
    # The log-likelihood of a draw is below the mode's by a half for each parameter.
    parameter_count = np.count_nonzero(sizes, axis=-1) * block.structure.cluster_coefficient_count
    with np.errstate(all="ignore"):  # a chain that overflowed loses every comparison
        return trial, fits.mean(-1) + parameter_count / 2 - penalty


def evaluate_mode(block: Block, chain: Chain) -> Solution:
    """Estimate the evidence of the chain's mode, comparably between chains."""
    chain, (records, _) = block.run(chain, np.full(MIN_SWEEPS_PER_CALL, np.nan))
    mean = block.call(_average_records, records)
    marginal = block.call(evidence.compute_marginal_likelihood, mean)
    penalty = create_trial(block, chain).statistics.complexity_penalty
    summary = block.call(_summarize_mode, marginal, mean.log_weights, penalty)
    return Solution(chain, mean, marginal.probabilities, summary)


def _improve_mode(block: Block, chain: Chain, is_active: Mask, is_sparse: bool) -> Chain:
    """Keep proposals until none helps. An accepted one is run again as the next baseline."""
    best, log_evidence = run_trial(block, chain, is_baseline=True)
    index, accepted_count, is_baseline = block.fill(0), block.fill(0), block.fill(False, bool)
    while True:
        sizes = jax.device_get(best.statistics.sizes)
        may_propose = index < sum(_count_proposals(sizes, is_sparse))
        is_active = is_active & (is_baseline | may_propose & (accepted_count < 3 * sizes.shape[-1]))
        if not is_active.any() or block.control.is_overdue():
            return best.chain
        is_proposing = is_active & ~is_baseline
        candidate = _propose_next(block, best, index, is_proposing, is_sparse)
        trial, new_evidence = run_trial(block, candidate, is_baseline)
        # The sampler empties a small cluster more easily than it opens one.
        before, after = ((x > 2).sum(-1) for x in (sizes, jax.device_get(trial.statistics.sizes)))
        threshold = log_evidence + np.where(after > before, 0, _MARGIN)
        is_accepted = is_proposing & (new_evidence > threshold)
        is_replaced = is_accepted | is_baseline
        best = block.where(is_replaced, trial, best)
        log_evidence = np.where(is_replaced, new_evidence, log_evidence)
        index = np.where(is_replaced, 0, index + 1)
        accepted_count, is_baseline = accepted_count + is_accepted, is_accepted


def _count_proposals(sizes: Int[np.ndarray, "*block component"], is_sparse: bool) -> tuple:
    """Return the numbers of proposals that delete a cluster, and that open one.

    Where the number of clusters is given, each deletion is tried with two splits that replace it.
    """
    filled_count, has_empty = np.count_nonzero(sizes, axis=-1), (sizes == 0).any(-1)
    per_cluster = 1 if is_sparse else 2 * ~has_empty
    return (filled_count > 1) * filled_count * per_cluster, has_empty * (filled_count + 2)


def _propose_next(block: Block, best: Trial, index: AnyArray, mask: Mask, is_sparse: bool) -> Chain:
    """Make proposal number `index` in the chains of `mask`, and leave the others as they are.

    The order is: deletions, from the smallest cluster; a split at a gap; k-means, from the largest
    cluster; and outliers.
    """
    sizes = jax.device_get(best.statistics.sizes)
    order, component_count = np.argsort(sizes, kind="stable"), sizes.shape[-1]

    def get_component(rank: np.ndarray) -> np.ndarray:
        return np.take_along_axis(order, rank.clip(0, component_count - 1)[..., None], -1)[..., 0]

    empty_count, split_index = (sizes == 0).sum(-1), index - _count_proposals(sizes, is_sparse)[0]
    deleted = get_component(empty_count + index // (1 if is_sparse else 2))
    is_deleting, source = mask & (split_index < 0), best
    if is_deleting.any():
        request = create_request(block, False, parent=deleted)
        smaller = apply_proposal(block, proposals.delete_component, best, request)
        if is_sparse:
            source = best._replace(chain=block.where(is_deleting, smaller, best.chain))
        else:
            source = block.where(
                is_deleting, create_trial(block, hold_labels(block, smaller, 3)), best
            )

    is_replacing = is_deleting & (not is_sparse)
    is_gap = np.where(is_deleting, is_replacing & (index % 2 == 0), split_index == 0)
    is_outlier = split_index > component_count - empty_count
    is_k_means = ~is_gap & ~is_outlier & (is_replacing | ~is_deleting)
    request = create_request(
        block,
        False,
        parent=np.where(is_deleting, AUTOMATIC, get_component(component_count - split_index)),
        child=np.where(is_deleting, deleted, order[..., 0]),
        count=2 * is_k_means,
        index=index,
    )
    state = source.chain.state
    for proposal, is_selected in zip(PROPOSALS[1:], (is_gap, is_k_means, is_outlier), strict=True):
        if (is_selected := is_selected & mask).any():
            state = block.where(is_selected, block.call(proposal, *source, request), state)
    return source.chain._replace(state=state)


@jax.jit
def _apply_labels(data: Data, hyper: PriorArrays, state: State, labels: Array) -> State:
    """Start every component as a copy of component 0, which holds all subjects."""
    sources = np.zeros(data.structure.component_count, int)
    return State(select_components(state.parameters, sources), labels, *state[2:])


@jax.jit
def _apply_parameters(data: Data, hyper: PriorArrays, chain: Chain, given: Parameters) -> State:
    """Give each subject its most probable cluster under the parameters that a user can give."""
    names = "log_weights", "coefficients", "precision", "random_precision"
    parameters = chain.state.parameters._replace(**{name: getattr(given, name) for name in names})
    chain = chain._replace(state=chain.state._replace(parameters=parameters))
    labels = proposals.compute_statistics(data, hyper, chain).log_joint.argmax(0)
    return chain.state._replace(labels=labels.astype(jnp.int32))


@jax.jit
def _average_records(data: Data, hyper: PriorArrays, records: StepInfo) -> Parameters:
    records = jax.tree.map(lambda x: x[:MIN_SWEEPS_PER_CALL], records)
    return evidence.average_draws(data, records.parameters, records.sizes)


@jax.jit
def _summarize_mode(
    data: Data,
    hyper: PriorArrays,
    marginal: evidence.MarginalLikelihood,
    log_weights: Float[Array, " component"],
    complexity_penalty: Float[Array, ""],
) -> ModeSummary:
    log_evidence = marginal.log_likelihood - complexity_penalty
    return ModeSummary(
        jnp.where(jnp.isnan(log_evidence), -jnp.inf, log_evidence),
        entr(marginal.probabilities).sum(),
        build_membership(data, marginal.probabilities.argmax(0)).sum(1).astype(int),
        log_weights > -jnp.inf,
    )
