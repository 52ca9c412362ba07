"""The random numbers of one sweep.

Every call to `jax.random` adds a copy of the generator to the program, which takes a quarter of
a second to compile (`jax.random.gamma`: over two). So a sweep draws all its uniforms in one call,
and the moves take slices.
"""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from clustglmm_jax._jax.fusion import prevent_fusion

GENERATOR = "philox4x32"
# JAX 0.10 cannot compile Philox for several devices, nor for NumPyro's parallel chains.
SHARDED_GENERATOR = "threefry2x32"
_MAX_ATTEMPTS = 64  # per gamma variate; each is rejected with probability below 0.05


def create_key(words: UInt32[Array, " 2"]) -> PRNGKeyArray:
    """Return a key of the fastest generator that compiles in the current context."""
    is_sharded = not jax.sharding.get_abstract_mesh().empty
    return jax.random.wrap_key_data(words, impl=SHARDED_GENERATOR if is_sharded else GENERATOR)


def offset_key(key: PRNGKeyArray, sweep: Array | int = 0, stream: Array | int = 0) -> PRNGKeyArray:
    """Use `key` as a counter: in both generators, keys are independent (Salmon et al. 2011)."""
    words = jax.random.key_data(key) + jnp.array([sweep, stream]).astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


class _Buffer:
    def __init__(self, values: Float[Array, " n"]) -> None:
        self._values, self._offset = values, 0

    def take(self, shape: tuple[int, ...]) -> Array:
        start, self._offset = self._offset, self._offset + math.prod(shape)
        return lax.slice(self._values, (start,), (self._offset,)).reshape(shape)


class RandomVariatePool:
    """A buffer of independent variates, each of which is returned at most once."""

    def __init__(self, key: PRNGKeyArray, uniform_count: int, normal_count: int) -> None:
        self._key = key
        uniforms = prevent_fusion(_sample_uniform(key, (uniform_count + normal_count,)))
        first, second = jnp.split(uniforms, [uniform_count])
        self._uniforms = _Buffer(first)
        self._normals = _Buffer(prevent_fusion(_convert_to_normal(second)))

    def uniform(self, *shape: int) -> Array:
        return self._uniforms.take(shape)

    def normal(self, *shape: int) -> Array:
        return self._normals.take(shape)

    def log_gamma(self, *shapes: Array) -> list[Array]:
        """Return logarithms of Gamma(shape, 1) variates, for several arrays of shapes at once.

        Marsaglia and Tsang's (2000) method gives Gamma(shape + 1); a power of a uniform reduces
        the shape by 1, in log space because the sparse weights' shapes are near 0.01.
        """
        flat = jnp.concatenate([shape.ravel() for shape in shapes])
        self._key = offset_key(self._key, stream=_MAX_ATTEMPTS)
        draws = _sample_log_gamma(self._key, flat + 1) + jnp.log(self.uniform(flat.size)) / flat
        arrays = jnp.split(draws, list(itertools.accumulate(x.size for x in shapes[:-1])))
        return [x.reshape(shape.shape) for x, shape in zip(arrays, shapes, strict=True)]


def _sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape, minval=2.0**-53)


def _convert_to_normal(uniform: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * uniform - 1)


def _sample_log_gamma(key: PRNGKeyArray, shape: Float[Array, " n"]) -> Float[Array, " n"]:
    scale = shape - 1 / 3

    def run_attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, is_done, draws = carry
        first, second = _sample_uniform(offset_key(key, stream=count), (2, len(shape)))
        normal = _convert_to_normal(first)
        cube = (1 + normal / jnp.sqrt(9 * scale)) ** 3
        is_accepted = jnp.log(second) < normal**2 / 2 + scale * (1 - cube + jnp.log(cube))
        return count + 1, is_done | is_accepted, jnp.where(is_done, draws, scale * cube)

    start = (jnp.array(0), ~jnp.isfinite(shape), shape)  # a NaN shape must not loop forever
    return jnp.log(lax.while_loop(lambda carry: ~carry[1].all(), run_attempt, start)[2])
