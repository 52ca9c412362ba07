"""Fit a mixture to many data sets, in jobs that share a compiled program."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax
import pandas as pd

from clustglmm_jax._jax import devices
from clustglmm_jax._jax.devices import Device
from clustglmm_jax._progress import show_progress
from clustglmm_jax._threads import WORKER_COUNT, map_in_threads
from clustglmm_jax.batch.batch import Batch
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.padding import DatasetGroup, pad_datasets
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.initialization import Starts
from clustglmm_jax.inference.run import Settings, check_run_size
from clustglmm_jax.inference.runner import Executor
from clustglmm_jax.mixture import sampling
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.mixture.selection.choice import SEARCH_COUNT
from clustglmm_jax.mixture.selection.plan import ChosenModel, SelectionPlan, run_plans
from clustglmm_jax.posterior.identified import IdentifiedPosterior

if TYPE_CHECKING:
    from clustglmm_jax.mixture.model import Model

_ACCELERATOR_JOBS = 2  # at once, so that the host's work for one overlaps the device's for another
_MIN_SPLIT_CHAINS = 512  # fewer leave an accelerator waiting for kernel launches
_CHAIN_COPIES, _DATA_COPIES = 24, 4  # that a search and a sweep hold at most


def fit_members(
    model: "Model",
    settings: Settings,
    draws: int | None,
    requested_devices: Sequence[Device] | None,
    batch: Batch,
    keys: list[Hashable],
) -> None:
    """Choose each data set's model if `model` leaves that open, and then fit them all."""
    plans: dict[Hashable, SelectionPlan] = {}
    chosen = {} if model.is_automatic else dict.fromkeys(keys, ChosenModel(model))

    def prepare_dataset(key: Hashable) -> PreparedDataset:
        member_model = chosen[key].model if key in chosen else model
        dataset = member_model.prepare_dataset(batch.datasets[key])
        check_run_size(dataset.layout.data, settings, draws or sampling.INITIAL_DRAW_COUNT)
        return dataset

    def create_plan(key: Hashable) -> PreparedDataset:
        plans[key] = SelectionPlan.create(model, prepare_dataset(key))
        return plans[key].dataset

    def choose_models(executor: Executor, group: DatasetGroup) -> None:
        chosen.update(executor.map_groups(run_plans, {k: plans.pop(k) for k in group}))

    def complete_member(key: Hashable, identified: IdentifiedPosterior) -> None:
        batch.complete_fit(key, lambda: Fit(chosen[key].model, identified, chosen[key].choice))

    def fit_group(executor: Executor, group: DatasetGroup) -> None:
        starts = {k: Starts([None] * settings.chains, chosen[k].labels) for k in group}
        sampling.sample_datasets(executor, group, settings, starts, draws, complete_member)

    # The count covers saved members too, so that a restarted batch keeps its device.
    frames = [x for x in batch.datasets.values() if isinstance(x, pd.DataFrame)]
    local_devices = model._select_devices(requested_devices, frames)
    if model.is_automatic:
        _run_jobs(batch, local_devices, keys, SEARCH_COUNT, create_plan, choose_models)
    remaining = [key for key in keys if key in chosen]
    _run_jobs(batch, local_devices, remaining, settings.chains, prepare_dataset, fit_group)


def _run_jobs(
    batch: Batch,
    available: Sequence[Device],
    keys: list[Hashable],
    chain_count: int,
    prepare_dataset: Callable[[Hashable], PreparedDataset],
    process_group: Callable[[Executor, DatasetGroup], None],
) -> None:
    """Prepare and pad each key's data set, and call `process_group` for each job."""
    results = {key: batch.call_or_record_error(partial(prepare_dataset, key), key) for key in keys}
    datasets = {key: dataset for key, dataset in results.items() if dataset}
    is_accelerator = devices.is_accelerator(available[0])
    jobs: list[tuple[DatasetGroup, int]] = []
    for group in pad_datasets(datasets):
        width = _select_accelerator_width(group, chain_count, available) if is_accelerator else 0
        size = width or 1
        members = list(group.items())
        jobs += [(dict(members[k : k + size]), width) for k in range(0, len(members), size)]

    def run_job(index: int, job: tuple[DatasetGroup, int]) -> None:
        group, width = job
        job_devices = available if width else [available[index % len(available)]]
        with show_progress(False) as bar:
            control = RunControl(bar, batch.stop_event)
            options = batch.call_or_record_error, batch.get_threads_per_member
            targets = {key: dataset.target for key, dataset in group.items()}
            executor = Executor(targets, chain_count, job_devices, width, control, *options)
            process_group(executor, group)

    worker_count = _ACCELERATOR_JOBS if is_accelerator else max(WORKER_COUNT, len(available))
    map_in_threads(run_job, range(len(jobs)), jobs, worker_count=worker_count)


def _select_accelerator_width(
    group: DatasetGroup, chain_count: int, available: Sequence[Device]
) -> int:
    """Return the number of data sets in a block: what free memory holds, in equal jobs."""
    data = next(iter(group.values())).layout.data
    structure, subject_count = data.structure, data.counts.shape[1]
    state_size = structure.pairs.shape[1] + 4 * structure.size + structure.component_count
    trace_size = gibbs.get_max_sweeps_per_call(data) * (structure.effect_count + 1)
    chain_bytes = 8 * subject_count * (_CHAIN_COPIES * state_size + trace_size)
    chain_bytes += _DATA_COPIES * sum(x.nbytes for x in jax.tree.leaves(data))
    free_bytes = min(map(devices.get_free_bytes, available)) // _ACCELERATOR_JOBS
    max_width = max(free_bytes // (chain_bytes * chain_count), 1) * len(available)
    is_split = len(group) * chain_count >= _MIN_SPLIT_CHAINS * len(available)
    job_count = max(-(-len(group) // max_width), _ACCELERATOR_JOBS if is_split else 1)
    return -(-len(group) // (job_count * len(available))) * len(available)
