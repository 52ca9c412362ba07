"""The short fit that prepares a mixture for NumPyro."""

import warnings
from typing import TYPE_CHECKING, Any

import jax
import pandas as pd

from clustglmm_jax.exceptions import ConvergenceWarning
from clustglmm_jax.mixture.fit import Fit

if TYPE_CHECKING:
    from clustglmm_jax.mixture.model import Model

_INITIAL_DRAW_COUNT, _EXTENDED_DRAW_COUNT = 200, 2000

_MAX_R_HAT = 1.1


def fit_pilot(model: "Model", data: pd.DataFrame, *, progress: bool, **options: Any) -> Fit:
    """Run a short fit, and warn if its chains disagree. A low ESS does not matter for a start.

    Chains that only mix slowly can disagree in a short run too, so it is extended before warning.
    """
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        pilot = model.fit(
            data,
            draws=_INITIAL_DRAW_COUNT,
            devices=jax.local_devices(),
            progress=progress,
            **options,
        )
    if _has_disagreement(pilot):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # already emitted
            pilot = pilot.resume(_EXTENDED_DRAW_COUNT - _INITIAL_DRAW_COUNT, progress=progress)
    if _has_disagreement(pilot):
        summary = (
            "The chains disagree in mixture.pilot, the fit of the mixture alone. Run at least four "
            "NumPyro chains, which will start from its different modes."
        )
        warnings.warn(" ".join([summary, *pilot.problems]), ConvergenceWarning, stacklevel=3)
    return pilot


def _has_disagreement(pilot: Fit) -> bool:
    has_excluded_chain = (pilot.chains["status"] != "used").any()
    return bool(has_excluded_chain or pilot.diagnostics["r_hat"].max() > _MAX_R_HAT)
