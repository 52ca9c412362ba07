"""``y ~ Binomial(m, logistic η)``."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from clustglmm_jax._jax.special import get_numpy, get_special, split_log_logistic
from clustglmm_jax.models.families.base import Family, Predictors, Support, Values


class Binomial(Family):
    name = "binomial"
    support: ClassVar[Support] = "count"
    has_trials = True

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        linear, tail = split_log_logistic(-eta[0])
        return y * eta[0] + linear - jnp.log(1 + tail)

    def compute_log_normalizer(self, y: Array, trials: Array) -> Array:
        return -get_numpy(y).log1p(trials) - get_special(y).betaln(y + 1, trials - y + 1)

    def compute_mean(self, eta: Array) -> Array:
        return get_special(eta).expit(eta[0])

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        return rng.binomial(trials.astype(int), special.expit(eta[0])).astype(float)

    def estimate_intercepts(self, y: Values, offset: Values, level_count: int) -> Values:
        return special.logit([(y.sum() + 0.5) / (len(y) + 1)]) - offset.mean()
