"""Special functions that are faster or more stable than those of JAX."""

import math
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array


def get_numpy(x: Array | np.ndarray) -> ModuleType:
    """Return `jax.numpy` for a JAX array, and otherwise NumPy, which compiles nothing."""
    return jnp if isinstance(x, jax.Array) else np


def get_special(x: Array | np.ndarray) -> ModuleType:
    """Return the special functions that match `get_numpy`."""
    return jax.scipy.special if isinstance(x, jax.Array) else scipy.special


def compute_log_rising_factorial(x: Array, n: Array) -> Array:
    """Return ``log Γ(x + n) − log Γ(x) − n log x`` by Stirling's series, shifted by 8.

    It is within 1e-11, never cancels, and with its derivatives is much faster than `gammaln`.
    """

    def sum_series(z: Array) -> Array:
        square = 1 / z**2
        return (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680))) / z

    low, high = x + 8, x + n + 8
    shift_ratio = math.prod(x + n + k for k in range(8)) / math.prod(x + k for k in range(8))
    stirling = (low - 0.5) * jnp.log1p(n / low) + n * (jnp.log(high / x) - 1)
    return stirling + sum_series(high) - sum_series(low) - jnp.log(shift_ratio)


def split_log_logistic(x: Array) -> tuple[Array, Array]:
    """Return both terms of ``log logistic(x) = linear − log(1 + tail)``, to share the log.

    One branch serves both parts, which keeps the derivatives right at 0.
    """
    is_negative = x < 0
    return jnp.where(is_negative, x, 0), jnp.exp(jnp.where(is_negative, x, -x))
