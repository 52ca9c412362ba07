"""A cluster's curve along one variable, averaged over its members' other covariates."""

import functools

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax.posterior.dependence import MAX_DISCRETE_VALUES, Dependence
from clustglmm_jax.posterior.prediction import Predictor
from clustglmm_jax.posterior.rows import OutcomeRows

_PROFILE_COUNT = 40
_WINDOW_FRACTION = 0.1


def compute_curve_draws(
    predictor: Predictor,
    name: str,
    cluster: int,
    members: pd.DataFrame,
    x: Float[np.ndarray, " row"],
    grid: Int[np.ndarray, " point"],
    dependence: Dependence,
) -> Float[np.ndarray, "level draw point"]:
    """Average the predictions for evenly spaced rows of `members`, at the x of each `grid` row.

    `members` holds the outcome's covariates. If they depend on x only indirectly, each point uses
    the rows nearest to it instead. A binomial outcome is divided by its trial count.
    """
    other_covariates = members.drop(columns=[*dependence.functions, *dependence.interactions])
    codes = np.zeros(
        (len(members), other_covariates.shape[1] + 1), int
    )  # lexsort needs at least one key
    for k, (_, column) in enumerate(other_covariates.items()):
        codes[:, k] = pd.factorize(column, sort=True)[0]
    order = np.lexsort(codes.T)
    if dependence.is_indirect:
        fraction = _WINDOW_FRACTION * (len(np.unique(x)) > MAX_DISCRETE_VALUES)
        profiles = order[
            np.transpose([_select_nearest(x[order], point, fraction) for point in x[grid]])
        ]
    else:
        profiles = order[select_evenly_spaced_indices(len(order), _PROFILE_COUNT)]
        profiles = profiles[:, None].repeat(len(grid), 1)

    def predict_profile(indices: Int[np.ndarray, " point"]) -> np.ndarray:
        frame = dependence.substitute_x(members.iloc[indices], members.iloc[grid])
        rows = OutcomeRows.from_frame(predictor.design, name, frame)
        values = [
            predictor.predict_new_subjects(chunk, cluster)
            for _, chunk in predictor.split_rows(rows)
        ]
        return np.concatenate(values, -1) / (1 if predictor.kind == "link" else rows.trials.clip(1))

    if predictor.kind == "observation":  # has one member's covariates, so the draws are pooled
        return np.concatenate(list(map(predict_profile, profiles)), axis=1)
    _, first_indices, counts = np.unique(
        codes[profiles], axis=0, return_index=True, return_counts=True
    )
    terms = (
        count * predict_profile(k) for count, k in zip(counts, profiles[first_indices], strict=True)
    )
    return functools.reduce(np.add, terms) / len(profiles)


def _select_nearest(
    x: Float[np.ndarray, " row"], point: float, fraction: float
) -> Int[np.ndarray, " profile"]:
    """Return evenly spaced indices, with repeats, in the `fraction` of `x` nearest to `point`."""
    distances = abs(x - point)
    nearest = np.flatnonzero(distances <= np.quantile(distances, fraction))
    return nearest[(2 * np.arange(_PROFILE_COUNT) + 1) * len(nearest) // (2 * _PROFILE_COUNT)]
