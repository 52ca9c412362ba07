"""One search for the best partition into each number of clusters.

All cluster counts share one program, in which unused components have weight 0. Splitting finds
small clusters, but stalls where no single split helps, as with clusters at a polytope's vertices.
Deleting from many clusters finds those. So every search runs forward by splitting, and some then
run backward from the limit and forward again. A block's chains step together, under masks.
"""

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from clustglmm_jax.inference import mode_search, proposals
from clustglmm_jax.inference.blocks import Block, Mask
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.mode_search import ModeSummary, Solution
from clustglmm_jax.posterior.convergence import MIN_CLUSTER_SIZE

ClusterCounts = Int[np.ndarray, "*block"]

_SMALL_CLUSTER_PENALTY = 6.0  # in log evidence
_LOOKAHEAD = 3  # how many clusters are added beyond the number with the best ICL
# Each proposal, with its `Request.count`.
_SPLITS = (
    (proposals.split_at_gap, 0),
    (proposals.split_at_gap, 1),
    (proposals.split_off_outliers, 0),
    (proposals.split_by_k_means, 2),
)


class SolutionTable:
    """The best solution of each chain for each number of clusters. Entry k has k + 1 clusters."""

    def __init__(self, block: Block, first: Solution) -> None:
        self._block, size = block, block.structure.component_count
        self.solutions = [first] * size
        self.has_solution: Bool[np.ndarray, "*block count"] = np.zeros((*block.shape, size), bool)
        self.ranks, self.log_evidence, self.icl = np.full((3, *block.shape, size), -np.inf)
        self.record_solution(first, block.fill(True, bool))

    def record_solution(self, solution: Solution, mask: Mask) -> ClusterCounts:
        """Store `solution` where `mask` holds and it ranks best. Return its cluster counts."""
        summary = jax.device_get(solution.summary)
        count, rank = summary.is_filled.sum(-1), rank_summary(summary)
        is_better = mask[..., None] & (count[..., None] == np.arange(len(self.solutions)) + 1)
        is_better &= ~self.has_solution | (rank[..., None] > self.ranks)
        for index, old in enumerate(self.solutions):
            self.solutions[index] = self._block.where(is_better[..., index], solution, old)
        self.has_solution |= is_better
        values = rank, summary.log_evidence, summary.log_evidence - summary.label_entropy
        for table, value in zip((self.ranks, self.log_evidence, self.icl), values, strict=True):
            np.copyto(table, value[..., None], where=is_better)
        return count

    def get_chain(self, count: ClusterCounts, mask: Mask) -> Chain:
        """Return the chain with `count` clusters; outside `mask`, any chain."""
        first, *others = np.unique(count[mask])
        chain = self.solutions[first - 1].chain
        for other in others:
            chain = self._block.where(count == other, self.solutions[other - 1].chain, chain)
        return chain


def search_path(
    block: Block, initial_chain: Chain, is_backward: Mask, max_count: ClusterCounts
) -> tuple[list[Solution], Bool[np.ndarray, "*block count"]]:
    """Return the solutions of a `SolutionTable` up to `max_count` clusters, and which exist.

    In `initial_chain` only component 0 has weight. `is_backward` enables the backward pass.
    """
    chain = mode_search.run_burn_in(block, mode_search.fit_one_cluster(block, initial_chain), 6)
    table = SolutionTable(block, one_cluster := mode_search.evaluate_mode(block, chain))
    _add_clusters(block, table, block.fill(1), max_count, block.fill(True, bool))

    is_backward = is_backward & (max_count > 1)
    if is_backward.any() and not block.control.is_overdue():
        chain = mode_search.partition_randomly(
            block, one_cluster.chain, max_count, deactivates_empty=True
        )
        is_active, request = is_backward, mode_search.create_request(block, True)
        while True:
            solution = mode_search.evaluate_mode(block, chain)
            is_active = is_active & (table.record_solution(solution, is_active) > 1)
            if not is_active.any() or block.control.is_overdue():
                break
            source = mode_search.create_trial(block, solution.chain)
            chain = mode_search.apply_proposal(block, proposals.delete_component, source, request)
            chain = mode_search.run_burn_in(block, mode_search.hold_labels(block, chain, 2), 3)
        _add_clusters(block, table, table.log_evidence.argmax(-1) + 1, max_count, is_backward)
    return table.solutions, table.has_solution


def rank_summary(summary: ModeSummary) -> Float[np.ndarray, "*block"]:
    """Return the key by which solutions with one number of clusters are compared."""
    return _penalize_small_cluster(summary.log_evidence, summary.member_counts, summary.is_filled)


def _penalize_small_cluster(
    log_evidence: Float[np.ndarray, "*block"], sizes: np.ndarray, is_filled: np.ndarray
) -> Float[np.ndarray, "*block"]:
    """Without evidence for any split, a nearly empty cluster costs least, but is useless."""
    return log_evidence - _SMALL_CLUSTER_PENALTY * (is_filled & (sizes < MIN_CLUSTER_SIZE)).any(-1)


def _add_clusters(
    block: Block,
    table: SolutionTable,
    count: ClusterCounts,
    max_count: ClusterCounts,
    is_active: Mask,
) -> None:
    """Split the solution with `count` clusters, and repeat while the evidence rises."""
    while True:
        is_active = is_active & (
            count < np.minimum(max_count, table.icl.argmax(-1) + 1 + _LOOKAHEAD)
        )
        if not is_active.any() or block.control.is_overdue():
            return
        chain = _apply_best_split(block, table.get_chain(count, is_active), is_active)
        table.record_solution(
            mode_search.evaluate_mode(block, mode_search.run_burn_in(block, chain, 4)), is_active
        )
        count = count + is_active
        has_decreased = _get_entry(count, table.log_evidence) < _get_entry(
            count - 1, table.log_evidence
        )
        is_active = (
            is_active & _get_entry(count, table.has_solution) & ~((count > 2) & has_decreased)
        )


def _apply_best_split(block: Block, chain: Chain, mask: Mask) -> Chain:
    """Try each of `_SPLITS`, and return the best trial among those with the most clusters."""
    source = mode_search.create_trial(block, chain)
    sizes = jax.device_get(source.statistics.sizes)
    best_count, best_rank = block.fill(-1), block.fill(-np.inf, float)
    for proposal, count in _SPLITS:
        is_possible = mask & (
            (proposal is not proposals.split_at_gap) | ((sizes > 2).sum(-1) > count)
        )
        if not is_possible.any():
            continue
        request = mode_search.create_request(block, True, child=sizes.argmin(-1), count=count)
        trial, log_evidence = mode_search.run_trial(
            block, mode_search.apply_proposal(block, proposal, source, request)
        )
        new_sizes = jax.device_get(trial.statistics.sizes)
        new_count = np.count_nonzero(new_sizes, axis=-1)
        rank = _penalize_small_cluster(log_evidence, new_sizes, new_sizes > 0)
        is_better = is_possible & (
            (new_count > best_count) | (new_count == best_count) & (rank > best_rank)
        )
        chain = block.where(is_better, trial.chain, chain)
        best_count = np.where(is_better, new_count, best_count)
        best_rank = np.where(is_better, rank, best_rank)
    return chain


def _get_entry(count: ClusterCounts, table: np.ndarray) -> np.ndarray:
    return np.take_along_axis(table, np.asarray(count - 1)[..., None], -1)[..., 0]
