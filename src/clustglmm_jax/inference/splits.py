"""Find the direction in which a set of points is most clearly two groups."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from clustglmm_jax._jax.linalg import AnyArray, invert_cholesky

START_COUNT = 24
_ITERATION_COUNT = 25


class Split(NamedTuple):
    gain: Float[AnyArray, ""]  # in log-likelihood, over one normal distribution
    is_moved: Bool[AnyArray, " point"]  # the members of the smaller group


@jax.jit
def find_bimodal_split(
    points: Float[Array, "feature point"],
    is_member: Bool[Array, " point"],
    directions: Float[Array, "start feature"],
) -> Split:
    """Fit two normals with one covariance to the members by EM, once from each direction.

    k-means cuts along the longest axis. Random effects absorb a gap between clusters, so that all
    axes are equally long, and only the shape of the distribution shows where to cut.

    On whitened points, groups with weights p and 1 − p whose means differ by d have the covariance
    ``I − p(1 − p)dd'``, so an iteration needs no matrix factorization.
    """
    count = jnp.maximum(is_member.sum(), 1)
    points = jnp.where(is_member, points, 0)
    points = (points - points.sum(1, keepdims=True) / count) * is_member
    covariance = points @ points.T / count
    points = invert_cholesky(covariance + jnp.diag(1e-9 * jnp.diag(covariance) + 1e-100)) @ points
    # The shrinkage keeps a set with fewer members than features from splitting perfectly.
    points /= jnp.sqrt(1 + len(points) / count)

    def run_em_step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        responsibilities = jax.nn.sigmoid(carry[0]) * is_member
        weight = responsibilities.sum(1, keepdims=True) / count
        weight = jnp.clip(weight, 0.5 / count, 1 - 0.5 / count)
        difference = responsibilities @ points.T / count / (weight * (1 - weight))
        squared_length = (difference**2).sum(1, keepdims=True)
        within = jnp.maximum(1 - weight * (1 - weight) * squared_length, 1e-6)
        projections = difference @ points
        log_odds = (projections - (0.5 - weight) * squared_length) / within
        log_odds += jnp.log(weight / (1 - weight))
        excess = (projections + weight * squared_length) ** 2 / within - projections**2
        terms = jax.nn.softplus(log_odds) + jnp.log1p(-weight) - jnp.log(within) / 2
        terms -= excess / (2 * squared_length + 1e-300)
        return log_odds, jnp.where(is_member, terms, 0).sum(1)

    # Half of the starts cut at the mean, and the others in a tail.
    thresholds = 1.5 * (jnp.arange(len(directions))[:, None] % 2)
    projections = directions @ points / jnp.sqrt((directions**2).sum(1, keepdims=True))
    start = 20 * (projections - thresholds), jnp.zeros(len(directions))
    log_odds, gains = lax.fori_loop(0, _ITERATION_COUNT, run_em_step, start)
    best = jnp.argmax(jnp.nan_to_num(gains, nan=-jnp.inf))
    # Starts reach both mirror images of a split, and rounding alone decides between their gains.
    is_upper = (log_odds[best] > 0) & is_member
    return Split(gains[best], is_upper ^ (is_member & (2 * is_upper.sum() > count)))
