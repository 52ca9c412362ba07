"""``P(y = k) ∝ exp η_k``, where the first category's predictor is 0."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from clustglmm_jax._jax.linalg import sum_short_axis
from clustglmm_jax._jax.special import get_numpy, get_special
from clustglmm_jax.models.families.base import Family, Predictors, Values


class Categorical(Family):
    name, support = "categorical", "nominal"

    def compute_unnormalized_log_prob(self, y: Array, eta: Array) -> Array:
        max_logit = lax.stop_gradient(jnp.maximum(eta.max(0), 0))
        observed = sum(jnp.where(y == k, value, 0) for k, value in enumerate(eta, start=1))
        shifted = observed - max_logit
        return shifted - jnp.log(jnp.exp(-max_logit) + sum_short_axis(jnp.exp(eta - max_logit), 0))

    def compute_mean(self, eta: Array) -> Array:
        return get_special(eta).softmax(get_numpy(eta).insert(eta, 0, 0, axis=0), axis=0)

    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        eta = np.insert(eta, 0, 0, axis=0)
        return np.argmax(eta + rng.gumbel(size=eta.shape), axis=0).astype(float)

    def estimate_intercepts(self, y: Values, offset: Values, level_count: int) -> Values:
        counts = np.bincount(y.astype(int), minlength=level_count) + 0.5
        return np.log(counts[1:] / counts[0]) - offset.mean()
