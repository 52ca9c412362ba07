"""The groups that ArviZ needs for cross-validation and for posterior predictive plots."""

import numpy as np
import xarray as xr

from clustglmm_jax._validation import check_memory
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.labeled import DRAW_DIMS
from clustglmm_jax.posterior.likelihood import compute_log_likelihoods
from clustglmm_jax.posterior.rows import OutcomeRows, draw_clusters, draw_new_subjects
from clustglmm_jax.posterior.subjects import build_subject_coordinate

_MAX_VALUES_PER_BATCH = 2**19


def build_observed_data(identified: IdentifiedPosterior) -> xr.Dataset:
    """Return each outcome's observed values, over the indices of their rows in the data."""
    dataset, arrays = identified.dataset, {}
    names = dataset.design.names
    if clashes := set(names) & {*DRAW_DIMS, *(f"{name}_row" for name in names)}:
        raise ValueError(
            f"The outcome {min(clashes)!r} has the name of a dimension of the ArviZ groups. Rename "
            "its column and fit again, or use fit.idata and fit.loo()."
        )
    for regression in dataset.design.regressions:
        values = regression.read_response(dataset.frame)
        indices = np.flatnonzero(~np.isnan(values))
        arrays[regression.name] = xr.DataArray(
            values[indices].astype(float if regression.support == "real" else np.int64),
            {f"{regression.name}_row": indices},
        )
    return xr.Dataset(arrays)


def build_log_likelihood(identified: IdentifiedPosterior, thin: int) -> xr.Dataset:
    """Return log p(y_i) of each subject that has an observed outcome."""
    layout, (draws, coords) = identified.dataset.layout, _thin_draws(identified, thin)
    values = compute_log_likelihoods(layout, draws, None, precise=False)[:, layout.observed]
    coords["subject"] = build_subject_coordinate(layout.ids[layout.observed])
    values = values.reshape([len(axis) for axis in coords.values()])
    return xr.Dataset({"subjects": (tuple(coords), values)}, coords)


def build_posterior_predictive(
    rng: np.random.Generator, identified: IdentifiedPosterior, observed: xr.Dataset, thin: int
) -> xr.Dataset:
    """Replicate the `observed` data in each draw, with new clusters and random effects."""
    design, frame = identified.dataset.design, identified.dataset.frame
    (draws, coords), subjects = _thin_draws(identified, thin), identified.dataset.subjects
    draw_count = len(draws.weights)
    check_memory(
        8 * draw_count * sum(observed.sizes.values()),
        f"{draw_count} replicates of the data",
        "Raise thin=, or pass posterior_predictive=False.",
    )
    indices = {name: observed[f"{name}_row"].to_numpy() for name in design.names}
    rows = {
        name: OutcomeRows.from_frame(design, name, frame.iloc[x]) for name, x in indices.items()
    }
    values = {
        name: np.empty((draw_count, len(x)), observed[name].dtype) for name, x in indices.items()
    }
    batch_size = max(_MAX_VALUES_PER_BATCH // len(frame), 1)
    for batch in (slice(start, start + batch_size) for start in range(0, draw_count, batch_size)):
        batch_draws = draws.select_draws(batch)
        clusters = draw_clusters(rng, batch_draws.weights[:, None].repeat(len(subjects.ids), 1))
        latent = draw_new_subjects(rng, design, batch_draws, clusters)
        for name in design.names:
            row_latent = latent.select_rows(subjects.codes[indices[name]])
            values[name][batch] = rows[name].sample(rng, batch_draws, row_latent)
    shape = *map(len, coords.values()), -1
    arrays = {name: ((*DRAW_DIMS, f"{name}_row"), x.reshape(shape)) for name, x in values.items()}
    return xr.Dataset(arrays, coords | dict(observed.coords))


def _thin_draws(identified: IdentifiedPosterior, thin: int) -> tuple[Draws, dict]:
    """Return every `thin`-th draw on one axis, and their coordinates."""
    coords = {
        "chain": identified.selection.chains,
        "draw": np.arange(0, identified.draws.weights.shape[1], thin),
    }
    return identified.draws.select_draws(np.s_[:, ::thin]).merge_chains(), coords
