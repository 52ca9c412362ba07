"""Gaussian outcomes that are constant within some subjects.

Such a subject has zero residuals, so the likelihood grows without bound as its variance, or that
of a cluster of such subjects, goes to 0. A recorded value represents an interval of width δ, the
outcome's resolution. Averaging the log-density over that interval adds δ²/12 to the squared
residual, which bounds the density as the interval's probability is bounded.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

# Other subjects can be fitted exactly too, for example by a slope of one step for each visit. They
# get this fraction of the rounding variance, which keeps σ above δ/350 and biases no estimate.
_NONCONSTANT_FRACTION = 1e-4
_MIN_RELATIVE_RESOLUTION = 1e-3  # as a fraction of the outcome's SD


def estimate_resolution(
    values: Float[np.ndarray, " row"], subject_codes: Int[np.ndarray, " row"]
) -> float:
    """Return the median spacing between distinct values, or 0 if no subject is constant."""
    if not _find_constant_rows(values, subject_codes).any():
        return 0.0
    spacings = np.diff(np.unique(values))
    return float(max(np.median(spacings), _MIN_RELATIVE_RESOLUTION * values.std()))


def compute_rounding_variance(
    values: Float[np.ndarray, " row"], subject_codes: Int[np.ndarray, " row"], resolution: float
) -> Float[np.ndarray, " row"] | float:
    """Return the term that is added to each row's squared residual."""
    if not resolution:
        return 0.0
    fraction = np.where(_find_constant_rows(values, subject_codes), 1, _NONCONSTANT_FRACTION)
    return fraction * resolution**2 / 12


def _find_constant_rows(
    values: Float[np.ndarray, " row"], subject_codes: Int[np.ndarray, " row"]
) -> Bool[np.ndarray, " row"]:
    """Mark the rows of subjects that have two or more values, all equal."""
    groups = pd.Series(values).groupby(subject_codes)
    is_constant = groups.transform("min") == groups.transform("max")
    return (is_constant & (groups.transform("size") > 1)).to_numpy()
