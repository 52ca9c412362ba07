"""Matplotlib figures of fits and data. Each function takes ``ax=``, and returns the figure."""

from clustglmm_jax.plots.checks import predictive_check
from clustglmm_jax.plots.choice import selection
from clustglmm_jax.plots.classification import certainty, dynamic_probabilities, probabilities
from clustglmm_jax.plots.curves import trajectories
from clustglmm_jax.plots.location_scale import hyperparameters, subject_curves, subjects
from clustglmm_jax.plots.posterior import number_of_clusters, occupancy, parameters
from clustglmm_jax.plots.raw import observed

__all__ = [
    "certainty",
    "dynamic_probabilities",
    "hyperparameters",
    "number_of_clusters",
    "observed",
    "occupancy",
    "parameters",
    "predictive_check",
    "probabilities",
    "selection",
    "subject_curves",
    "subjects",
    "trajectories",
]
