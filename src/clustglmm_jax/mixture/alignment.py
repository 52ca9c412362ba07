"""Renumber a fit's clusters to match a reference, by their parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from clustglmm_jax.design.variables import decompose_covariance, list_variables
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.posterior import diagnostics, labeled
from clustglmm_jax.posterior.labeled import DRAW_DIMS

Reference = Fit | Mapping[str, Any]

# Weights identify clusters poorly, and `random_sd` represents the covariance.
_IGNORED_KINDS = ("weights", "random_cov", "random_corr")


def count_clusters(reference: Reference) -> int:
    if isinstance(reference, Fit):
        return reference.n_clusters
    if not (isinstance(reference, Mapping) and "weights" in reference):
        raise ValueError(
            "reference must be a Fit, or a dict of parameters with 'weights' as simulate takes it, "
            f"not this {type(reference).__name__}."
        )
    return np.size(reference["weights"])


def convert_reference(fit: Fit, reference: Reference) -> xr.Dataset:
    """Return `reference` as one draw of the parameters of `fit`, with NaN where it has no value.

    A fit that chose its model may have more parameters than the reference, or other shapes.
    """
    template = fit.identified.parameters.isel(chain=[0], draw=[0])
    if isinstance(reference, Fit):
        means = reference.identified.parameters.mean(DRAW_DIMS)
        means = means.reindex({dim: template[dim] for dim in means.dims if dim in template.dims})
        values: dict[Any, Any] = dict(means.data_vars)
    else:
        values = dict(reference)
        if "random_cov" in values:
            values |= decompose_covariance(np.asarray(values["random_cov"], float))
    arrays = {name: np.full(array.shape, np.nan) for name, array in template.items()}
    for name, array in arrays.items():
        if name in values and np.shape(values[name]) == array.shape[2:]:
            array[0, 0] = values[name]
    return template.copy(data=arrays)


def align_clusters(fit: Fit, reference: xr.Dataset) -> Fit:
    """Minimize the total Mahalanobis distance to a result of `convert_reference`."""
    names = [
        x.name
        for x in list_variables(fit.design)
        if x.has_cluster_axis and x.kind not in _IGNORED_KINDS
    ]
    if fit.n_clusters == 1 or not names:
        return fit
    draws, (target,) = (_stack_variables(x, names) for x in (fit.identified.parameters, reference))
    if not (is_known := np.isfinite(target).all(0)).any():
        raise ValueError(
            f"reference has none of {names} in the shape of fit.posterior, so its clusters cannot "
            "be matched. Give it the parameters of the fitted model."
        )
    draws, target = draws[..., is_known], target[:, is_known]
    means = draws.mean(0)
    residuals = (draws - means).reshape(len(draws) * fit.n_clusters, -1)
    scales = residuals.std(0) + 1e-300
    whitening = np.linalg.pinv(np.linalg.qr(residuals / scales, mode="r"))
    differences = (target[:, None] - means) / scales @ whitening
    return fit.relabel((linear_sum_assignment((differences**2).sum(2))[1] + 1).tolist())


def tabulate_reference(fit: Fit, reference: xr.Dataset) -> pd.Series:
    """Return a result of `convert_reference` under the row labels of `fit.summary`."""
    labels, values = diagnostics.flatten_scalars(
        labeled.select_distinct_scalars(fit.design, reference)
    )
    return pd.Series(values[:, 0, 0], labels)


def _stack_variables(dataset: xr.Dataset, names: list[str]) -> Float[np.ndarray, "draw cluster x"]:
    shape = dataset.sizes["chain"] * dataset.sizes["draw"], dataset.sizes["cluster"], -1
    return np.dstack([dataset[name].to_numpy().reshape(shape) for name in names])
