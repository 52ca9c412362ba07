"""From many searches, or from a run that mixes poorly, to chains that are ready to sample."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from clustglmm_jax._arrays import stack_trees, unstack_tree
from clustglmm_jax._threads import create_thread_pool
from clustglmm_jax.inference import gibbs, mode_search, modes
from clustglmm_jax.inference.adaptation import warm_up
from clustglmm_jax.inference.blocks import Block, Program
from clustglmm_jax.inference.chain import Chain, draw_keys
from clustglmm_jax.inference.initial_state import initialize_chain
from clustglmm_jax.inference.kernels import collapsed
from clustglmm_jax.inference.mcmc import get_program
from clustglmm_jax.inference.mode_search import Labels, Start
from clustglmm_jax.inference.run import Run, RunInfo, Settings, Snapshots
from clustglmm_jax.inference.runner import Distributed, Runner
from clustglmm_jax.models.structure import Structure

_TIME_FRACTION = 0.5  # of what remains, for the search and then again for warm-up
# The fraction of subjects that must change their label in a round of warm-up for the collapsed
# move to be worth its cost. In a sparse mixture that is a second warm-up and compilation.
_MIN_CHANGE, _MIN_SPARSE_CHANGE = 0.05, 0.08


class Starts(NamedTuple):
    """Where the chains of one data set begin."""

    by_chain: Sequence[Start]
    extra_labels: Labels | None = None  # for a search of the second set, if no chain has a start

    @property
    def is_given(self) -> bool:
        return any(start is not None for start in self.by_chain)


class TunedRun(NamedTuple):
    """A run with no draws. If `needs_warm_up`, its chains have changed since they were tuned."""

    run: Run
    needs_warm_up: bool = False
    always_collapse: bool = True


def start_runs(runner: Runner, starts: Sequence[Starts], settings: Settings) -> list[TunedRun]:
    """Find a mode for each chain and warm it up.

    Unless the user gave starts, the chains begin in the best modes of many searches.
    """
    targets, chain_count, is_sparse = runner.targets, settings.chains, runner.targets[0].is_sparse
    initial = [initialize_chain(target.data, target.hyper, sparse=is_sparse) for target in targets]
    initial_chains = runner.broadcast(initial)
    compile_programs(runner, initial_chains[0], get_program(settings.sampler))
    runner.control.bar.set_phase("finding clusters")
    searcher = runner.limit_time(_TIME_FRACTION)

    def run_searches(index: int) -> Distributed:
        encoded = []
        for target, chain, (by_chain, labels) in zip(targets, initial, starts, strict=True):
            if index == 1 and labels is not None:
                by_chain = [*by_chain[1:], labels]
            encode = partial(mode_search.encode_start, target.data, chain)
            encoded.append(stack_trees(list(map(encode, by_chain))))
        chains = replace_keys(runner, initial_chains, settings.seed, 0, index)
        find_mode = partial(mode_search.find_mode, is_sparse=is_sparse)
        return searcher.map(find_mode, chains, runner.put(encoded))

    chains, infos = run_searches(0), [RunInfo()] * len(targets)
    if targets[0].data.structure.component_count > 1 and not any(
        start.is_given for start in starts
    ):
        counts = [modes.get_start_counts(x.data.counts.sum(), is_sparse) for x in targets]
        min_counts = [[1 + (start.extra_labels is not None)] for start in starts]
        set_counts = np.maximum(-(-np.array(counts) // chain_count), min_counts)
        chains, infos = _select_modes(searcher, runner, chains, run_searches, *set_counts.T)
        chains = replace_keys(runner, chains, settings.seed, 1)
    return _warm_up(runner, chains, settings, infos, [_MIN_CHANGE] * len(targets))


def restart_runs(runner: Runner, requests: Sequence[tuple[Run, bool]], thin: int) -> list[TunedRun]:
    """Restart each run's chains from the modes of its draws, with the given `thin`.

    Chains in a negligible mode move to a better one. With a given number of clusters, all get
    jumps between the regions that any of them visited. Each request says whether the collapsed
    move, which those jumps need, should run however few labels change.
    """
    runner.control.bar.set_phase("comparing modes")
    chains = runner.put([stack_trees(run.chains) for run, _ in requests])
    results, by_member = [], runner.fetch(runner.map(mode_search.evaluate_mode, chains))
    for target, request, solutions in zip(runner.targets, requests, by_member, strict=True):
        run, always_collapse = request
        seed, data = (run.settings.seed, 2, int(run.chains[0].sweep_count)), target.data
        indices, comparable = modes.select_modes(
            solutions.summary.log_evidence, solutions.probabilities, len(run.chains)
        )
        evaluated, keys = unstack_tree(solutions.chain), draw_keys(len(indices), *seed)
        new = [evaluated[index]._replace(key=key) for index, key in zip(indices, keys, strict=True)]
        if not target.is_sparse:
            new = modes.add_jumps(data, run, comparable, new, np.random.default_rng([*seed, 1]))
        elif always_collapse:
            new = _add_basis(data.structure, new, np.count_nonzero(run.records.sizes, axis=2))
        negligible_count = run.info.negligible_count + len(indices) - len(comparable)
        info = RunInfo(max(run.info.start_count, len(indices)), negligible_count)
        run = run._replace(settings=run.settings._replace(thin=thin), chains=tuple(new), info=info)
        results.append(TunedRun(run, needs_warm_up=True, always_collapse=always_collapse))
    return results


def repeat_warm_up(runner: Runner, requests: Sequence[TunedRun]) -> list[Run]:
    """Tune the chains of runs again, and discard any draws."""
    runs = [request.run for request in requests]
    chains = runner.put([stack_trees(run.chains) for run in runs])
    min_changes = [-1.0 if request.always_collapse else _MIN_CHANGE for request in requests]
    infos = [run.info for run in runs]
    return [x.run for x in _warm_up(runner, chains, runs[0].settings, infos, min_changes, False)]


def replace_keys(runner: Runner, chains: Distributed, *seed: int) -> Distributed:
    """Give each chain a new random stream. All data sets have the same ones."""
    keys = runner.put([draw_keys(runner.chain_count, *seed)] * len(runner.targets))
    return [chain._replace(key=key) for chain, key in zip(chains, keys, strict=True)]


def compile_programs(runner: Runner, chain: Chain, program: Program) -> None:
    """Compile the large programs at once, since XLA uses about one core for each.

    Tracing holds the GIL, so the longest program is traced before anything else starts.
    """
    block = runner.blocks[0]
    runner.control.bar.set_phase("compiling")

    def compile_search() -> None:
        source = mode_search.create_trial(block, chain)
        request = mode_search.create_request(block, False)
        for proposal in mode_search.PROPOSALS:
            mode_search.apply_proposal(block, proposal, source, request)

    with create_thread_pool(4) as pool:
        block.lower(gibbs.run_sweeps, chain)
        programs: set[Program] = {gibbs.run_sweeps, program}
        jobs: list[Future] = [
            pool.submit(block.advance, x, block.copy(chain), np.zeros(0)) for x in programs
        ]
        if block.structure.component_count > 1:
            jobs.append(pool.submit(compile_search))
        if chain.tuning.hmc.basis.size:
            jobs.append(
                pool.submit(block.call, collapsed.compute_curvature, chain.tuning, chain.state)
            )
        for job in jobs:
            job.result()


def _select_modes(
    searcher: Runner,
    runner: Runner,
    first: Distributed,
    run_searches: Callable[[int], Distributed],
    min_counts: np.ndarray,
    max_counts: np.ndarray,
) -> tuple[Distributed, list[RunInfo]]:
    """Run more sets of searches, one for each chain, and return the chains in the best modes.

    Each data set uses its entry of `min_counts` sets, or of `max_counts` if one of those ends in a
    negligible mode. The evidence is estimated only where searches disagree.
    """
    sets, chain_count = [first], runner.chain_count
    solutions: list[Distributed] = []
    evidences: list[list[tuple]] = []

    def search_until(count: int) -> None:
        while len(sets) < count and not searcher.control.is_overdue():
            sets.append(run_searches(len(sets)))

    def evaluate_sets() -> None:
        for chains in sets[len(solutions) :]:
            solutions.append(new := runner.map(mode_search.evaluate_mode, chains))
            evidences.append(runner.fetch([(x.summary.log_evidence, x.probabilities) for x in new]))

    def join_sets(results: list[list], member: int) -> list[np.ndarray]:
        by_set = (result[member] for result in results[: counts[member]])
        return [np.concatenate(arrays) for arrays in zip(*by_set, strict=True)]

    search_until(min_counts.max())
    counts, disagreeing = min_counts.copy(), []
    if not runner.control.is_overdue():
        partitions = [runner.fetch(runner.map(_get_partition, chains)) for chains in sets]
        for member, target in enumerate(runner.targets):
            log_joint = join_sets(partitions, member)[0][..., : target.subject_count]
            reference, *others = softmax(log_joint, axis=1)
            if not all(modes.is_same_partition(reference, other) for other in others):
                disagreeing.append(member)
    if disagreeing:
        evaluate_sets()
        for member in disagreeing:
            log_evidence, _ = join_sets(evidences, member)
            if len(modes.rank_comparable(log_evidence)) < len(log_evidence):
                counts[member] = max_counts[member]
        search_until(counts.max())
        evaluate_sets()

    start_counts = (np.minimum(counts, len(sets)) * chain_count).tolist()
    indices, infos = [np.arange(chain_count)] * len(counts), list(map(RunInfo, start_counts))
    for member in disagreeing:
        log_evidence, probabilities = join_sets(evidences, member)
        selected, comparable = modes.select_modes(log_evidence, probabilities, chain_count)
        indices[member] = selected + chain_count
        infos[member] = RunInfo(start_counts[member], start_counts[member] - len(comparable))
    evaluated = ([solution.chain for solution in values] for values in solutions)
    return runner.take([first, *evaluated], indices) if disagreeing else first, infos


def _get_partition(block: Block, chain: Chain) -> tuple[np.ndarray]:
    """Return the log-density of each subject and filled component."""
    result = mode_search.create_trial(block, chain).statistics
    sizes, log_joint = jax.device_get((result.sizes, result.log_joint))
    return (np.where(sizes[..., None] > 0, log_joint.clip(-1e300), -np.inf),)


def _warm_up(
    runner: Runner,
    chains: Distributed,
    settings: Settings,
    infos: Sequence[RunInfo],
    min_changes: Sequence[float],
    may_add_basis: bool = True,
) -> list[TunedRun]:
    runner = runner.limit_time(_TIME_FRACTION)
    runner.control.bar.set_phase("warming up")
    function = partial(warm_up, program=get_program(settings.sampler), sweep_count=settings.warmup)
    thresholds = runner.put([np.full(settings.chains, value) for value in min_changes])
    results, by_member = [], runner.fetch(runner.map(function, chains, thresholds))
    for target, info, outputs in zip(runner.targets, infos, by_member, strict=True):
        stacked, mixing, trace = outputs
        tuned = updated = [jax.tree.map(np.copy, chain) for chain in unstack_tree(stacked)]
        is_eligible = may_add_basis and target.is_sparse
        if is_eligible and mixing.changed_fraction.mean() > _MIN_SPARSE_CHANGE:
            updated = _add_basis(target.data.structure, tuned, mixing.filled_count)
        labels, effects = (Snapshots(values, 1) for values in trace.latent)
        run = Run(settings, tuple(updated), trace.records, labels, effects, info)
        results.append(TunedRun(run, needs_warm_up=updated is not tuned))
    return results


def _add_basis(structure: Structure, chains: list[Chain], filled_counts: np.ndarray) -> list[Chain]:
    """Prepare a sparse mixture's collapsed move for the most frequent number of clusters."""
    if (count := statistics.mode(filled_counts.ravel().tolist())) < 2:
        return chains
    size = collapsed.count_coordinates(structure, count)
    basis, zero = np.zeros((size, size)), np.int64(0)
    return [
        x.replace_tuning(hmc=x.tuning.hmc._replace(basis=basis, step_count=zero)) for x in chains
    ]
