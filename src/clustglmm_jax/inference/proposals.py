"""Changes of a partition that the search tries, as pure functions of fixed shape.

Each returns a state whose evaluation is stale until the next update of the surrogate.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from clustglmm_jax._jax.linalg import AnyArray, invert_cholesky
from clustglmm_jax._jax.variates import RandomVariatePool, create_key, offset_key
from clustglmm_jax.inference import evidence, splits, surrogate
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.kernels import coefficients, variances
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import PriorArrays, select_components
from clustglmm_jax.models.state import State, build_membership

AUTOMATIC = -1  # as a `Request.parent`
_STREAM_OFFSET = 2**20  # beyond the random streams of a sweep
_LLOYD_ITERATION_COUNT, _OUTLIER_DIRECTION_COUNT = 10, 50

Features = Float[Array, "feature subject"]
Members = Bool[Array, " subject"]


class SearchStatistics(NamedTuple):
    """What the search needs to know of a state, under the surrogate."""

    log_joint: Float[AnyArray, "component subject"]
    scores: Float[AnyArray, "coefficient subject"]  # for the coefficients of the subject's cluster
    curvature: Float[AnyArray, "component coefficient coefficient"]
    complexity_penalty: Float[AnyArray, ""]
    sizes: Int[AnyArray, " component"]


class Request(NamedTuple):
    """The options of a proposal.

    Attributes
    ----------
    parent, child
        The component that is deleted or split, and the first empty one that a split fills.
    count
        The number of groups for k-means, or the rank of the cluster to split at its gap, from 0.
    index
        Selects the random stream, among the proposals from one state.
    deactivates_empty
        Give weight 0 to a component that is left empty, so that no sweep can fill it.
    """

    parent: Int[AnyArray, ""]
    child: Int[AnyArray, ""]
    count: Int[AnyArray, ""]  # type: ignore[assignment]
    index: Int[AnyArray, ""]  # type: ignore[assignment]
    deactivates_empty: Bool[AnyArray, ""]


@jax.jit
def compute_statistics(data: Data, hyper: PriorArrays, chain: Chain) -> SearchStatistics:
    data, tuning, state = variances.apply_expected_weights(data, chain.tuning, chain.state)
    size = data.structure.cluster_coefficient_count
    curvature, effects_jacobian = coefficients.compute_geometry(data, hyper, tuning, state)
    curvature = curvature[:, :size, :size]
    prior_curvature = coefficients.compute_prior_curvature(data.structure, hyper, state)[:, :size]
    return SearchStatistics(
        surrogate.compute_conditional(data, tuning.surrogate, state.parameters).log_joint,
        coefficients.evaluate_subjects(data, effects_jacobian, state)[1][:size],
        curvature,
        evidence.compute_complexity_penalty(data, hyper, state, curvature, prior_curvature),
        build_membership(data, state.labels).sum(1).astype(int),
    )


@jax.jit
def delete_component(
    data: Data, hyper: PriorArrays, chain: Chain, statistics: SearchStatistics, request: Request
) -> State:
    """Move the members of the parent, by default the most redundant, to their next best."""
    log_joint, labels, is_filled = statistics.log_joint, chain.state.labels, statistics.sizes > 0
    components, log_weights = jnp.arange(len(is_filled)), chain.state.parameters.log_weights

    def compute_log_likelihood(deleted: Array) -> Array:
        is_kept = is_filled & (components != deleted)
        terms = jax.nn.logsumexp(log_joint, 0, where=is_kept[:, None])
        return jnp.sum(terms - jax.nn.logsumexp(log_weights, where=is_kept), where=data.is_present)

    def find_redundant_component() -> Array:
        return jnp.where(is_filled, lax.map(compute_log_likelihood, components), -jnp.inf).argmax()

    parent = lax.cond(request.parent == AUTOMATIC, find_redundant_component, lambda: request.parent)
    is_remaining = is_filled & (components != parent)
    best = jnp.where(is_remaining[:, None], log_joint, -jnp.inf).argmax(0)
    return _relabel_state(
        data, chain, jnp.where(labels == parent, best, labels), components, request
    )


@jax.jit
def split_by_k_means(
    data: Data, hyper: PriorArrays, chain: Chain, statistics: SearchStatistics, request: Request
) -> State:
    """Split the parent, by default that of a random subject. Groups may end up empty."""
    components = jnp.arange(len(statistics.sizes))
    uniforms = _create_variates(chain, request, len(components) + 1, 0).uniform(len(components) + 1)
    parent = request.parent
    parent = jnp.where(parent == AUTOMATIC, _draw_index(statistics.sizes, uniforms[-1]), parent)
    is_member, features = _compute_features(data, chain.state, statistics, parent)

    def add_seed(group: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:  # k-means++
        centers, squares = carry
        center = features[:, _draw_index((squares + 1e-300) * is_member, uniforms[group])]
        new = ((features - center[:, None]) ** 2).sum(0)
        return centers.at[group].set(center), jnp.where(group == 0, new, jnp.minimum(squares, new))

    def assign_groups(centers: Array, is_used: Array) -> Int[Array, " subject"]:
        distances = (centers**2).sum(1, keepdims=True) - 2 * centers @ features
        return jnp.where(is_used[:, None], distances, jnp.inf).argmin(0)

    def update_groups(_: Array, groups: Array) -> Array:
        members = ((groups == components[:, None]) & is_member).astype(float)
        sizes = members.sum(1)
        return assign_groups(members @ features.T / jnp.maximum(sizes, 1)[:, None], sizes > 0)

    start = jnp.zeros((len(components), len(features))), jnp.ones(len(is_member))
    centers, _ = lax.fori_loop(0, request.count, add_seed, start)
    groups = assign_groups(centers, components < request.count)
    groups = lax.fori_loop(0, _LLOYD_ITERATION_COUNT, update_groups, groups)
    labels = jnp.where(is_member & (groups > 0), request.child + groups - 1, chain.state.labels)
    is_child = (components >= request.child) & (components < request.child + request.count - 1)
    return _relabel_state(data, chain, labels, jnp.where(is_child, parent, components), request)


@jax.jit
def split_at_gap(
    data: Data, hyper: PriorArrays, chain: Chain, statistics: SearchStatistics, request: Request
) -> State:
    """Split the cluster that has rank `request.count` by how clearly it is bimodal."""
    feature_count = len(_compute_features(data, chain.state, statistics, jnp.array(0))[1])
    variates = _create_variates(chain, request, 0, splits.START_COUNT * feature_count)
    directions = variates.normal(splits.START_COUNT, feature_count)

    def find_split(is_member: Members, features: Features) -> splits.Split:
        return splits.find_bimodal_split(features, is_member, directions)

    return _apply_ranked_split(data, chain, statistics, request, find_split, min_size=3)


@jax.jit
def split_off_outliers(
    data: Data, hyper: PriorArrays, chain: Chain, statistics: SearchStatistics, request: Request
) -> State:
    """Open a cluster for the few subjects that stand out most in one direction.

    Halving a large cluster would not find a small one at its edge.
    """
    return _apply_ranked_split(data, chain, statistics, request, _find_outlying_group, min_size=1)


def _find_outlying_group(is_member: Members, features: Features) -> splits.Split:
    """Find the group that gains most from a separate mean, if the rest are standard normal."""
    member_count, subject_count = is_member.sum(), len(is_member)
    lengths = jnp.sqrt((features**2).sum(0)) + 1e-12
    _, farthest = lax.top_k(lengths, min(_OUTLIER_DIRECTION_COUNT, subject_count))
    projections = (features[:, farthest] / lengths[farthest]).T @ features
    projections = jnp.where(is_member, projections, -jnp.inf)
    largest, _ = lax.top_k(projections, -(-subject_count // 5))
    sizes = np.arange(1, largest.shape[1] + 1)
    gains = largest.cumsum(1) ** 2 / sizes / 2 - sizes * (jnp.log(member_count / sizes) + 1)
    is_valid = (5 * (sizes - 1) < member_count) & is_member[farthest, None]
    gains = jnp.where(is_valid, gains, -jnp.inf)
    best, last = jnp.unravel_index(gains.argmax(), gains.shape)
    return splits.Split(gains.max(), is_member & (projections[best] >= largest[best, last]))


def _apply_ranked_split(
    data: Data,
    chain: Chain,
    statistics: SearchStatistics,
    request: Request,
    find_split: Callable[[Members, Features], splits.Split],
    min_size: int,
) -> State:
    """Find a split of each cluster, and make the one whose gain has rank `request.count`."""
    count, labels = len(statistics.sizes), chain.state.labels
    is_candidate = statistics.sizes >= min_size
    parents = jnp.flatnonzero(is_candidate, size=count)

    def evaluate_split(index: Array, best: splits.Split) -> splits.Split:
        parent = parents[index]
        gain, is_moved = find_split(*_compute_features(data, chain.state, statistics, parent))
        gain = jnp.nan_to_num(gain, nan=-1e300, neginf=-1e300)
        return splits.Split(best.gain.at[parent].set(gain), best.is_moved | is_moved)

    start = splits.Split(jnp.full(count, -jnp.inf), jnp.zeros(len(labels), bool))
    gains, is_moved = lax.fori_loop(0, is_candidate.sum(), evaluate_split, start)
    parent = jnp.argsort(-gains)[request.count]
    sources = jnp.arange(count).at[request.child].set(parent)
    labels = jnp.where(is_moved & (labels == parent), request.child, labels)
    return _relabel_state(data, chain, labels, sources, request)


def _compute_features(
    data: Data, state: State, statistics: SearchStatistics, parent: Array
) -> tuple[Members, Features]:
    """Return a cluster's members, and their scores for its parameters in standard units."""
    structure, is_member = data.structure, (state.labels == parent) & data.is_present
    member_count = jnp.maximum(is_member.sum(), 1)
    features = [invert_cholesky(statistics.curvature[parent] / member_count) @ statistics.scores]
    if "sigma" in structure.varying:
        squares = (
            -2
            * state.parameters.precision[parent, :, None]
            * state.evaluation.unnormalized_log_prob
        )
        row_counts = data.counts[structure.has_sigma] + 1
        ratios = (squares[structure.has_sigma] + 1) / row_counts
        features.append(jnp.log(ratios) * jnp.sqrt(row_counts / 2))
    if "covariance" in structure.varying:
        sds = jnp.std(state.effects, 1, keepdims=True, where=is_member)
        features.append(abs(state.effects) / (sds + 1e-12))
    return is_member, jnp.where(is_member, jnp.nan_to_num(jnp.vstack(features)), 0)


def _relabel_state(
    data: Data, chain: Chain, labels: Array, sources: Array, request: Request
) -> State:
    """Set the labels, and start each component as a copy of its entry in `sources`."""
    parameters = select_components(chain.state.parameters, sources)
    is_active = build_membership(data, labels).any(1) | ~request.deactivates_empty
    log_weights = jnp.where(is_active, parameters.log_weights, -jnp.inf)
    parameters = parameters._replace(log_weights=log_weights)
    return chain.state._replace(parameters=parameters, labels=labels.astype(jnp.int32))


def _create_variates(
    chain: Chain, request: Request, uniform_count: int, normal_count: int
) -> RandomVariatePool:
    key = offset_key(create_key(chain.key), chain.sweep_count, _STREAM_OFFSET + request.index)
    return RandomVariatePool(key, uniform_count, normal_count)


def _draw_index(weights: Float[Array, " n"], uniform: Array) -> Int[Array, ""]:
    cumulative = jnp.cumsum(weights)
    return (cumulative < uniform * cumulative[-1]).sum()
