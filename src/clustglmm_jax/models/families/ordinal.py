"""``P(y > k) = logistic(η − c_k)``, with one predictor ``η − c_k`` for each cutpoint.

A row's density involves only the cutpoints just below and above its category. It takes those two
predictors, and as `y` whether the category is the lowest (-1), the highest (1) or between them (0).
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from clustglmm_jax._jax.special import get_numpy, get_special, split_log_logistic
from clustglmm_jax.models.families.base import Family, Predictors, Values

_SATURATED_LOGIT = 50.0  # logistic(50) is 1 in float64


class Ordinal(Family):
    name, support = "ordinal", "ordered"

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        # logistic(u) − logistic(v) = logistic(u)·logistic(−v)·(1 − exp(v − u)): no cancellation.
        below, below_tail = split_log_logistic(jnp.where(y < 0, _SATURATED_LOGIT, eta[0]))
        above, above_tail = split_log_logistic(jnp.where(y > 0, _SATURATED_LOGIT, -eta[1]))
        between = 1 - jnp.exp(jnp.where(y == 0, eta[1] - eta[0], -_SATURATED_LOGIT))
        return below + above + jnp.log(between / ((1 + below_tail) * (1 + above_tail)))

    def compute_mean(self, eta: Array) -> Array:
        return -get_numpy(eta).diff(get_special(eta).expit(eta), axis=0, prepend=1.0, append=0.0)

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        return (rng.logistic(size=eta.shape[1:]) < eta).sum(0, dtype=float)

    def select_predictors(self, y: Values, level_count: int) -> tuple[Values, np.ndarray]:
        position = (y == level_count - 1).astype(float) - (y == 0)
        return position, np.clip([y - 1, y], 0, level_count - 2).astype(int)
