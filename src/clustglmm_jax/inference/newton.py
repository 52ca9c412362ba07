"""Maximize a log density by damped Newton steps on its exact Hessian.

The normal approximation needs the Hessian anyway. A quasi-Newton stage would add a second program,
which takes longer to compile than all the steps take to run.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

DEFAULT_TOLERANCE = 1e-4

_MAX_STEPS = 100
_MAX_HALVINGS = 25


class NewtonResult(NamedTuple):
    """The last iterate, and the normal approximation there, of covariance ``scale @ scale.T``."""

    theta: Float[np.ndarray, " theta"]
    scale: Float[np.ndarray, "theta theta"]
    is_converged: bool


def find_mode(
    compute_derivatives: Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]],
    theta: Float[np.ndarray, " theta"],
    tolerance: float = DEFAULT_TOLERANCE,
) -> NewtonResult:
    """Find a local maximum, starting at `theta`.

    Parameters
    ----------
    compute_derivatives
        Returns the log density (NaN outside its domain), its gradient and its negative Hessian.
    tolerance
        Convergence needs a negative definite Hessian and a relative Newton step below this. A small
        gradient is not enough: on a plateau such as ν → ∞ it vanishes while the step stays near 1.
    """
    scale = np.eye(len(theta))
    value, gradient, information = compute_derivatives(theta)
    for _ in range(_MAX_STEPS):
        if not np.isfinite(information).all():
            break
        scale, is_concave = _compute_inverse_root(information)
        step = scale @ (scale.T @ gradient)
        step_length = np.max(np.abs(step) / (1 + np.abs(theta)), initial=0)
        if is_concave and step_length < tolerance and gradient @ step < 1e5 * tolerance**2:
            return NewtonResult(theta + step, scale, is_converged=True)

        # Short steps keep the iterate in the basin of an interior mode, if there is one.
        step /= max(1, step_length)
        rounding_error = 1e-9 * abs(value)
        for _ in range(_MAX_HALVINGS):
            trial_value, _, trial_information = trial = compute_derivatives(theta + step)
            is_sufficient_increase = trial_value + rounding_error >= value + 1e-4 * gradient @ step
            if is_sufficient_increase and np.isfinite(trial_information).all():
                break
            step /= 2
        else:
            break
        theta, (value, gradient, information) = theta + step, trial
    return NewtonResult(theta, scale, is_converged=False)


def _compute_inverse_root(information: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return S with SS' = information⁻¹, and whether `information` is positive definite.

    Eigenvalues are replaced by their clipped absolute values, so SS'g is an ascent direction.
    """
    scales = np.sqrt(np.maximum(np.abs(np.diag(information)), 1e-10))
    eigenvalues, eigenvectors = np.linalg.eigh(information / scales / scales[:, None])
    # The symmetric root changes smoothly with the data, where eigenvectors may flip.
    root = (eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), 1e-12))) @ eigenvectors.T
    return root / scales[:, None], bool((eigenvalues > 1e-12).all() and (scales > 1e-5).all())
