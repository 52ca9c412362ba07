"""The arrays of a fit as groups of a saved file, and back."""

from typing import Any

import pandas as pd
import xarray as xr

from clustglmm_jax.io import container
from clustglmm_jax.io.saved_data import drop_unused_categories
from clustglmm_jax.location_scale.estimate import PosteriorEstimate
from clustglmm_jax.location_scale.observations import Observations
from clustglmm_jax.models.location_scale import StandardScale

# Each name in the file, and the field that it stores.
_HEADER_FIELDS = {
    "pareto_k": "pareto_k",
    "efficiency": "efficiency",
    "source": "source",
    "trouble": "convergence_error",
    "is_rough": "is_poor_approximation",
}
_DRAW_FIELDS = ("mode", "thetas", "diverging")
# The names in the file, in the order of the fields of `StandardScale`.
_SCALING_KEYS = ("root", "whiten", "centre", "spread", "omega", "nu", "tau", "sds")


def pack_fit(
    estimate: PosteriorEstimate, observations: Observations, ids: pd.Index, mode: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, xr.Dataset]]:
    """Return the header entries and the groups to write."""
    arrays = {
        "mode": mode,
        "scaling": dict(zip(_SCALING_KEYS, estimate.scaling, strict=True)),
        "draws": {name: getattr(estimate, name) for name in _DRAW_FIELDS},
        "observations": {
            "counts": observations.row_counts,
            "y": observations.y,
            "X": observations.X,
        },
        "columns": observations.columns,
        "covariates": observations.covariates,
    }
    groups = {name: container.arrays_to_dataset(group) for name, group in arrays.items()}
    groups["ids"] = container.frame_to_dataset(pd.DataFrame(index=drop_unused_categories(ids)))
    return {key: getattr(estimate, field) for key, field in _HEADER_FIELDS.items()}, groups


def unpack_fit(
    header: dict[str, Any], groups: dict[str, xr.Dataset]
) -> tuple[PosteriorEstimate, Observations, pd.Index, dict[str, Any]]:
    """Invert `pack_fit`."""
    mode, scaling, draws, rows, columns, covariates = (
        container.dataset_to_arrays(groups[name])
        for name in ("mode", "scaling", "draws", "observations", "columns", "covariates")
    )
    diagnostics = {field: header[key] for key, field in _HEADER_FIELDS.items()}
    estimate = PosteriorEstimate(
        StandardScale._make(scaling[key] for key in _SCALING_KEYS), **draws, **diagnostics
    )
    observations = Observations(rows["counts"], rows["y"], rows["X"], columns, covariates)
    return estimate, observations, container.dataset_to_frame(groups["ids"]).index, mode
