"""Validation of arguments that several plots share."""

from numbers import Real
from typing import Any

from clustglmm_jax.mixture.fit import Fit


def validate_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise ValueError(f"This plot takes the result of Model.fit, not a {type(fit).__name__}.")


def validate_threshold(threshold: Any) -> float:
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ValueError(f"threshold must be a probability, such as 0.7, not {threshold!r}.")
    return float(threshold)
