"""Comparison of several fits of the same data by leave-one-subject-out cross-validation."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.posterior import diagnostics

_MAX_PARETO_K = 0.7
_SCALE_FACTORS = {"log": 1, "negative_log": -1, "deviance": -2}  # by ArviZ's stats.ic_scale


def compare(
    fits: Mapping[Any, Fit] | Iterable[Fit], *, nodes: int | None = None, thin: int = 1
) -> pd.DataFrame:
    """Compare fits of the same outcomes, with different numbers of clusters, terms or families.

    The elpd is the log predictive density of each subject when it is left out of the fit, summed
    (Vehtari, Gelman and Gabry, 2017). Higher is better. A difference within about two of its
    standard errors is no reason to prefer the larger model.

    Parameters
    ----------
    fits
        A dict of names and fits, or a list, whose fits are named by position.
    nodes, thin
        See `Fit.log_likelihood`.

    Returns
    -------
    DataFrame
        One row for each fit, in the order given:

        - `clusters`, `converged`
        - `elpd`, `elpd_se`; `elpd_diff` from the best fit, `diff_se`
        - `p_loo`, the effective number of parameters; `deviance`, the posterior mean
        - `entropy`, and the `smallest_size` and `smallest_share` of a cluster: see `Fit.quality`
        - `pareto_k`, the largest of any subject. Above 0.7, that subject's term is unreliable.
    """
    fits_by_name = _validate_fits(fits)
    (reference_name, reference), *others = fits_by_name.items()
    for name, fit in others:
        if reason := _describe_data_mismatch(reference, fit):
            raise ValueError(
                f"The fits {reference_name!r} and {name!r} cannot be compared: {reason}. "
                "Fit every model to the same outcome values of the same subjects."
            )

    rows, elpd_columns = zip(
        *(_compute_fit_statistics(fit, nodes, thin) for fit in fits_by_name.values()), strict=True
    )
    table = pd.DataFrame(rows, pd.Index(list(fits_by_name), name="fit", tupleize_cols=False))
    pointwise_elpd = pd.concat(elpd_columns, axis=1, ignore_index=True)
    differences = pointwise_elpd.sub(pointwise_elpd[pointwise_elpd.sum().idxmax()], axis=0)
    totals = {
        "elpd": pointwise_elpd.sum(),
        "elpd_se": np.sqrt(len(pointwise_elpd)) * pointwise_elpd.std(),
        "elpd_diff": differences.sum(),
        "diff_se": np.sqrt(len(differences)) * differences.std(),
    }
    for position, (column, values) in enumerate(totals.items(), start=2):
        table.insert(position, column, values.to_numpy())
    unreliable_names = table.index[table["pareto_k"] > _MAX_PARETO_K]
    if len(unreliable_names):
        warnings.warn(
            f"The elpd of {format_values(unreliable_names)} is biased upward: Pareto k exceeds "
            f"{_MAX_PARETO_K} for some subjects, so importance sampling cannot leave them out. "
            "fit.loo().pareto_k identifies them; they are often outliers or in a tiny cluster.",
            stacklevel=2,
        )
    return table


def _validate_fits(fits: Any) -> dict[Hashable, Fit]:
    """Return `fits` as a non-empty dict of `Fit`; an iterable is keyed by position."""
    if not isinstance(fits, Mapping):
        fits = dict(enumerate(fits if isinstance(fits, Iterable) else [fits]))
    if not fits:
        raise ValueError("fits is empty. Pass a dict or a list of fits.")
    for name, fit in fits.items():
        if not isinstance(fit, Fit):
            raise ValueError(
                f"compare takes a dict or a list of results of Model.fit, but fits[{name!r}] is a "
                f"{type(fit).__name__}."
            )
    return dict(fits)


def _describe_data_mismatch(fit: Fit, other_fit: Fit) -> str | None:
    """Return why the two likelihoods are not of the same observations, or None if they are."""
    design, other_design = fit.design, other_fit.design
    if set(design.names) != set(other_design.names):
        return f"their outcomes are {design.names} and {other_design.names}"
    for regression in design.regressions:
        other_regression = other_design.get_regression(regression.name)
        if (regression.support == "real") != (other_regression.support == "real"):
            return (
                f"{regression.name!r} has a density under one family and a probability under the "
                f"other ({regression.family.name} and {other_regression.family.name})"
            )
        counts = _count_observations(fit, regression)
        other_counts = _count_observations(other_fit, other_regression)
        if counts.items() != other_counts.items():
            subject, *_ = next(iter((counts - other_counts) + (other_counts - counts)))
            return (
                f"their {counts.total()} and {other_counts.total()} values of {regression.name!r} "
                f"differ, for example in subject {subject!r}"
            )
    return None


def _count_observations(fit: Fit, regression: Regression) -> Counter[tuple[Any, ...]]:
    """Count the (subject, value, trials) tuples, which ignores the order of rows and levels."""
    dataset = fit.identified.dataset
    rows, values, codes = dataset.select_observed_rows(regression)
    if regression.levels:
        values = np.array(regression.levels, object)[values.astype(int)]
    columns = dataset.subjects.ids[codes], values, regression.read_trial_counts(rows)
    return Counter(zip(*(column.tolist() for column in columns), strict=True))


def _compute_fit_statistics(
    fit: Fit, nodes: int | None, thin: int
) -> tuple[dict[str, Any], pd.Series]:
    """Return the columns that depend on this fit alone, and its pointwise elpd."""
    is_observed, quality = fit.assignments["observed"].to_numpy(), fit.quality()
    log_likelihood = fit.log_likelihood(nodes=nodes, thin=thin, precise=False).isel(
        subject=is_observed
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Estimated shape parameter")  # `compare` names the fit
        loo = diagnostics.compute_loo(log_likelihood)
    pointwise_elpd = (
        loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i
    ).to_series()  # ArviZ 1 and 0
    pointwise_elpd /= _SCALE_FACTORS[loo.scale]
    draws = log_likelihood.to_numpy().reshape(-1, len(pointwise_elpd))
    row = {
        "clusters": fit.n_clusters,
        "converged": fit.converged,
        "p_loo": logsumexp(draws, axis=0, b=1 / len(draws)).sum() - pointwise_elpd.sum(),
        "deviance": -2 * draws.sum(1).mean(),
        "entropy": quality["entropy"].iloc[0],
        "smallest_size": quality["size"].min(),
        "smallest_share": quality["share"].min(),
        "pareto_k": float(loo.pareto_k.max()),
    }
    return row, pointwise_elpd
