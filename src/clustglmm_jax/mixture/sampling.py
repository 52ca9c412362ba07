"""Sample until each run converges, or for the requested number of draws."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from clustglmm_jax._threads import map_in_threads
from clustglmm_jax._validation import MAX_BYTES
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference import initialization
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.initialization import Starts, TunedRun
from clustglmm_jax.inference.mcmc import SamplingInterrupted, extend_runs, get_signature
from clustglmm_jax.inference.run import Run, Settings, count_bytes_per_draw
from clustglmm_jax.inference.runner import Executor
from clustglmm_jax.posterior.identified import IdentifiedPosterior

INITIAL_DRAW_COUNT = 500
MAX_DRAW_COUNT = 32_000
_MAX_DOUBTFUL_DRAW_COUNT = 4_000
_MAX_RETAINED_DRAW_COUNT = 1_200
_MIN_RESTART_DRAW_COUNTS = (500, 2_000)  # before the first and the second restart
_SLOW_DRAW_COUNT = 3_000  # a run that would need fewer costs less than a restart
_MIN_RESTART_ENTROPY, _OVERLAP_ENTROPY = 0.5, 0.8
_RESTART_TIME_FRACTION = 0.25


class _Continuation(NamedTuple):
    """A run and its next length or, if `always_collapse` is not None, a restart."""

    run: Run
    draw_count: int
    always_collapse: bool | None = None


def sample_datasets(
    executor: Executor,
    datasets: Mapping[Hashable, PreparedDataset],
    settings: Settings,
    starts: Mapping[Hashable, Starts],
    draws: int | None,
    on_finish: Callable[[Hashable, IdentifiedPosterior], object],
) -> None:
    """Fit each data set of `starts`, and pass its posterior to `on_finish` when it completes.

    Without `draws`, a run is extended while that aids convergence. Completed runs leave the batch.
    """
    start_runs = partial(initialization.start_runs, settings=settings)
    runs = _complete_warm_up(executor, executor.map_groups(start_runs, starts))
    requests = {key: (run, draws or INITIAL_DRAW_COUNT) for key, run in runs.items()}
    restart_thresholds = {
        key: list(
            _MIN_RESTART_DRAW_COUNTS[: (not starts[key].is_given) * (2 - datasets[key].sparse)]
        )
        for key in runs
    }
    # A restart discards the draws, so it must leave the time to replace them.
    restart_control = executor.control.limit_time(_RESTART_TIME_FRACTION)

    def assess_run(key: Hashable, run: Run) -> _Continuation | None:
        identified = IdentifiedPosterior.identify_clusters(datasets[key], run)
        plan = None if draws else _plan_extension(identified, settings.thin)
        if plan and not executor.control.is_overdue():
            restart = _plan_restart(identified, settings, restart_thresholds[key], restart_control)
            return restart or _Continuation(*plan)
        if plan:
            identified = replace(
                identified, run=run._replace(info=run.info._replace(timed_out=True))
            )
        on_finish(key, identified)
        return None

    while requests:
        runs = extend_to_draw_counts(executor, requests)
        try:
            tasks = [partial(assess_run, *item) for item in runs.items()]
            plans = dict(zip(runs, map_in_threads(executor.try_task, tasks, runs), strict=True))
            requests = {k: x[:2] for k, x in plans.items() if x and x.always_collapse is None}
            restarts = {
                k: (x.run, x.always_collapse) for k, x in plans.items() if x and k not in requests
            }
            restart_runs = partial(initialization.restart_runs, thin=settings.thin)
            tuned = executor.map_groups(restart_runs, restarts, lambda item: get_signature(item[0]))
            requests |= {
                k: (run, INITIAL_DRAW_COUNT)
                for k, run in _complete_warm_up(executor, tuned).items()
            }
        except KeyboardInterrupt:
            raise SamplingInterrupted(next(iter(runs.values()))) from None


def sample_dataset(
    executor: Executor,
    dataset: PreparedDataset,
    settings: Settings,
    starts: Starts,
    draws: int | None,
) -> IdentifiedPosterior:
    """Fit a single data set with an `executor` from `create_executor`."""
    results: dict[Hashable, IdentifiedPosterior] = {}
    sample_datasets(executor, {None: dataset}, settings, {None: starts}, draws, results.__setitem__)
    return results[None]


def extend_to_draw_counts(
    executor: Executor, requests: Mapping[Hashable, tuple[Run, int]]
) -> dict[Hashable, Run]:
    """Sample until each run has its number of draws."""
    sweep_count = max((count - x.draw_count) * x.settings.thin for x, count in requests.values())
    return executor.map_groups(extend_runs, requests, lambda x: get_signature(x[0]), sweep_count)


def _complete_warm_up(
    executor: Executor, tuned: Mapping[Hashable, TunedRun]
) -> dict[Hashable, Run]:
    pending = {key: item for key, item in tuned.items() if item.needs_warm_up}
    return {key: item.run for key, item in tuned.items() if key not in pending} | (
        executor.map_groups(initialization.repeat_warm_up, pending, lambda x: get_signature(x.run))
    )


def _plan_restart(
    identified: IdentifiedPosterior, settings: Settings, thresholds: list[int], control: RunControl
) -> _Continuation | None:
    """Restart if clusters that are distinct enough to converge are far from doing so.

    `thresholds` has the minimum draw count, at the user's `thin`, for each remaining restart.
    """
    run, (_, growth, is_doubtful) = identified.run, identified.convergence_report
    entropy = identified.partition.entropy
    draw_count = run.draw_count * run.settings.thin // settings.thin
    is_slow = is_doubtful or (growth > 2 and growth * draw_count > _SLOW_DRAW_COUNT)
    is_distinct = identified.selection.cluster_count > 1 and entropy > _MIN_RESTART_ENTROPY
    if (
        not (thresholds and draw_count >= thresholds[0] and is_slow and is_distinct)
        or control.is_overdue()
    ):
        return None
    del thresholds[0]
    # In a sparse mixture the collapsed move is worth compiling only under overlap.
    return _Continuation(
        run, INITIAL_DRAW_COUNT, bool(not identified.dataset.sparse or entropy < _OVERLAP_ENTROPY)
    )


def _plan_extension(identified: IdentifiedPosterior, thin: int) -> tuple[Run, int] | None:
    """Return the run to continue and its next length, or None if it should stop.

    A run that must be long has correlated draws, so thinning it loses little precision. That keeps
    memory, files and the cost of every later call from growing with it.
    """
    run, (_, growth, is_doubtful) = identified.run, identified.convergence_report
    max_draw_count = (
        (_MAX_DOUBTFUL_DRAW_COUNT if is_doubtful else MAX_DRAW_COUNT) * thin // run.settings.thin
    )
    if growth <= 1 or max_draw_count < 1.1 * run.draw_count:
        return None
    length = min(run.draw_count * min(max(growth, 1.25), 3), max_draw_count)
    retained_fraction = identified.selection.draws.shape[1] / run.draw_count
    max_retained_count = min(
        _MAX_RETAINED_DRAW_COUNT / max(retained_fraction, 0.25),
        MAX_BYTES / count_bytes_per_draw(identified.dataset.layout.data, run.settings),
    )
    thinning = 1 if length <= max_retained_count else 2 if length <= 2 * max_retained_count else 4
    # A multiple of 20, so that a later thinning by 4 divides it.
    return run.apply_thinning(thinning), 20 * math.ceil(length / thinning / 20)
