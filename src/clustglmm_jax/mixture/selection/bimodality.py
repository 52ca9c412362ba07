"""Test if neighboring clusters are two groups or one skewed, flat or long-tailed distribution.

Normal random effects cannot absorb such shapes, so a mixture gains evidence by partitioning them.
Each subject of two neighboring clusters gets a position on the line through their coefficients.
Two point masses, and three unimodal distributions with as many parameters, are then fitted to the
positions by maximum likelihood, each with normal noise. Subject variances are excluded from
the positions: the mixture raises those of subjects between its clusters, which creates a false gap.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import entr, ndtr
from jaxtyping import Array, Float

from clustglmm_jax._jax.linalg import AnyArray, invert_cholesky
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.tuning import Surrogate
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Parameters, PriorArrays, unconstrain

_NODES = np.linspace(-3.6, 3.6, 25)  # standard normal quantiles at which a distribution has mass
_TWO_POINTS, _SKEWED, _LONG_TAILED, _FLAT = range(4)
_TAIL_EXPONENT = 0.25  # h of Tukey's g-and-h distribution; its fourth moment is then infinite
_OUTLIER_DENSITY = 0.01  # expected outliers in each SD of a subject's position
# Relative to the pooled variance within the two clusters. Subjects with identical values would
# otherwise give an unbounded likelihood to whichever shape has a spike.
_MIN_NOISE_VARIANCE = 0.06
_PRIOR_SUBJECT_COUNT = 4  # prior weight that shrinks each cluster's variance to the pooled one
_MIN_UNEQUAL_DISTANCE = 2.5  # between the means, over the sum of the two SDs
_MAX_RESIDUAL_SDS = 4.0
_ITERATION_COUNT = 30


class NeighborStatistics(NamedTuple):
    """For each component and its nearest neighbor; infinite for a component of weight 0."""

    bimodality: Float[AnyArray, " component"]  # log-likelihood ratio of two groups to one
    resolution: Float[AnyArray, " component"]  # fraction of the label entropy that data remove


@jax.jit
def compare_neighbors(
    data: Data,
    hyper: PriorArrays,
    expansion: Surrogate,
    mean: Parameters,
    probabilities: Float[Array, "component subject"],
) -> NeighborStatistics:
    is_filled = mean.log_weights > -jnp.inf
    confusion = probabilities @ jnp.log(probabilities + 1e-300).T
    is_other = is_filled & ~np.eye(len(is_filled), dtype=bool)
    neighbors = jnp.where(is_other, confusion, -jnp.inf).argmax(1)

    def evaluate_log_joint(fraction: Array) -> Array:
        interpolated = mean.coefficients + fraction * (
            mean.coefficients[neighbors] - mean.coefficients
        )
        parameters = mean._replace(
            coefficients=unconstrain(data.structure, interpolated),
            log_weights=jnp.zeros(len(interpolated)),
        )
        return surrogate.compute_conditional(data, expansion, parameters).log_joint

    # The surrogate's log-likelihood is quadratic along the line, so three values determine it.
    start, middle, end = lax.map(evaluate_log_joint, jnp.array([0, 0.5, 1]))
    precisions = jnp.maximum(4 * (2 * middle - start - end), 1e-9)
    positions = 0.5 + (end - start) / precisions

    def compare_pair(component: Array) -> NeighborStatistics:
        pair = probabilities[jnp.stack([component, neighbors[component]])]
        weights = pair.sum(0)
        prior_entropy = entr(pair.sum(1) / weights.sum()).sum() * weights.sum()
        remaining_entropy = (entr(pair).sum(0) - entr(weights)).sum()
        bimodality = compute_bimodality(positions[component], precisions[component], pair)
        return NeighborStatistics(bimodality, 1 - remaining_entropy / prior_entropy)

    empty_statistics = NeighborStatistics(jnp.array(jnp.inf), jnp.array(jnp.inf))
    return lax.map(
        lambda k: lax.cond(is_filled[k], compare_pair, lambda _: empty_statistics, k),
        jnp.arange(len(is_filled)),
    )


def compute_bimodality(
    positions: Float[Array, " subject"],
    precisions: Float[Array, " subject"],
    probabilities: Float[Array, "2 subject"],
) -> Float[Array, ""]:
    """Return the log-likelihood of two groups, near 0 and 1, minus the best unimodal one."""
    weights = probabilities.sum(0) * (precisions > 1e-6)
    positions = jnp.where(weights > 0, positions, 0)
    precisions = jnp.where(weights > 0, precisions, 1)
    members = probabilities * (weights > 0)
    sizes = members.sum(1)
    upper_fraction = sizes[1] / sizes.sum()
    means, square_sums = _compute_robust_moments(positions, precisions, members)
    pooled_variance = square_sums.sum() / sizes.sum() + 1e-12
    precisions /= pooled_variance
    # The same floor under every density keeps one outlying subject from dominating.
    log_outlier_density = jnp.log(_OUTLIER_DENSITY * jnp.sqrt(precisions) / weights.sum())

    def compute_log_densities(kind: Array, parameters: Array) -> Array:
        location, log_scale, log_noise, shape = parameters
        atoms, widths, log_masses = _discretize_distribution(kind, shape)
        variance = (_MIN_NOISE_VARIANCE + jnp.exp(2 * log_noise)) / precisions + (
            jnp.exp(log_scale) * widths[:, None]
        ) ** 2
        residuals = positions - location - jnp.exp(log_scale) * atoms[:, None]
        terms = log_masses[:, None] - (residuals**2 / variance + jnp.log(variance)) / 2
        return jnp.logaddexp(jax.nn.logsumexp(terms, axis=0), log_outlier_density)

    def maximize_likelihood(kind: Array) -> Array:
        """Levenberg-Marquardt, with the outer product of the scores as the curvature."""

        def take_step(_: Array, carry: tuple) -> tuple:
            trial, damping, best = carry
            scores, values = jax.jacfwd(
                lambda x: (compute_log_densities(kind, x),) * 2, has_aux=True
            )(trial)
            evaluated = trial, weights @ values, weights @ scores, scores.T * weights @ scores
            is_better = evaluated[1] > best[1]
            best = jax.tree.map(lambda x, y: jnp.where(is_better, x, y), evaluated, best)
            point, _, gradient, curvature = best
            damping *= jnp.where(is_better, 0.4, 5)
            root = invert_cholesky(curvature + damping * jnp.diag(jnp.diag(curvature) + 1e-3))
            return point + jnp.clip(root.T @ root @ gradient, -1, 1), damping, best

        log_sd = jnp.log(upper_fraction * (1 - upper_fraction)) / 2
        start = jnp.where(
            kind == _TWO_POINTS,
            jnp.array([0, 0, 0, jnp.log(upper_fraction / (1 - upper_fraction))]),
            jnp.array([upper_fraction, log_sd, -0.2, 0.5 - upper_fraction]),
        )
        best = start, jnp.array(-jnp.inf), jnp.zeros(4), jnp.eye(4)
        return lax.fori_loop(0, _ITERATION_COUNT, take_step, (start, jnp.array(0.3), best))[2][1]

    log_likelihoods = lax.map(maximize_likelihood, jnp.arange(4))
    # Groups of unequal spread would fit a skewed shape too, so they count only if far apart.
    variances = (square_sums / pooled_variance + _PRIOR_SUBJECT_COUNT) / (
        sizes + _PRIOR_SUBJECT_COUNT
    )
    cluster_variances = variances[:, None] / precisions
    terms = (positions - means[:, None]) ** 2 / cluster_variances + jnp.log(cluster_variances)
    terms = jnp.vstack([jnp.log(sizes / sizes.sum())[:, None] - terms / 2, log_outlier_density])
    sds = jnp.sqrt(variances * sizes / (members @ precisions))
    is_separated = abs(means[1] - means[0]) > _MIN_UNEQUAL_DISTANCE * sds.sum()
    unequal_log_likelihood = jnp.where(
        is_separated, weights @ jax.nn.logsumexp(terms, axis=0) - 1, -jnp.inf
    )
    return (
        jnp.fmax(log_likelihoods[_TWO_POINTS], unequal_log_likelihood)
        - log_likelihoods[_SKEWED:].max()
    )


def _compute_robust_moments(
    positions: Float[Array, " subject"],
    precisions: Float[Array, " subject"],
    members: Float[Array, "2 subject"],
) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
    """Return each cluster's mean and sum of squares, with large residuals clipped."""

    def update_moments(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        means, square_sums = carry
        bound = _MAX_RESIDUAL_SDS * jnp.sqrt(square_sums.sum() / members.sum() / precisions)
        residuals = jnp.clip(positions - means[:, None], -bound, bound)
        weighted = members * precisions * residuals
        return means + weighted.sum(1) / (members @ precisions), (weighted * residuals).sum(1)

    # At the start, one SD is half the distance between the clusters.
    return lax.fori_loop(0, 10, update_moments, (jnp.array([0.0, 1.0]), members @ precisions / 4))


def _discretize_distribution(kind: Array, shape: Array) -> tuple[Array, Array, Array]:
    """Return a distribution's atoms, the SD of a normal kernel at each, and their log masses.

    The unimodal ones are increasing functions of a standard normal z, scaled to variance 1, with a
    skewness parameter g in (−1, 1): ``(exp(gz) − 1) / g``; that times ``exp(hz²/2)``; and
    ``Φ(z − g)``, which is uniform at g = 0.
    """
    g, log_masses = jnp.tanh(shape) + 1e-9, jax.nn.log_softmax(-(_NODES**2) / 2)
    tails = jnp.where(kind == _LONG_TAILED, np.exp(_TAIL_EXPONENT * _NODES**2 / 2), 1)
    atoms = jnp.where(kind == _FLAT, ndtr(_NODES - g), jnp.expm1(g * _NODES) / g * tails)
    atoms -= jnp.exp(log_masses) @ atoms
    atoms /= jnp.sqrt(jnp.exp(log_masses) @ atoms**2)
    is_upper = _NODES > 0
    two_masses = jax.nn.log_softmax(is_upper * (shape + np.log(np.sum(~is_upper) / is_upper.sum())))
    return jax.tree.map(
        lambda two_points, unimodal: jnp.where(kind == _TWO_POINTS, two_points, unimodal),
        (is_upper * 1.0, np.zeros(len(_NODES)), two_masses),
        (atoms, jnp.asarray(jnp.gradient(atoms)) / 2, log_masses),
    )
