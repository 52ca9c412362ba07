"""``y ~ N(η, 1/τ)``."""

import numpy as np
from jaxtyping import Array

from clustglmm_jax._jax.special import get_numpy
from clustglmm_jax.models.families.base import Family, Predictors, Values


class Gaussian(Family):
    name, support = "gaussian", "real"
    cluster_sd, fixed_sd = 1.5, 2.5
    is_quadratic = has_sigma = has_scaled_response = True

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        return -0.5 * (y - eta[0]) ** 2

    def compute_log_normalizer(self, y: Array, trials: Array) -> Array:
        return get_numpy(y).full_like(y, -0.5 * np.log(2 * np.pi))

    def compute_mean(self, eta: Array) -> Array:
        return eta[0]

    def compute_marginal_mean(self, eta: Array, sd: Array) -> Array:
        return eta[0]

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        return rng.normal(eta[0], sigma)

    def estimate_predictors(self, y: Values) -> Values:
        return y
