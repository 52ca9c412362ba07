"""One outcome's linear predictors and values at any rows, under many draws at once."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax._jax.precision import call_on_host
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import describe_rows
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.models import subject_variance
from clustglmm_jax.models.parameters import Draws

Clusters = Int[np.ndarray, "draw row"]  # an axis may have length 1
LinearPredictor = Float[np.ndarray, "predictor draw row"]
_MAX_LOG_MEAN, _MAX_LOG_COUNT = 300, 36  # float64 holds integers up to exp(36.7)


class SubjectLatents(NamedTuple):
    """The standardized latent variables of each row's subject."""

    clusters: Clusters
    effects: Float[np.ndarray, "effect draw row"]
    precisions: Float[np.ndarray, "outcome draw row"]

    def select_rows(self, rows: np.ndarray) -> "SubjectLatents":
        return SubjectLatents(*(x[..., rows] for x in self))


@dataclass(frozen=True, eq=False)
class OutcomeRows:
    """Maps standardized draws and effects to one outcome's values on the data's scale."""

    regression: Regression
    outcome: int
    coefficients: list[int]  # indices among all coefficients
    effects: list[int]  # indices among all random effects
    design: Float[np.ndarray, "coefficient predictor row"]  # as `Regression.coefficient_map` lists
    random_design: Float[np.ndarray, "effect predictor row"]  # of the standardized effects
    offset: Float[np.ndarray, "predictor row"]
    trials: Float[np.ndarray, " row"]
    index: pd.Index  # for messages

    @classmethod
    def from_frame(cls, design: Design, name: str, rows: pd.DataFrame) -> Self:
        outcome = design.names.index(name)
        regression, structure = design.regressions[outcome], design.build_structure(1)
        slots = structure.outcomes[outcome]
        matrix, offset = regression.remove_scaling().build_predictors(rows)
        fixed, random = np.split(matrix, [len(matrix) - len(slots.effects)])
        return cls(
            regression,
            outcome,
            [*slots.coefficients, *slots.cutpoints],
            [index - structure.coefficient_count for index in slots.effects],
            fixed,
            np.tensordot(regression.effect_map.T, random, 1),
            offset,
            regression.read_trial_counts(rows),
            rows.index,
        )

    def select_rows(self, rows: slice) -> Self:
        names = ("design", "random_design", "offset", "trials")
        arrays = {name: getattr(self, name)[..., rows] for name in names}
        return replace(self, index=self.index[rows], **arrays)

    def select_terms(self, kind: str) -> Self:
        """Keep the ``"cluster"`` or the ``"fixed"`` terms, and all other parameters."""
        counts = np.array([len(self.regression.cluster_terms), len(self.regression.fixed.names)])
        mask = np.repeat([kind == "cluster", kind == "fixed"], counts * self.regression.term_size)
        mask = np.append(mask, np.ones(len(self.design) - len(mask)))
        return replace(self, design=self.design * mask[:, None, None], offset=0 * self.offset)

    def select_eta(self) -> Self:
        """Keep only the predictor η: not η − c for each cutpoint, and without a dispersion."""
        if self.regression.support == "nominal":
            return self
        design = self.design[:, :1].copy()
        design[len(design) - self.regression.cutpoint_count :] = 0
        return replace(
            self, design=design, random_design=self.random_design[:, :1], offset=self.offset[:1]
        )

    def compute_eta(
        self,
        draws: Draws,
        clusters: Clusters,
        effects: Float[np.ndarray, "effect draw row"] | None = None,
    ) -> LinearPredictor:
        origin, matrix = self.regression.coefficient_map
        coefficients = origin + draws.coefficients[..., self.coefficients] @ matrix.T
        eta = self.offset[:, None].repeat(len(coefficients), 1)
        for k in np.unique(clusters):
            eta += (clusters == k) * (coefficients[:, k] @ self.design.swapaxes(0, 1))
        if effects is not None:
            eta += np.einsum("epr,edr->pdr", self.random_design, effects[self.effects])
        return eta

    def compute_mean(self, eta: LinearPredictor) -> np.ndarray:
        eta, family = self._validate_eta(eta, _MAX_LOG_MEAN), self.regression.family
        return self.trials * call_on_host(family.compute_mean, eta)

    def compute_marginal_mean(self, draws: Draws, cluster: int) -> np.ndarray:
        """Return the response's mean in a cluster, over the distribution of the random effects."""
        eta, family = self.compute_eta(draws, np.array(cluster)), self.regression.family
        precision = draws.random_precision
        covariance = np.linalg.inv(precision[:, cluster % precision.shape[1]])
        root = np.linalg.cholesky(covariance[:, self.effects][:, :, self.effects])
        if not (self.regression.outcome.random_by_level and self.effects):
            sd = np.linalg.norm(root.mT @ self.random_design[:, 0], axis=1)
            eta = self._validate_eta(eta, _MAX_LOG_MEAN)
            return self.trials * call_on_host(family.compute_marginal_mean, eta, sd)

        from scipy.stats import qmc

        points = qmc.MultivariateNormalQMC(np.zeros(len(self.effects)), rng=0).random(256)
        points = np.vstack([points, -points])
        shifts = (root @ z @ self.random_design.swapaxes(0, 1) for z in points)
        return functools.reduce(np.add, (self.compute_mean(eta + x) for x in shifts)) / len(points)

    def sample(
        self, rng: np.random.Generator, draws: Draws, latent: SubjectLatents
    ) -> Float[np.ndarray, "draw row"]:
        eta = self.compute_eta(draws, latent.clusters, latent.effects)
        sigma = self.regression.scaling.unit / np.sqrt(latent.precisions[self.outcome])
        eta = self._validate_eta(eta, _MAX_LOG_COUNT)
        return self.regression.family.sample(rng, eta, sigma, self.trials)

    def _validate_eta(self, eta: LinearPredictor, limit: float) -> LinearPredictor:
        """Return `eta`, or raise ValueError if it exceeds `limit` under a log link."""
        if self.regression.family.has_log_link and (is_too_large := eta[0].max(0) > limit).any():
            rows = describe_rows(pd.DataFrame(index=self.index), is_too_large)
            raise ValueError(
                f"The expected count of {self.regression.name!r} is too large in {rows}: its "
                f"logarithm reaches {eta[0].max():.0f}. Check the units of the covariates, and "
                "that any offset is a logarithm."
            )
        return eta


def select_by_cluster(x: Float[np.ndarray, "draw copy ..."], clusters: Clusters) -> np.ndarray:
    return x[np.arange(len(x))[:, None], clusters % x.shape[1]]


def draw_clusters(
    rng: np.random.Generator, probabilities: Float[np.ndarray, "draw n cluster"]
) -> Clusters:
    return (rng.random((*probabilities.shape[:2], 1)) > probabilities.cumsum(2)[..., :-1]).sum(2)


def draw_new_subjects(
    rng: np.random.Generator, design: Design, draws: Draws, clusters: Clusters
) -> SubjectLatents:
    """Draw subjects of the given clusters from the model."""
    roots = np.linalg.inv(np.linalg.cholesky(draws.random_precision))
    effects = rng.standard_normal((*clusters.shape, roots.shape[-1]))
    for k in range(roots.shape[1]):
        is_member = (clusters % roots.shape[1] == k)[..., None]
        effects = np.where(is_member, effects @ roots[:, k], effects)
    zeros = np.zeros(len(design.names))
    precisions = draw_subject_precisions(rng, design, draws, clusters, zeros, zeros)
    return SubjectLatents(clusters, np.moveaxis(effects, 2, 0), precisions)


def draw_subject_precisions(
    rng: np.random.Generator,
    design: Design,
    draws: Draws,
    clusters: Clusters,
    log_kernels: Float[np.ndarray, "outcome ..."],
    counts: Float[np.ndarray, "outcome ..."],
) -> Float[np.ndarray, "outcome draw row"]:
    """Return each subject's residual precision; with subject variances, drawn given residuals."""
    structure = design.build_structure(1)
    precisions = np.moveaxis(select_by_cluster(draws.precision, clusters), 2, 0)
    for k, index in zip(structure.subject_variance_outcomes, structure.log_nu_indices, strict=True):
        nu = np.exp(select_by_cluster(draws.coefficients[..., index], clusters))
        shape, rate = subject_variance.compute_posterior(
            log_kernels[k], counts[k], precisions[k], nu
        )
        precisions[k] *= rng.gamma(shape) / rate
    return precisions
