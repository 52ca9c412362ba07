"""``y ~ Poisson(exp η)``."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from clustglmm_jax._jax.special import get_numpy, get_special
from clustglmm_jax.models.families.base import Family, Predictors, Values


class Poisson(Family):
    name, support = "poisson", "count"
    cluster_sd, fixed_sd = 2.0, 2.5
    has_log_link = True

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        return y * eta[0] - jnp.exp(eta[0])

    def compute_log_normalizer(self, y: Array, trials: Array) -> Array:
        return -get_special(y).gammaln(y + 1)

    def compute_mean(self, eta: Array) -> Array:
        return get_numpy(eta).exp(eta[0])

    def compute_marginal_mean(self, eta: Array, sd: Array) -> Array:
        return self.compute_mean(eta + sd**2 / 2)

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        return rng.poisson(np.exp(eta[0])).astype(float)

    def estimate_intercepts(self, y: Values, offset: Values, level_count: int) -> Values:
        return np.log([y.sum() + 0.5]) - special.logsumexp(offset)

    def estimate_predictors(self, y: Values) -> Values:
        return np.log(y + 0.5)
