"""Coordinates for the parameters that an ordinal or categorical outcome has for each level.

Each basis maps standardized parameters to those on the data's scale. With priors on the
standardized ones, the posterior does not depend on which level comes first.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.linalg import helmert
from scipy.special import logit

from clustglmm_jax.design.levels import Level

Frequencies = Sequence[float]
LevelBasis = Float[np.ndarray, "level-1 level-1"]


def estimate_frequencies(codes: Float[np.ndarray, " row"], level_count: int) -> tuple[float, ...]:
    """Return each level's relative frequency, with one more observation split among the levels."""
    counts = np.bincount(codes.astype(int), minlength=level_count) + 1 / level_count
    return tuple((counts / counts.sum()).tolist())


def build_cutpoint_basis(frequencies: Frequencies) -> LevelBasis:
    """Shift all cutpoints so that the first standardized one is a central weighted mean of them.

    The sampler moves that one and the log gaps. The lowest cutpoint itself is poorly determined
    when its level is rare, and would put every other cutpoint on a curved ridge.
    """
    identity = np.eye(len(frequencies) - 1)
    return identity + identity[0] - _compute_cutpoint_weights(frequencies)


def compute_cutpoint_prior_mean(frequencies: Frequencies) -> Float[np.ndarray, " cutpoint"]:
    """Return the weighted mean and the log gaps of the cutpoints that give `frequencies`."""
    cutpoints = logit(np.cumsum(frequencies)[:-1])
    return np.append(_compute_cutpoint_weights(frequencies) @ cutpoints, np.log(np.diff(cutpoints)))


def build_contrast_basis(frequencies: Frequencies, levels: Sequence[Level]) -> LevelBasis:
    """Map Helmert contrasts of the levels, by decreasing frequency, to log odds against the first.

    Independent priors on the contrasts give the log odds of every pair of levels the same prior.
    """
    order = sorted(range(len(levels)), key=lambda k: (-frequencies[k], str(levels[k])))
    utilities = helmert(len(levels)).T[np.argsort(order)] / np.sqrt(2)
    return utilities[1:] - utilities[0]


def _compute_cutpoint_weights(frequencies: Frequencies) -> Float[np.ndarray, " cutpoint"]:
    cumulative = np.cumsum(frequencies)[:-1]
    weights = (cumulative * (1 - cumulative)) ** 2
    return weights / weights.sum()
