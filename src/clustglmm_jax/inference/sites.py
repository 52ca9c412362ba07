"""The sampler's arrays and density as NumPyro sites."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution, constraints


class PlaceholderDistribution(Distribution):
    """A site whose density is counted elsewhere. Every draw is `start`, so chains begin there."""

    pytree_data_fields = ("start",)

    def __init__(self, start: Array) -> None:
        self.start = jnp.asarray(start)
        super().__init__(event_shape=self.start.shape)

    @property
    def support(self) -> constraints.Constraint:
        is_real = jnp.issubdtype(self.start.dtype, jnp.floating)
        return constraints.independent(
            constraints.real if is_real else constraints.nonnegative_integer, self.start.ndim
        )

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.start, (*sample_shape, *self.event_shape))

    def log_prob(self, value: Array) -> Array:
        return jnp.zeros(value.shape[: value.ndim - self.start.ndim])


def flatten_sites(prefix: str, tree: Any) -> dict[str, Array]:
    """Return the leaves of `tree` by site name. Empty leaves need no site."""
    return {
        _format_site_name(prefix, path): x for path, x in jax.tree.leaves_with_path(tree) if x.size
    }


def unflatten_sites(prefix: str, template: Any, sites: dict[str, Array]) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: sites[_format_site_name(prefix, path)] if x.size else x, template
    )


def declare_sites(prefix: str, start: Any) -> Any:
    """Declare a placeholder site for each leaf, and return the tree of their values."""
    sites = {
        name: numpyro.sample(name, PlaceholderDistribution(x))
        for name, x in flatten_sites(prefix, start).items()
    }
    return unflatten_sites(prefix, start, jax.tree.map(jnp.asarray, sites))


def derive_sweep_key(key: PRNGKeyArray, generator: Any) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=generator)


def _format_site_name(prefix: str, path: tuple) -> str:
    return f"{prefix}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
