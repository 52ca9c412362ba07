"""Estimation shared by the two-step analyses of a fit (Bakk and Kuha, 2018).

The first step's parameters stay as drawn, so added variables cannot change the clusters. The second
step is solved once for each draw, and the estimates are pooled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from clustglmm_jax.inference.newton import find_mode

Vector = Float[np.ndarray, " parameter"]
Matrix = Float[np.ndarray, "parameter parameter"]

_NEWTON_TOLERANCE = 1e-5


class FirstStep(NamedTuple):
    """Some draws of a fit, for its subjects with an observed outcome."""

    ids: pd.Index
    weights: Float[np.ndarray, "draw cluster"]
    probabilities: Float[np.ndarray, "draw cluster subject"]

    def select_subjects(self, is_selected: Bool[np.ndarray, " subject"]) -> "FirstStep":
        probabilities = self.probabilities.compress(is_selected, axis=2)
        return FirstStep(self.ids[is_selected], self.weights, probabilities)

    def compute_likelihoods(self, draw: int) -> Float[np.ndarray, "cluster subject"]:
        """``p(y_i | cluster)`` with the random effects integrated out, up to a factor in i."""
        return self.probabilities[draw] / self.weights[draw, :, None].clip(1e-300)


class QuadraticExpansion(NamedTuple):
    """A log density at a point, with its gradient and its negative Hessian."""

    value: float
    gradient: Vector
    information: Matrix


class Estimate(NamedTuple):
    """A point estimate and its covariance."""

    mean: Vector
    covariance: Matrix

    @property
    def sd(self) -> Vector:
        return np.sqrt(np.diag(self.covariance))


def fit_laplace_approximation(
    compute_expansion: Callable[[Vector], QuadraticExpansion], start: Vector
) -> Estimate:
    """Fit Laplace's approximation. `compute_expansion` returns NaN outside its domain."""
    with np.errstate(all="ignore"):
        mode = find_mode(compute_expansion, start, _NEWTON_TOLERANCE)
    if not mode.is_converged:
        raise ValueError(
            "Newton's method found no mode for the second step. Check its columns for extreme "
            "values, and the fit for clusters that are nearly empty."
        )
    return Estimate(mode.theta, mode.scale @ mode.scale.T)


def pool_estimates(estimates: list[Estimate]) -> Estimate:
    """Add the variance between the first step's draws to that within them (Rubin, 1987)."""
    means, covariances = map(np.array, zip(*estimates, strict=True))
    between = np.atleast_2d(np.cov(means.T)) * (1 + 1 / len(means))
    return Estimate(means.mean(0), covariances.mean(0) + between)
