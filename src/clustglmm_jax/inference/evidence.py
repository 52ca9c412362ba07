"""The evidence of one posterior mode by Laplace's method, in pure functions of fixed shape."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from clustglmm_jax._jax.linalg import AnyArray, compute_half_log_det, invert_cholesky_factors
from clustglmm_jax.inference.quadrature import build_lattice_rule
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal import ClusterParameters, compute_log_marginal_from
from clustglmm_jax.models.parameters import Parameters, PriorArrays, sum_by_copy
from clustglmm_jax.models.state import State, build_membership, sum_over_subjects

_LATTICE_SIZE = 32
_MODE_TOLERANCE = 0.01
_CLUSTER_PENALTY = 1.5  # twice the log prior odds against one more cluster


class MarginalLikelihood(NamedTuple):
    """The mixture's likelihood at one point, with labels and random effects integrated out."""

    log_likelihood: Float[AnyArray, ""]  # less `Layout.constants`
    probabilities: Float[AnyArray, "component subject"]  # 0 for padding subjects


def average_draws(
    data: Data, draws: Parameters, sizes: Float[Array, "draw component"]
) -> Parameters:
    """Return the mean of consecutive recorded draws. Components that end empty get weight 0."""
    is_filled = (sizes > 0).astype(float)

    def average_filled(values: Array) -> Array:
        weights = (sum_by_copy(is_filled.T, values.shape[1]).T > 0) + 1e-100
        return jnp.einsum("dk,dk...->k...", weights / weights.sum(0), values)

    def invert_matrices(matrices: Array) -> Array:
        root = invert_cholesky_factors(matrices)
        return root.mT @ root

    counts = sizes.mean(0) * is_filled[-1]
    coefficients = average_filled(draws.coefficients)
    is_cluster_specific = (
        np.arange(data.structure.coefficient_count) < data.structure.cluster_coefficient_count
    )
    return jax.tree.map(lambda x: x[-1], draws)._replace(
        log_weights=jnp.log(counts / counts.sum()),
        coefficients=jnp.where(is_cluster_specific, coefficients, draws.coefficients.mean(0)),
        precision=jnp.exp(average_filled(jnp.log(draws.precision))),
        random_precision=invert_matrices(average_filled(invert_matrices(draws.random_precision))),
    )


@jax.jit
def compute_marginal_likelihood(
    data: Data, hyper: PriorArrays, parameters: Parameters
) -> MarginalLikelihood:
    """Integrate over one fixed lattice, so that its error largely cancels between points.

    `parameters` has cutpoints, not their log gaps. Components of weight 0 are skipped.
    """
    structure, subject_count = data.structure, data.counts.shape[1]
    rule = build_lattice_rule(max(structure.non_gaussian_count, 1), _LATTICE_SIZE)
    start = jnp.zeros((structure.effect_count, subject_count))
    is_active = parameters.log_weights > -jnp.inf
    components = jnp.flatnonzero(is_active, size=structure.component_count)

    def integrate_component(index: Array, log_joint: Array) -> Array:
        component = components[index]
        arrays = parameters.coefficients, parameters.precision, parameters.random_precision
        cluster = ClusterParameters(*(x[component % len(x)][..., None] for x in arrays))
        subjects = jnp.arange(subject_count)
        _, values = compute_log_marginal_from(data, cluster, start, subjects, rule, _MODE_TOLERANCE)
        values = jnp.fmax(values, -1e100) + parameters.log_weights[component]
        return log_joint.at[component].set(values)

    log_joint = jnp.full((structure.component_count, subject_count), -jnp.inf)
    log_joint = lax.fori_loop(0, is_active.sum(), integrate_component, log_joint)
    marginal = jax.nn.logsumexp(log_joint, axis=0)
    probabilities = jnp.where(data.is_present, jnp.exp(log_joint - marginal), 0)
    return MarginalLikelihood(sum_over_subjects(data, marginal), probabilities)


def compute_complexity_penalty(
    data: Data,
    hyper: PriorArrays,
    state: State,
    curvature: Float[Array, "component coefficient coefficient"],
    prior_curvature: Float[Array, "copy coefficient"],
) -> Float[Array, ""]:
    """Return the log-likelihood at the mode less the log evidence, for the filled components.

    Shared parameters are left out: they cost about the same under every partition.
    """
    structure, effect_count = data.structure, data.structure.effect_count
    sizes = build_membership(data, state.labels).sum(1)
    deviations = (state.parameters.coefficients - hyper.coefficient_mean)[
        :, : structure.cluster_coefficient_count
    ]
    penalty = 2 * compute_half_log_det(curvature)
    penalty += (prior_curvature * deviations**2 - jnp.log(prior_curvature)).sum(1)
    penalty += jnp.log1p(sizes) + _CLUSTER_PENALTY
    if "sigma" in structure.varying:
        row_counts = data.counts[structure.has_sigma].sum(1)[:, None] * sizes / sizes.sum()
        penalty += jnp.log1p(row_counts / 2 / hyper.precision_shape).sum(0)
    if "covariance" in structure.varying:
        penalty += effect_count * (effect_count + 1) / 2 * jnp.log1p(sizes / hyper.random_df)
    return jnp.where(sizes > 0, penalty, 0).sum() / 2
