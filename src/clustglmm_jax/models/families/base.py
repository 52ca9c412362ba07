"""The interface of an outcome family.

A row has one linear predictor for its mean, or one for each category but the first. Each of the
family's `parameters` is a further predictor, on its unconstrained scale. Predictors are on the
first axis, and every method broadcasts over the axes that follow.

The normalizer and the mean also get NumPy arrays. `get_numpy` and `get_special` then keep them on
the host, so that loading a fit and predicting compile nothing, and work in a forked process.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import special

from clustglmm_jax._jax.linalg import sum_arrays
from clustglmm_jax._jax.special import get_numpy

Support = Literal["real", "count", "binary", "ordered", "nominal"]
Constraint = Literal["real", "positive", "between 0 and 1"]
Values = Float[np.ndarray, "*rows"]
Predictors = Float[np.ndarray, "predictor *rows"]

_TRANSFORMS = {
    "real": (np.positive, np.positive),
    "positive": (np.exp, np.log),
    "between 0 and 1": (special.expit, special.logit),
}


class FamilyParameter(NamedTuple):
    """A parameter such as a dispersion. Its posterior variable is ``<name>_<outcome>``.

    Attributes
    ----------
    prior_median, prior_sd
        The default prior is normal on the unconstrained scale, with this SD.
    varies_with
        The entry of ``Model(varying=)`` that makes it differ by cluster.
    has_response_unit
        It is a positive scale in the unit of the response, and is standardized with it.
    """

    name: str
    constraint: Constraint
    prior_median: float
    prior_sd: float
    varies_with: str = "sigma"
    has_response_unit: bool = False

    def constrain(self, x: np.ndarray) -> np.ndarray:
        return _TRANSFORMS[self.constraint][0](x)

    def unconstrain(self, value: np.ndarray | float) -> np.ndarray:
        """Invert `constrain`. The result is not finite for a value outside the constraint."""
        with np.errstate(all="ignore"):
            return _TRANSFORMS[self.constraint][1](value)


class Family(ABC):
    """A distribution with ``log p(y) = τ·m·f(y / m, η) + ½ log τ + c(y, m)``.

    f is `compute_unnormalized_log_prob` and c is `compute_log_normalizer`. The precision τ is 1
    unless `has_sigma`, and the number of trials m is 1 unless `has_trials`.

    Attributes
    ----------
    cluster_sd, fixed_sd
        The default prior SDs of the standardized coefficients.
    is_quadratic
        f is quadratic in η, so random effects integrate out in closed form.
    has_sigma
        τ is a parameter, which has a conjugate update.
    has_scaled_response
        The link is the identity, so the response can be standardized with its predictor.
    has_log_link
        The mean can overflow, and its estimate is a posterior median.
    """

    name: ClassVar[str]
    support: ClassVar[Support]
    parameters: ClassVar[tuple[FamilyParameter, ...]] = ()
    cluster_sd: ClassVar[float] = 3.0
    fixed_sd: ClassVar[float] = 3.0
    is_quadratic: ClassVar[bool] = False
    has_sigma: ClassVar[bool] = False
    has_scaled_response: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    has_trials: ClassVar[bool] = False

    @abstractmethod
    def compute_unnormalized_log_prob(
        self, y: Float[Array, "*rows"], eta: Float[Array, "predictor *rows"]
    ) -> Float[Array, "*rows"]:
        """Return the terms of the log-density that depend on η."""

    def compute_log_normalizer(self, y: Array, trials: Array) -> Float[Array, "*rows"]:
        """Return the terms of the log-density that depend on no parameter."""
        return get_numpy(y).zeros_like(y)

    @abstractmethod
    def compute_mean(self, eta: Float[Array, "predictor *rows"]) -> Array:
        """Return the mean of one trial, or each category's probability on a new first axis."""

    @abstractmethod
    def sample(
        self, rng: np.random.Generator, eta: Predictors, sigma: Values, trials: Values
    ) -> Values:
        """Draw one value for each row; categories are numbered from 0.

        This uses NumPy, because `jax.random.poisson` works in float32 and distorts large counts.
        """

    def compute_curvature(
        self, y: Float[Array, ""], eta: Float[Array, " predictor"]
    ) -> Float[Array, "predictor predictor"]:
        """Return a positive semidefinite matrix near minus the Hessian of one row's log-density.

        The density need not be log-concave in the family's `parameters`, so for those the squared
        score replaces it, and cross terms are 0.
        """
        log_prob = self.compute_unnormalized_log_prob
        if not self.parameters:
            return -jax.hessian(log_prob, argnums=1)(y, eta)
        mean_curvature = -jax.hessian(lambda x: log_prob(y, jnp.append(x, eta[1:])))(eta[0])
        scores = jax.grad(log_prob, argnums=1)(y, eta)[1:]
        return jnp.eye(len(eta)) * jnp.append(jnp.maximum(mean_curvature, 0), scores**2)

    def compute_marginal_mean(
        self, eta: Float[Array, "predictor *rows"], sd: Float[Array, "*rows"]
    ) -> Array:
        """Average `compute_mean` over a normal shift of the mean's predictors.

        The trapezoid rule converges geometrically, also where the logistic curve is nearly a step.
        """
        step = np.clip(1.2 / max(float(sd.max(initial=0)), 1e-9), 0.02, 0.7)
        nodes = step * np.arange(-(6 // step), 6 // step + 1)
        weights = special.softmax(-(nodes**2) / 2)
        shift = np.where(np.arange(len(eta)) < len(eta) - len(self.parameters), 1, 0)
        shift = np.multiply.outer(shift, sd)
        return sum_arrays(
            w * self.compute_mean(eta + z * shift) for z, w in zip(nodes, weights, strict=True)
        )

    def estimate_intercepts(self, y: Values, offset: Values, level_count: int) -> Values:
        """Return the intercept of each mean predictor on which to center the prior."""
        predictors = self.estimate_predictors(y)
        return np.mean(-offset if predictors is None else predictors - offset, keepdims=True)

    def estimate_predictors(self, y: Values) -> Values | None:
        """Return a starting predictor for each row from its value alone, if one value suffices."""
        return None

    def count_predictors(self, level_count: int) -> int:
        return max(level_count - 1, 1) + len(self.parameters)

    def select_predictors(
        self, y: Values, level_count: int
    ) -> tuple[Values, Int[np.ndarray, "predictor *rows"]]:
        """Return the response as the log-density takes it, and each row's predictors."""
        count = self.count_predictors(level_count)
        return y, np.broadcast_to(np.arange(count)[:, None], (count, len(y)))
