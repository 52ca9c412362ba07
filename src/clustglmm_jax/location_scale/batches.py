"""Fit the location-scale model to many data sets, in blocks of subjects that share a shape."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax
import numpy as np

from clustglmm_jax._arrays import round_up_size
from clustglmm_jax._jax.devices import Device, select_local_devices
from clustglmm_jax.batch.batch import Batch
from clustglmm_jax.location_scale.blocks import select_block_size
from clustglmm_jax.location_scale.fit import LocationScaleFit
from clustglmm_jax.location_scale.observations import LocationScaleDesign
from clustglmm_jax.location_scale.progress import ProgressReporter

if TYPE_CHECKING:
    from clustglmm_jax.location_scale.model import LocationScale


def fit_members(
    model: "LocationScale",
    options: tuple[str, int, int],
    requested_devices: Sequence[Device] | None,
    batch: Batch,
    keys: list[Hashable],
) -> None:
    """Fit the data sets at `keys`, and record each result in `batch`."""
    attempts = {
        key: batch.call_or_record_error(partial(model._build_problem, batch.datasets[key]), key)
        for key in keys
    }
    problems = {key: result for key, result in attempts.items() if result}
    if not (subject_counts := [len(ids) for _, ids in problems.values()]):
        return
    block_size = select_block_size(np.median(subject_counts))
    small_size, large_size = _select_nuts_block_sizes(subject_counts)

    def fit_member(key: Hashable, device: Device) -> LocationScaleFit:
        problem, ids = problems[key]
        nuts_block_size = small_size if len(ids) <= small_size else large_size
        problem = problem._replace(block_size=block_size, nuts_block_size=nuts_block_size)
        with jax.default_device(device):
            return model._fit_problem(
                problem, ids, *options, ProgressReporter(False, batch.stop_event)
            )

    # Members run one by one, so the largest sets the size.
    # Without added terms, rows are read only once.
    value_count = max(
        len(problem.observations.y if problem.structure.added_terms else ids)
        for problem, ids in problems.values()
    )
    batch.dispatch_jobs(
        lambda key, device: batch.complete_fit(key, partial(fit_member, key, device)),
        [*problems],
        select_local_devices(requested_devices, value_count),
    )


def list_model_columns(design: LocationScaleDesign) -> list[Hashable]:
    """List the columns that `design` reads."""
    extension_columns = [*design.columns, *design.covariates]
    return [design.subject, design.outcome, *design.terms.variables, *extension_columns]


def _select_nuts_block_sizes(subject_counts: Sequence[int]) -> tuple[int, int]:
    """Return the two block sizes that hold `subject_counts` with the least padding."""
    block_sizes = np.sort([round_up_size(count) for count in subject_counts])
    padding_saved = (block_sizes[-1] - block_sizes) * np.arange(1, len(block_sizes) + 1)
    return int(block_sizes[padding_saved.argmax()]), int(block_sizes[-1])
