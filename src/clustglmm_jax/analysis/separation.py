"""The parameters that separate the clusters, and warnings of unmodeled continuous variation.

Everything here is computed from a quadratic expansion of each subject's log-likelihood, at the
posterior mean and in the subject's most probable cluster.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.initial_state import initialize_chain
from clustglmm_jax.models.parameters import Draws, unconstrain
from clustglmm_jax.models.structure import OutcomeIndices
from clustglmm_jax.posterior.identified import IdentifiedPosterior

_DOMINANT_SHARE = 0.5
_MAX_SUBJECT_COUNT = 4000  # larger datasets are subsampled evenly
_MAX_BLOCK_ENTRY_COUNT = 2**22

BySubject = Float[np.ndarray, "subject coefficient"]
CoefficientMatrix = Float[np.ndarray, "coefficient coefficient"]


@dataclass(frozen=True)
class Separation:
    """The table of `Fit.separation` and the cautions based on it, with cached intermediates."""

    identified: IdentifiedPosterior

    @cached_property
    def table(self) -> pd.DataFrame:
        """The table of `Fit.separation`, and the `position` of each coefficient."""
        dataset = self.identified.dataset
        outcomes = zip(
            dataset.design.regressions, dataset.layout.data.structure.outcomes, strict=True
        )
        rows = [
            (regression.name, *row)
            for index, (regression, slots) in enumerate(outcomes)
            for row in self._measure_outcome(index, regression, slots)
        ]
        columns = ["outcome", "term", "position", "separation"]
        table = pd.DataFrame(rows, columns=columns).set_index(["outcome", "term"])
        return table.assign(share=table["separation"] ** 2 / (table["separation"] ** 2).sum())

    def list_cautions(self) -> list[str]:
        """Return a message if residual variances or missing random slopes explain the clusters."""
        table, design = self.table, self.identified.dataset.design
        is_sigma = (table.index.get_level_values("term") == "sigma") & (table["position"] < 0)
        if (share := table.loc[is_sigma, "share"].sum()) > _DOMINANT_SHARE:
            name, _ = table.loc[is_sigma, "share"].idxmax()
            outcome = design.get_regression(name).outcome
            hint = "varying='cutpoints'"
            hint += " and subject_variance=True" * (not outcome.subject_variance)
            return [
                f"The clusters differ mainly in the residual variance of {name!r} ({share:.0%} of "
                "fit.separation() is in sigma), which often varies continuously between subjects. "
                f"Fit again with {hint}, or leave out the number of clusters."
            ]
        slopes = table[table["position"].isin(self._find_slopes_without_effects())]
        if slopes["share"].sum() > _DOMINANT_SHARE:
            largest_index = slopes["share"].argmax()
            name, term = slopes.index[largest_index]
            position = slopes["position"].iloc[largest_index]
            # Each cluster beyond the first gains about 1 from its weight and slope by chance alone.
            if self._compare_with_random_slope(position) < len(self._point_estimate.weights) - 1:
                return [
                    f"The clusters differ mainly in the slope of {name!r} on {term}, and one "
                    "population with a random slope explains that as well. Add the term to "
                    "random=, or leave out the number of clusters."
                ]
        return []

    def _measure_outcome(
        self, index: int, regression: Regression, slots: OutcomeIndices
    ) -> list[tuple[Any, ...]]:
        """Return the term, position (−1 unless it is a coefficient) and separation of each row."""
        estimate, data = self._point_estimate, self.identified.dataset.layout.data
        rows = self._measure_coefficients(regression, slots)
        if regression.family.has_sigma:
            counts = data.counts[index]
            variance = 1 / (2 * max(counts[counts > 0].mean() - len(slots.effects), 1))
            if slots.has_subject_variance:
                nu = np.exp(estimate.coefficients[:, slots.coefficients[-1]].max())
                variance += special.polygamma(1, nu / 2) / 4
            between_sd = self._compute_between_sd(np.log(estimate.precision[:, index]) / 2)
            rows.append(("sigma", -1, between_sd / np.sqrt(variance)))
        if len(estimate.random_precision) > 1:
            variances = np.diagonal(np.linalg.inv(estimate.random_precision), axis1=1, axis2=2)
            for name, position in zip(regression.effect_names, slots.effects, strict=True):
                log_sds = np.log(variances[:, position - data.structure.coefficient_count]) / 2
                between_sd = self._compute_between_sd(log_sds)
                # One normal value estimates the log of its SD with variance ½ at best.
                rows.append((f"random SD of {name}", -1, between_sd * np.sqrt(2)))
        return rows

    def _measure_coefficients(
        self, regression: Regression, slots: OutcomeIndices
    ) -> list[tuple[Any, ...]]:
        """Standardize the outcome's cluster coefficients in order, each net of those before it."""
        cluster_coefficient_count = (
            self.identified.dataset.layout.data.structure.cluster_coefficient_count
        )
        names = ["cutpoints"] * regression.cutpoint_count
        names += [
            term for term in regression.coefficient_terms for _ in range(regression.term_size)
        ]
        names += [x.name for x in regression.outcome.extra_parameters]
        terms = np.array(names, object)
        positions = np.array(slots.cutpoints + slots.coefficients, int)
        is_included = (positions < cluster_coefficient_count) & (terms != "nu")
        terms, positions = terms[is_included], positions[is_included]
        scales, covariance = self._estimator_covariance
        root = np.linalg.cholesky(np.linalg.inv(covariance[np.ix_(positions, positions)]))
        scaled = self._point_estimate.coefficients[:, positions] * scales[positions]
        standardized = (scaled @ root).T
        variances = np.array([self._compute_between_sd(x) ** 2 for x in standardized])
        return [
            (name, positions[terms == name][0], np.sqrt(variances[terms == name].sum()))
            for name in dict.fromkeys(terms)
        ]

    def _compute_between_sd(self, values: Float[np.ndarray, " copy"]) -> float:
        if len(values) == 1:
            return 0.0
        weights = self._point_estimate.weights
        return float(np.sqrt(weights @ (values - weights @ values) ** 2))

    def _find_slopes_without_effects(self) -> list[int]:
        """Return the positions of terms that vary within subjects and have no random effect."""
        dataset, positions = self.identified.dataset, []
        for regression, slots in zip(
            dataset.design.regressions, dataset.layout.data.structure.outcomes, strict=True
        ):
            if not (slopes := set(regression.cluster_terms) - set(regression.random.names)):
                continue
            rows, _, codes = dataset.select_observed_rows(regression)
            columns = regression.cluster.build_matrix(rows)
            _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
            is_time_varying = (columns != columns[first_indices[inverse]]).any(0)
            slopes &= set(np.compress(is_time_varying, regression.cluster.names))
            terms = np.repeat(regression.coefficient_terms, regression.term_size)
            pairs = zip(slots.coefficients, terms, strict=False)
            positions += [position for position, term in pairs if term in slopes]
        return positions

    def _compare_with_random_slope(self, position: int) -> float:
        """Return the log-likelihood ratio of the subjects' slopes: clusters against one normal."""
        scores, precisions, _ = self._marginal_expansion
        precision = precisions[:, position]
        is_informative = precision > 1e-3 * precision.mean()
        weights = self._point_estimate.weights
        centers = self._point_estimate.coefficients[:, position]
        precision = precision[is_informative]
        slopes = (
            centers[self._labels[is_informative]] + scores[is_informative, position] / precision
        )
        by_cluster = _compute_normal_log_density(slopes, centers[:, None], precision**-0.5)
        clustered = special.logsumexp(by_cluster, 0, weights[:, None]).sum()
        slope_sds = self._compute_between_sd(centers) * np.geomspace(0.5, 3, 20)[:, None]
        continuous = _compute_normal_log_density(
            slopes, weights @ centers, np.hypot(slope_sds, precision**-0.5)
        )
        return clustered - continuous.sum(1).max()

    @cached_property
    def _point_estimate(self) -> Draws:
        weights, coefficients, precision, random_precision = self.identified.draws.merge_chains()
        return Draws(
            weights.mean(0),
            coefficients.mean(0),
            np.median(precision, 0),
            np.linalg.inv(np.linalg.inv(random_precision).mean(0)),
        )

    @cached_property
    def _subject_indices(self) -> np.ndarray:
        subject_count = self.identified.dataset.layout.subject_count
        return select_evenly_spaced_indices(subject_count, _MAX_SUBJECT_COUNT)

    @cached_property
    def _labels(self) -> np.ndarray:
        is_observed = self.identified.dataset.layout.observed
        probabilities = self.identified.probabilities.to_numpy()[is_observed]
        return probabilities[self._subject_indices].argmax(1)

    @cached_property
    def _estimator_covariance(self) -> tuple[Float[np.ndarray, " coefficient"], CoefficientMatrix]:
        """Scales, and the covariance of an average subject's scaled coefficient estimates."""
        information = self._marginal_expansion[2]
        scales = np.sqrt(abs(np.diag(information))) + 1e-30
        values, vectors = np.linalg.eigh(information / np.outer(scales, scales))
        # An unused level or a rare covariate leaves directions without information.
        return scales, vectors / np.maximum(values, 1e-8) @ vectors.T

    @cached_property
    def _marginal_expansion(self) -> tuple[BySubject, BySubject, CoefficientMatrix]:
        """Each subject's score and diagonal of information, and the mean information."""
        linear, pairs = (x[:, self._subject_indices].T for x in _load_expansion(self.identified))
        block_size = max(_MAX_BLOCK_ENTRY_COUNT // linear.shape[1] ** 2, 1)
        scores, diagonals, total = [], [], np.zeros(())
        for start in range(0, len(linear), block_size):
            block = (x[start : start + block_size] for x in (linear, pairs, self._labels))
            score, information = self._integrate_effects(*block)
            scores.append(score)
            diagonals.append(np.diagonal(information, axis1=1, axis2=2).copy())
            total = total + information.sum(0)
        return np.vstack(scores), np.vstack(diagonals), total / len(linear)

    def _integrate_effects(
        self, linear: np.ndarray, pairs: np.ndarray, labels: np.ndarray
    ) -> tuple[BySubject, Float[np.ndarray, "subject coefficient coefficient"]]:
        """Return the scores and information of a block, with random effects integrated out."""
        structure = self.identified.dataset.layout.data.structure
        coefficients, precision, random_precision = (
            x[labels % len(x)] for x in self._point_estimate[1:]
        )
        cluster, random = (
            slice(structure.cluster_coefficient_count),
            slice(structure.coefficient_count, None),
        )
        weights = precision[:, structure.outcome_indices]
        curvature = np.pad(pairs, ((0, 0), (0, 1)))[:, structure.pair_indices] * weights[..., None]
        scores = (
            linear * weights
            - (curvature[..., : structure.coefficient_count] @ coefficients[..., None])[..., 0]
        )
        projection = np.linalg.solve(
            curvature[:, random, random] + random_precision, curvature[:, random, cluster]
        ).mT
        return (
            scores[:, cluster] - (projection @ scores[:, random, None])[..., 0],
            curvature[:, cluster, cluster] - projection @ curvature[:, random, cluster],
        )


def _compute_normal_log_density(x: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Omit the constant. Importing `scipy.stats` would slow the import of this package."""
    return -(((x - mean) / sd) ** 2) / 2 - np.log(sd)


def _load_expansion(
    identified: IdentifiedPosterior,
) -> tuple[Float[np.ndarray, "position subject"], Float[np.ndarray, "pair subject"]]:
    """Return the linear and quadratic terms of a chain's surrogate.

    Draws from an external NumPyro run have no chain, so the expansion is at their last draw.
    """
    run, chain_index, dataset = identified.run, identified.selection.chains[0], identified.dataset
    data = dataset.layout.data
    if run.chains:
        expansion = run.chains[chain_index].tuning.surrogate
    else:
        chain = initialize_chain(data, dataset.hyper, sparse=True)
        with enable_float64():
            coefficients = unconstrain(data.structure, run.draws.coefficients[chain_index, -1])
            state = chain.state._replace(
                parameters=chain.state.parameters._replace(coefficients=coefficients),
                labels=run.labels.values[chain_index, -1],
                effects=run.effects.values[chain_index, -1],
            )
            expansion, _ = jax.jit(surrogate.update_expansion)(
                data, chain.tuning.surrogate, state, 1.0
            )
    return np.asarray(expansion.linear), np.asarray(expansion.curvature)
