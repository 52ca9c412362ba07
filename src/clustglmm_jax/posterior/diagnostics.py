"""Summaries and convergence diagnostics of draws. No other module imports ArviZ."""

import importlib
import itertools
import re
import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from clustglmm_jax.inference.diagnostics import (
    ScalarDraws,
    compute_bulk_ess_and_r_hat,
    compute_tail_ess,
)
from clustglmm_jax.posterior.labeled import format_scalar_label

# Each half of a chain needs four draws, as in ArviZ.
_MIN_DRAW_COUNT = 8
# netCDF text is UTF-8 without NUL. A name also has no slash, control character or trailing space,
# and starts with a letter, digit, underscore or non-ASCII character.
_INVALID_IN_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_INVALID_IN_NAME = re.compile(r"[/\x00-\x1f\x7f\ud800-\udfff]| \Z|\A[^\w\x80-\U0010ffff]|\A\Z")


@cache
def import_arviz() -> ModuleType:
    """Import ArviZ, which takes seconds, on first use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")
        return importlib.import_module("arviz")


def to_idata(groups: dict[str, xr.Dataset]) -> Any:
    """Bundle groups for ArviZ, with names and labels that netCDF and a DataTree accept."""
    return _bundle_groups({name: _sanitize_dataset(group) for name, group in groups.items()})


def _sanitize_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """Replace invalid characters by underscores, and append more where names would collide."""
    names = {str(name): name for name in (*dataset.variables, *dataset.dims)}
    for name in filter(_INVALID_IN_NAME.search, list(names)):
        valid_name = _INVALID_IN_NAME.sub("_", name)
        while valid_name in names:
            valid_name += "_"
        names[valid_name] = names.pop(name)
    dataset = dataset.rename({old: new for new, old in names.items() if old != new})
    for dim, index in dataset.indexes.items():
        labels = index.infer_objects()
        if not (isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biufmM"):
            labels = [_INVALID_IN_TEXT.sub("_", str(label)) for label in labels]
        dataset = dataset.assign_coords({dim: np.asarray(labels)})
    return dataset


def _bundle_groups(groups: dict[str, xr.Dataset]) -> Any:
    """Return what the installed ArviZ takes: InferenceData, or from 1.0 a DataTree."""
    if import_arviz().__version__.startswith("0."):
        return import_arviz().InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def compute_loo(log_likelihood: xr.DataArray) -> Any:
    """Estimate the leave-one-subject-out predictive density from a (chain, draw, subject) array."""
    # ArviZ takes the relative efficiency of the draws from the posterior group.
    total = log_likelihood.sum("subject").to_dataset(name="log_likelihood")
    groups = {"posterior": total, "log_likelihood": log_likelihood.to_dataset(name="subjects")}
    return import_arviz().loo(_bundle_groups(groups), pointwise=True)


def summarize_posterior(posterior: xr.Dataset, *, level: float = 0.95) -> pd.DataFrame:
    """Tabulate each scalar's mean, SD, equal-tailed interval, effective sample sizes and R-hat."""
    tails = compute_interval_tails(level)
    labels, draws = flatten_scalars(posterior)
    pooled = draws.reshape(len(draws), draws.shape[1] * draws.shape[2])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        lower, upper = np.quantile(pooled, tails, axis=1)
        moments = {"mean": pooled.mean(axis=1), "sd": pooled.std(axis=1, ddof=1)}
    (ess_tail,) = _compute_where_defined(compute_tail_ess, draws, output_count=1)
    ess_bulk, r_hat = _compute_where_defined(compute_bulk_ess_and_r_hat, draws, output_count=2)
    diagnostics = {"ess_bulk": ess_bulk, "ess_tail": ess_tail, "r_hat": r_hat}
    return pd.DataFrame({**moments, "lower": lower, "upper": upper, **diagnostics}, index=labels)


def compute_convergence_table(posterior: xr.Dataset) -> pd.DataFrame:
    """Tabulate each scalar's bulk ESS and rank-normalized split R-hat (Vehtari et al., 2021).

    Both are NaN for a constant, for any non-finite draw, and with fewer than 8 draws a chain.
    """
    labels, draws = flatten_scalars(posterior)
    ess_bulk, r_hat = _compute_where_defined(compute_bulk_ess_and_r_hat, draws, output_count=2)
    return pd.DataFrame({"ess_bulk": ess_bulk, "r_hat": r_hat}, index=labels)


def compute_interval_tails(level: float) -> tuple[float, float]:
    """Return the two quantiles that bound an equal-tailed interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return (1 - level) / 2, (1 + level) / 2


def flatten_scalars(posterior: xr.Dataset) -> tuple[list[str], ScalarDraws]:
    """Return the label and the draws of every entry of every variable."""
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    labels, draws = [], [np.empty((0, *shape))]
    for name in posterior.data_vars:
        variable = posterior.variables[name].transpose(..., "chain", "draw")
        axes = [posterior.get_index(dim) for dim in variable.dims[:-2]]
        variable_labels = [format_scalar_label(name, keys) for keys in itertools.product(*axes)]
        labels += variable_labels
        draws.append(variable.to_numpy().reshape(len(variable_labels), *shape))
    return labels, np.concatenate(draws, dtype=np.float64)


def _compute_where_defined(
    compute_diagnostics: Callable[[ScalarDraws], Any], draws: ScalarDraws, *, output_count: int
) -> Float[np.ndarray, "outputs scalars"]:
    result = np.full((output_count, len(draws)), np.nan)
    if draws.shape[2] < _MIN_DRAW_COUNT:
        return result
    # The diagonal of a correlation matrix is constant only up to rounding.
    with np.errstate(all="ignore"):
        is_varying = np.ptp(draws, axis=(1, 2)) > 1e-15 * np.abs(draws).max(axis=(1, 2))
        if is_varying.any():
            result[:, is_varying] = compute_diagnostics(draws[is_varying])
    return result
