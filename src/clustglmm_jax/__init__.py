"""Bayesian clustering of longitudinal outcomes of mixed type, and the mNIX location-scale model."""

import importlib
from typing import Any

from clustglmm_jax import datasets
from clustglmm_jax.batch.bootstrap import resample_subjects
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.design.priors import Priors
from clustglmm_jax.exceptions import ConvergenceWarning, Interrupted
from clustglmm_jax.loading import load
from clustglmm_jax.location_scale import LocationScale
from clustglmm_jax.mixture.comparison import compare
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.mixture.model import Model

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Interrupted",
    "LocationScale",
    "Model",
    "Outcome",
    "Priors",
    "compare",
    "datasets",
    "hmc_gibbs",
    "load",
    "mnix",
    "plots",
    "resample_subjects",
]


def __getattr__(name: str) -> Any:
    # These import NumPyro and matplotlib, which most scripts never need.
    if name in ("mnix", "plots"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "hmc_gibbs":
        return importlib.import_module(f"{__name__}.numpyro_interface.kernel").hmc_gibbs
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
