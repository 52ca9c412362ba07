"""Run the model searches for a batch of data sets, and collect their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from clustglmm_jax._arrays import unstack_tree
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.blocks import Block, Mask
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.initial_state import initialize_chain
from clustglmm_jax.inference.initialization import compile_programs, replace_keys
from clustglmm_jax.inference.mode_search import Labels, ModeSummary, Solution
from clustglmm_jax.inference.runner import Distributed, Runner
from clustglmm_jax.inference.target import Target
from clustglmm_jax.mixture.selection import bimodality, pruning
from clustglmm_jax.mixture.selection.criterion import Candidate, tabulate_candidates
from clustglmm_jax.mixture.selection.extensions import OutcomeExtension
from clustglmm_jax.mixture.selection.path import rank_summary, search_path
from clustglmm_jax.posterior.convergence import MIN_CLUSTER_SIZE

MAX_CLUSTERS = 10
SEARCH_COUNT, _BACKWARD_SEARCH_COUNT = 4, 2
# The choice is a function of the model and the data alone, so a fit's seed cannot decide it.
SEARCH_SEED = 0
_REPLICATION_TOLERANCE = 5.0  # in log evidence
_MIN_CERTAIN_ENTROPY = 0.85
_SEARCH_TIME_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class ModelChoice:
    """The selected model, and the candidates that were compared."""

    table: pd.DataFrame  # see `Fit.selection`
    sizes: tuple[tuple[int, ...], ...]  # of the clusters in each row
    extensions: tuple[OutcomeExtension, ...]  # by outcome
    has_varying_sigma: bool
    isolated_subjects: tuple[int, ...]  # indices in undersized clusters of the best-scoring row
    timed_out: bool

    @property
    def cluster_count(self) -> int:
        return int(self.table["chosen"].idxmax())

    def to_dict(self) -> dict[str, Any]:
        """Return the choice in the format of a saved file's header."""
        return {
            "sizes": self.sizes,
            "extensions": [list(extension) for extension in self.extensions],
            "varies_sigma": self.has_varying_sigma,
            "isolated_subjects": self.isolated_subjects,
            "timed_out": self.timed_out,
            "table": self.table.reset_index().to_dict("list"),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            pd.DataFrame(values["table"]).set_index("clusters"),
            tuple(map(tuple, values["sizes"])),
            tuple(
                OutcomeExtension(tuple(slopes), *options)
                for slopes, *options in values["extensions"]
            ),
            values["varies_sigma"],
            tuple(values["isolated_subjects"]),
            values["timed_out"],
        )


class _RankedSolution(NamedTuple):
    index: int  # type: ignore[assignment]  # for `Runner.take` from the solutions of all searches
    summary: ModeSummary


_Ranking = list[_RankedSolution]  # the solutions with one number of clusters, best first


def choose_models(
    runner: Runner,
    datasets: Sequence[PreparedDataset],
    extensions: Sequence[Sequence[OutcomeExtension]],
    *,
    may_vary_sigma: bool,
) -> list[tuple[ModelChoice, Labels]]:
    """Choose within each of the runner's `datasets`, which has all of its `extensions`.

    Also returns each best partition.
    """
    solutions, rankings, timed_out = _run_searches(runner)
    candidates = _summarize_rankings(runner, solutions, rankings)
    tables = list(map(tabulate_candidates, candidates))
    pairs = [
        [
            dataset_rankings[table["chosen"].argmax()][0],
            dataset_rankings[table["criterion"].argmin()][0],
        ]
        for dataset_rankings, table in zip(rankings, tables, strict=True)
    ]
    chosen = runner.take(solutions, [np.full(SEARCH_COUNT, pair[0].index) for pair in pairs])
    chains = replace_keys(runner, [solution.chain for solution in chosen], SEARCH_SEED, 1)
    gains = pruning.measure_gains(runner, datasets, chains, extensions)
    pair_solutions = runner.take(
        solutions, [np.resize([x.index for x in pair], SEARCH_COUNT) for pair in pairs]
    )
    probabilities = runner.fetch([solution.probabilities for solution in pair_solutions])

    results = []
    for member, (table, pair) in enumerate(zip(tables, pairs, strict=True)):
        # Unless the labels are nearly certain, a cluster-specific σ would change them.
        entropy = table.loc[table["chosen"], "entropy"].item()
        is_certain = len(pair[0].summary.sizes) > 1 and entropy > _MIN_CERTAIN_ENTROPY
        pruned, has_varying_sigma = pruning.prune_extensions(
            datasets[member],
            extensions[member],
            gains[member],
            may_vary_sigma=may_vary_sigma and is_certain,
        )
        labels, best_labels = (
            values[entry.summary.is_filled].argmax(0)[: runner.targets[member].subject_count]
            for values, entry in zip(probabilities[member], pair, strict=False)
        )
        best_sizes = pair[1].summary.sizes
        is_isolated = (best_sizes[best_labels] < MIN_CLUSTER_SIZE) & (len(best_sizes) > 1)
        isolated = tuple(np.flatnonzero(is_isolated).tolist())
        sizes = tuple(tuple(candidate.sizes) for candidate in candidates[member])
        choice = ModelChoice(table, sizes, tuple(pruned), has_varying_sigma, isolated, timed_out)
        results.append((choice, labels))
    return results


def _run_searches(runner: Runner) -> tuple[list[Distributed], list[list[_Ranking]], bool]:
    """Return the solutions by number of clusters, their rankings, and whether it timed out."""
    initial_chains = runner.broadcast(list(map(_create_initial_chain, runner.targets)))
    compile_programs(runner, initial_chains[0], gibbs.run_sweeps)
    runner.control.bar.set_phase("choosing the model")
    search_runner = runner.limit_time(_SEARCH_TIME_FRACTION)
    subject_counts = [target.subject_count for target in runner.targets]
    max_counts = np.clip(np.array(subject_counts) // MIN_CLUSTER_SIZE, 1, MAX_CLUSTERS)
    paths = search_runner.map(
        search_path,
        replace_keys(runner, initial_chains, SEARCH_SEED, 0),
        runner.put([np.arange(SEARCH_COUNT) < _BACKWARD_SEARCH_COUNT] * len(max_counts)),
        runner.put([np.full(SEARCH_COUNT, count) for count in max_counts]),
    )
    timed_out, rankings = search_runner.control.is_overdue(), []
    for summaries, has_solution in runner.fetch(
        [([x.summary for x in path], has_solution) for path, has_solution in paths]
    ):
        entries = (
            [
                _RankedSolution(row * SEARCH_COUNT + chain, summary)
                for chain, summary in enumerate(unstack_tree(stacked))
                if has_solution[chain, row]
            ]
            for row, stacked in enumerate(summaries)
        )
        rankings.append([sorted(x, key=lambda x: -rank_summary(x.summary)) for x in entries if x])
    return (
        [list(row) for row in zip(*(path for path, _ in paths), strict=True)],
        rankings,
        timed_out,
    )


def _create_initial_chain(target: Target) -> Chain:
    """Return a chain in which only component 0 has any weight, and that has no collapsed move."""
    chain = initialize_chain(target.data, target.hyper, sparse=True)
    log_weights = np.where(np.arange(target.data.structure.component_count), -np.inf, 0.0)
    parameters = chain.state.parameters._replace(log_weights=log_weights)
    return chain._replace(state=chain.state._replace(parameters=parameters))


def _summarize_rankings(
    runner: Runner, solutions: Sequence[Distributed], rankings: Sequence[Sequence[_Ranking]]
) -> list[list[Candidate]]:
    """Bimodality is costly, so it is computed only for a partition that could be chosen."""
    eligible = [
        [
            best.index
            for best, *_ in dataset_rankings
            if best.summary.log_evidence > dataset_rankings[0][0].summary.log_evidence
            and best.summary.sizes.min() >= MIN_CLUSTER_SIZE
        ]
        for dataset_rankings in rankings
    ]
    pair_statistics: list[dict[int, np.ndarray]] = [{} for _ in rankings]
    for start in range(0, max(map(len, eligible)), SEARCH_COUNT):
        indices = [
            np.array(
                [*dataset_indices, *[-1] * (start + SEARCH_COUNT)][start : start + SEARCH_COUNT]
            )
            for dataset_indices in eligible
        ]
        selected = runner.take(solutions, [x.clip(0) for x in indices])
        results = runner.map(
            _compute_min_pair_statistics, selected, runner.put([x >= 0 for x in indices])
        )
        for statistics_by_index, dataset_indices, values in zip(
            pair_statistics, indices, runner.fetch(results), strict=True
        ):
            statistics_by_index.update(zip(dataset_indices.tolist(), values, strict=True))

    def create_candidate(
        ranking: _Ranking, statistics_by_index: Mapping[int, np.ndarray]
    ) -> Candidate:
        (index, best), *others = ranking
        threshold = best.log_evidence - _REPLICATION_TOLERANCE
        bimodality, resolution = map(float, statistics_by_index.get(index, (np.nan, np.nan)))
        return Candidate(
            sorted(best.sizes.tolist(), reverse=True),
            float(best.log_evidence),
            float(best.label_entropy),
            bimodality,
            resolution,
            any(other.summary.log_evidence > threshold for other in others),
        )

    return [
        [create_candidate(x, statistics_by_index) for x in dataset_rankings]
        for dataset_rankings, statistics_by_index in zip(rankings, pair_statistics, strict=True)
    ]


def _compute_min_pair_statistics(block: Block, solution: Solution, is_needed: Mask) -> np.ndarray:
    """Return the minimum bimodality and resolution over neighboring pairs, on the last axis."""
    if not is_needed.any():
        return np.full((*block.shape, 2), np.nan)
    arguments = solution.chain.tuning.surrogate, solution.mean, solution.probabilities
    statistics = jax.device_get(block.call(bimodality.compare_neighbors, *arguments))
    return np.stack([values.min(-1) for values in statistics], axis=-1)
