"""The mNIX distribution, for use in NumPyro models."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpyro.distributions import Distribution, biject_to, constraints, transforms
from numpyro.distributions.util import validate_sample

from clustglmm_jax._jax.precision import convert_to_floats, run_in_float64
from clustglmm_jax.models import mnix
from clustglmm_jax.models.mnix import Hyperparameters


class _LastPositive(constraints.Constraint):
    """Vectors whose last entry is positive."""

    event_dim = 1

    def __call__(self, x: Array) -> Array:
        return jnp.isfinite(x).all(axis=-1) & (x[..., -1] > 0)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.ones_like(prototype)

    def tree_flatten(self) -> tuple:
        return (), ((), {})


class _ExpLast(transforms.ParameterFreeTransform):
    domain = constraints.real_vector
    codomain = _LastPositive()

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([x[..., :-1], jnp.exp(x[..., -1:])], axis=-1)

    def _inverse(self, y: Array) -> Array:
        return jnp.concatenate([y[..., :-1], jnp.log(y[..., -1:])], axis=-1)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return x[..., -1]


biject_to.register(_LastPositive, lambda _: _ExpLast())


class MNIX(Distribution):
    """The distribution of the vector (β_1, ..., β_p, σ²).

    σ² ~ InvGamma(ν/2, ντ/2) and β | σ ~ N(λ, σ² Ω⁻¹). ``MNIX(*hyper)`` takes `Hyperparameters`.

    Parameters
    ----------
    lam, omega, nu, tau
        Of shapes (..., p), (..., p, p), (...) and (...). Numbers for ``lam`` and ``omega`` give
        the NIX distribution, p = 1.
    """

    arg_constraints: ClassVar = {
        "lam": constraints.real_vector,
        "omega": constraints.positive_definite,
        "nu": constraints.positive,
        "tau": constraints.positive,
    }
    support = _ExpLast.codomain
    reparametrized_params: ClassVar = list(arg_constraints)

    def __init__(
        self,
        lam: ArrayLike,
        omega: ArrayLike,
        nu: ArrayLike,
        tau: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        hyper = validate_hyperparameters((lam, omega, nu, tau))
        self.lam, self.omega, self.nu, self.tau = hyper
        batch_shape = np.broadcast_shapes(
            self.lam.shape[:-1], self.omega.shape[:-2], self.nu.shape, self.tau.shape
        )
        super().__init__(batch_shape, (self.lam.shape[-1] + 1,), validate_args=validate_args)

    @run_in_float64
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch p+1"]:
        """Draw (β, σ²)."""
        beta, sigma = sample_effects(key, self._hyper, sample_shape)
        return jnp.concatenate([beta, sigma[..., None] ** 2], axis=-1)

    @run_in_float64
    @validate_sample
    def log_prob(self, value: Float[Array, "*batch p+1"]) -> Float[Array, "*batch"]:
        """Compute the log density of (β, σ²)."""
        return _compute_log_density(self._hyper, convert_to_floats(value))

    @property
    def _hyper(self) -> Hyperparameters:
        return Hyperparameters(self.lam, self.omega, self.nu, self.tau)


def validate_hyperparameters(hyper: tuple) -> Hyperparameters:
    """Check the fields and convert them to arrays. Scalars get the axes of p = 1."""
    lam, omega, nu, tau = map(convert_to_floats, hyper)
    lam, omega = lam.reshape(lam.shape or (1,)), omega.reshape(omega.shape or (1, 1))
    if omega.shape[-2:] != lam.shape[-1:] * 2:
        raise ValueError(
            f"lam has shape {lam.shape} and omega {omega.shape}; they must end in (p,) and (p, p)."
        )
    for name, value in (("nu", nu), ("tau", tau)):
        if isinstance(value, np.ndarray) and not (value > 0).all():
            raise ValueError(f"{name} must be positive, but its minimum is {value.min()}.")
    if isinstance(omega, np.ndarray) and not _is_positive_definite(omega):
        raise ValueError("omega must be symmetric and positive definite.")
    return Hyperparameters(lam, omega, nu, tau)


def _is_positive_definite(omega: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        scales = np.sqrt(np.einsum("...pp->...p", omega))
        scaled = omega / scales[..., None] / scales[..., None, :]
    # The tolerance admits matrices that were computed in single precision.
    return np.allclose(scaled, scaled.mT, atol=1e-5) and bool(np.linalg.eigvalsh(scaled).min() > 0)


@jax.jit(static_argnums=2)
def sample_effects(
    key: Array, hyper: Hyperparameters, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """Draw β and σ, ``shape`` times for each entry of the batch."""
    lam, omega, nu, tau = hyper
    shape += np.broadcast_shapes(lam.shape[:-1], omega.shape[:-2], nu.shape, tau.shape)
    chi_square_key, normal_key = jax.random.split(key)
    normal = jax.random.normal(normal_key, shape + lam.shape[-1:])
    return mnix.transform_noise(hyper, jax.random.chisquare(chi_square_key, nu, shape), normal)


@jax.jit
def _compute_log_density(hyper: Hyperparameters, value: Array) -> Array:
    deviation, variance = value[..., :-1] - hyper.lam, value[..., -1]
    p = deviation.shape[-1]
    squares = (
        jnp.einsum("...p,...pq,...q->...", deviation, hyper.omega, deviation) + hyper.nu * hyper.tau
    )
    unnormalized = -squares / (2 * variance) - ((hyper.nu + p) / 2 + 1) * jnp.log(variance)
    return unnormalized - mnix.log_normaliser(hyper) - p / 2 * np.log(2 * np.pi)
