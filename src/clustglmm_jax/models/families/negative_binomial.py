"""Counts with mean ``μ = exp η₀`` and variance ``μ + μ²/r``, where ``r = exp η₁``."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from clustglmm_jax._jax.special import compute_log_rising_factorial, split_log_logistic
from clustglmm_jax.models.families.base import FamilyParameter, Predictors, Values
from clustglmm_jax.models.families.poisson import Poisson

DISPERSION = FamilyParameter("dispersion", "positive", prior_median=5.0, prior_sd=1.5)
_MAX_LOG_DISPERSION = 20.0  # beyond it, the distribution is Poisson


class NegativeBinomial(Poisson):
    name, parameters = "negative_binomial", (DISPERSION,)

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        log_size = jnp.minimum(eta[1], _MAX_LOG_DISPERSION)
        size, (linear, tail) = jnp.exp(log_size), split_log_logistic(log_size - eta[0])
        return (
            compute_log_rising_factorial(size, y)
            + y * eta[0]
            + (y + size) * (linear - jnp.log1p(tail))
        )

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        size = np.exp(eta[1])
        return rng.poisson(rng.gamma(size, np.exp(eta[0]) / size)).astype(float)
