"""Give the components of every draw the same labels, within and across chains.

The method is Frühwirth-Schnatter's (2011): keep the draws with the modal number of filled
components, cluster their component-specific parameters as one set of points, and keep the draws
whose components fall in different clusters. As in Malsiner-Walli et al. (2016), k-means uses each
cluster's own Mahalanobis distance, because a small cluster's posterior is much wider.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.optimize import linear_sum_assignment

from clustglmm_jax.models.parameters import Draws

Points = Float[np.ndarray, "draw cluster feature"]
_MAX_MODE_DISTANCE = 3.0  # posterior SDs between two chains' means


class ChainReport(NamedTuple):
    """A row of `Fit.chains`. Shares are fractions of the chain's considered draws."""

    chain: int
    modal_clusters: int
    share_with_clusters: float  # with the number of clusters that is being identified
    share_identified: float  # and with labels that form a permutation
    status: str  # "used", "few draws" or "other mode"


class IdentificationOptions(NamedTuple):
    """The arguments of `Fit.identify`."""

    clusters: int | None = None
    chains: tuple[int, ...] | None = None
    burn: int = 0
    thin: int = 1
    columns: tuple[str, ...] | None = None

    def get_draw_indices(
        self, chain_count: int, draw_count: int
    ) -> tuple[Int[np.ndarray, "chain 1"], Int[np.ndarray, " draw"]]:
        """Return an index of the raw draws to consider."""
        chains = np.array(self.chains or range(chain_count))
        return chains[:, None], np.arange(self.burn, draw_count, self.thin)


class DrawSelection(NamedTuple):
    """Which raw draws and components make up the identified posterior."""

    chains: Int[np.ndarray, " chain"]
    draws: Int[np.ndarray, "chain draw"]
    components: Int[np.ndarray, "chain draw cluster"]
    reports: tuple[ChainReport, ...]
    considered_count: int

    @property
    def cluster_count(self) -> int:
        return self.components.shape[2]

    def select_draws(self, x: Shaped[np.ndarray, "chain draw ..."]) -> np.ndarray:
        return x[self.chains[:, None], self.draws]

    def select_components(self, x: Shaped[np.ndarray, "chain draw copy ..."]) -> np.ndarray:
        components = self.components if x.shape[2] > 1 else np.zeros(1, int)
        return x[self.chains[:, None, None], self.draws[..., None], components]

    def select_parameters(self, raw_draws: Draws) -> Draws:
        weights, *rest = map(self.select_components, raw_draws)
        return Draws(weights / weights.sum(2, keepdims=True), *rest)

    def reorder_clusters(self, order: Int[np.ndarray, " cluster"]) -> Self:
        return self._replace(components=self.components[..., order])


class _RelabeledChain(NamedTuple):
    """One chain's draws, relabeled."""

    draws: Int[np.ndarray, " draw"]
    components: Int[np.ndarray, "draw cluster"]
    is_permutation: Bool[np.ndarray, " draw"]  # the nearest centers form a permutation
    mean: Float[np.ndarray, "cluster feature"]
    variance: Float[np.ndarray, "cluster feature"]


def compute_default_features(
    draws: Draws, cluster_coefficient_count: int
) -> Float[np.ndarray, "chain draw component feature"]:
    """Stack all component-specific parameters but the weight, on scales that suit a normal."""
    features = [draws.coefficients[..., :cluster_coefficient_count]]
    variances = np.diagonal(draws.random_precision, axis1=-2, axis2=-1)
    with np.errstate(all="ignore"):
        features += [np.log(x) for x in (draws.precision, variances) if x.shape[2] > 1]
    return np.concatenate(features, axis=-1)


def identify_draws(
    features: Float[np.ndarray, "chain draw component feature"],
    weights: Float[np.ndarray, "chain draw component"],
    is_filled: Bool[np.ndarray, "chain draw component"],
    log_density: Float[np.ndarray, "chain draw"],
    is_considered: Bool[np.ndarray, "chain draw"],
    cluster_count: int | None,
) -> DrawSelection:
    """Identify `cluster_count` clusters, by default the modal number, in the considered draws.

    Chains that mostly have another number, or that are in another mode than the one with the
    highest `log_density`, are left out. Clusters are ordered by decreasing weight.
    """
    filled_counts = is_filled.sum(2)
    cluster_count = cluster_count or int(np.bincount(filled_counts[is_considered]).argmax())
    is_finite = (np.isfinite(features).all(3) | ~is_filled).all(2) & np.isfinite(log_density)
    is_eligible = is_considered & is_finite & (filled_counts == cluster_count)
    if not is_eligible.any():
        raise ValueError(
            f"No finite draw has {cluster_count} filled components. The draws have "
            f"{np.unique(filled_counts[is_considered]).tolist()}: choose one of these, or fit with "
            "clusters=."
        )

    relabeled = {}
    for chain in np.flatnonzero(is_eligible.any(1)).tolist():
        draws = np.flatnonzero(is_eligible[chain])
        components = np.nonzero(is_filled[chain, draws])[1].reshape(len(draws), cluster_count)
        points = features[chain, draws[:, None], components]
        relabeled[chain] = _relabel_chain(draws, components, points)
    # Where k-means mostly fails, use its best permutations; the convergence report flags this.
    is_unidentifiable = max(x.is_permutation.mean() for x in relabeled.values()) < 0.5
    is_usable = {chain: x.is_permutation | is_unidentifiable for chain, x in relabeled.items()}

    usable_counts = {chain: np.count_nonzero(mask) for chain, mask in is_usable.items()}
    candidates = [k for k in relabeled if 2 * usable_counts[k] >= max(usable_counts.values())]
    best_chain = max(candidates, key=lambda k: log_density[k, relabeled[k].draws].mean())
    matches = {k: _match_clusters(relabeled[best_chain], relabeled[k]) for k in candidates}
    orders = {k: order for k, (order, distance) in matches.items() if distance < _MAX_MODE_DISTANCE}

    reports = []
    for chain in np.flatnonzero(is_considered.any(1)).tolist():
        draw_count = is_considered[chain].sum()
        reports.append(
            ChainReport(
                chain,
                int(np.bincount(filled_counts[chain, is_considered[chain]]).argmax()),
                is_eligible[chain].sum() / draw_count,
                relabeled[chain].is_permutation.sum() / draw_count if chain in relabeled else 0.0,
                "used" if chain in orders else "other mode" if chain in candidates else "few draws",
            )
        )
    length = min(usable_counts[chain] for chain in orders)
    selection = DrawSelection(
        np.array(list(orders)),
        np.array([relabeled[k].draws[is_usable[k]][-length:] for k in orders]),
        np.array([relabeled[k].components[is_usable[k]][-length:, orders[k]] for k in orders]),
        tuple(reports),
        int(is_considered.sum()),
    )
    return selection.reorder_clusters(
        np.argsort(-selection.select_components(weights).mean((0, 1)))
    )


def _relabel_chain(draws: np.ndarray, components: np.ndarray, features: Points) -> _RelabeledChain:
    """Run k-means from the last draw, with each draw's components in distinct clusters."""
    # Labels seldom switch, so the step from draw to draw shows a feature's noise.
    noise = np.median(abs(np.diff(features, axis=0, prepend=features[-1:])), axis=(0, 1))
    points, rows = features / np.where(noise > 0, noise, 1), np.arange(len(draws))[:, None]
    order, is_permutation = _assign_points(
        np.stack([((points - x) ** 2).sum(2) for x in points[-1]], axis=1)
    )
    for _ in range(20):
        previous, clusters = order, points[rows, order].swapaxes(0, 1)
        order, is_permutation = _assign_points(
            np.stack([_compute_distances(points, x) for x in clusters], axis=1)
        )
        if (order == previous).all(1).mean() > 0.999:
            break
    features = features[rows, order]
    return _RelabeledChain(
        draws, components[rows, order], is_permutation, features.mean(0), features.var(0)
    )


def _compute_distances(points: Points, members: Float[np.ndarray, "draw feature"]) -> np.ndarray:
    """Return −2 log density of `points` under a normal that is fitted to `members`."""
    member_count, feature_count = members.shape
    residuals = members - members.mean(0)
    scatter = residuals.T @ residuals
    # The ridge keeps a short chain's covariance well away from singular.
    ridge = np.diag(np.diag(scatter) * feature_count / member_count + 1)
    inverse_root = np.linalg.inv(np.linalg.cholesky((scatter + ridge) / member_count))
    centered = (points - members.mean(0)).reshape(points.shape[0] * points.shape[1], feature_count)
    squares = ((centered @ inverse_root.T) ** 2).sum(1).reshape(points.shape[:2])
    return squares - 2 * np.log(np.diag(inverse_root)).sum()


def _assign_points(
    distances: Float[np.ndarray, "draw center point"],
) -> tuple[Int[np.ndarray, "draw center"], Bool[np.ndarray, " draw"]]:
    """Return each center's point in every draw, and whether all have their nearest center."""
    nearest = distances.argmin(1)
    is_permutation = (np.sort(nearest, axis=1) == np.arange(nearest.shape[1])).all(1)
    order = np.argsort(nearest, axis=1)
    for draw in np.flatnonzero(~is_permutation):
        order[draw] = linear_sum_assignment(distances[draw])[1]
    return order, is_permutation


def _match_clusters(
    reference: _RelabeledChain, candidate: _RelabeledChain
) -> tuple[Int[np.ndarray, " cluster"], float]:
    """Return the order that aligns with `reference`, and the largest distance in posterior SDs."""
    variance = reference.variance[:, None] + candidate.variance
    squares = (reference.mean[:, None] - candidate.mean) ** 2 / np.maximum(variance, 1e-300)
    rows, order = linear_sum_assignment(squares.sum(2))
    # The second factor allows for the noise in the mean of a very short chain.
    distance = np.sqrt(2 * squares[rows, order].max(initial=0)) / (1 + 50 / len(candidate.draws))
    return order, float(distance)
