"""Draws of subjects' coefficients and σ, and the predictions that follow from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from clustglmm_jax.location_scale.blocks import build_blocks, evaluate_design, map_in_batches
from clustglmm_jax.location_scale.observations import Observations
from clustglmm_jax.location_scale.posterior import BlockedPosterior
from clustglmm_jax.location_scale.targets import PredictionRows
from clustglmm_jax.models import location_scale, mnix
from clustglmm_jax.models.location_scale import LocationScaleStructure, StandardScale

_SUBJECTS_PER_BLOCK = 32
_ROWS_PER_BATCH = 256


class EffectDraws(NamedTuple):
    """Draws for one block of subjects, on the standard scale.

    Attributes
    ----------
    beta_mean
        The mean of ``beta`` given each draw of θ, which has less Monte Carlo error.
    """

    beta_mean: Float[np.ndarray, "draws subjects p"]
    beta: Float[np.ndarray, "draws subjects p"]
    sigma: Float[np.ndarray, "draws subjects"]


class PopulationPosterior(NamedTuple):
    """The posterior of the hyperparameters, from which any subject's effects can be drawn."""

    structure: LocationScaleStructure
    scaling: StandardScale
    thetas: Float[np.ndarray, "draws theta"]
    seed: int

    def sample_effects(
        self, observations: Observations, streams: np.ndarray
    ) -> Iterator[EffectDraws]:
        """Draw effects one block of subjects at a time.

        Each subject's noise comes from a separate stream, so that its draws do not depend on
        which other subjects are requested.
        """
        draw_count, p = len(self.thetas), len(self.scaling.center)
        posterior = self._build_posterior(observations, _SUBJECTS_PER_BLOCK)
        blocks = posterior.map_draws(location_scale.compute_subject_posteriors, self.thetas)
        for block_index, hyper in enumerate(blocks):
            block_streams = streams[block_index * _SUBJECTS_PER_BLOCK :][:_SUBJECTS_PER_BLOCK]
            chi_square = np.ones((draw_count, _SUBJECTS_PER_BLOCK))
            normal = np.zeros((draw_count, _SUBJECTS_PER_BLOCK, p))
            for index, stream in enumerate(block_streams):
                rng = np.random.default_rng([self.seed, 1, stream])
                normal[:, index] = rng.standard_normal((draw_count, p))
                chi_square[:, index] = rng.chisquare(hyper.nu[:, index])
            # With ν near zero a χ² draw can underflow.
            noise = hyper, np.maximum(chi_square, 1e-100), normal
            beta, sigma = map_in_batches(_transform_noise, (), noise, 256)
            yield EffectDraws._make(x[:, : len(block_streams)] for x in (hyper.lam, beta, sigma))

    def summarize_effects(
        self, effects: EffectDraws, tails: tuple[float, float]
    ) -> Float[np.ndarray, "subjects p+1 4"]:
        """Compute the mean, SD and interval of each coefficient and σ, on the data's scale."""
        draws = np.dstack([self.unstandardize_coefficients(effects.beta), effects.sigma])
        beta_mean = self.unstandardize_coefficients(effects.beta_mean.mean(0))
        mean = np.column_stack([beta_mean, effects.sigma.mean(0)])
        return np.dstack([mean, draws.std(axis=0), *np.quantile(draws, tails, axis=0)])

    def unstandardize_coefficients(
        self, beta: Float[np.ndarray, "*batch p"]
    ) -> Float[np.ndarray, "*batch p"]:
        """Transform coefficients from the standard scale to the data's."""
        return (self.scaling.center + beta) @ self.scaling.whitening.T

    def compute_log_likelihoods(
        self, observations: Observations
    ) -> Float[np.ndarray, "draws subjects"]:
        """Compute each subject's marginal log-likelihood at each draw."""
        posterior = self._build_posterior(observations)
        blocks = posterior.map_draws(location_scale.compute_log_likelihoods, self.thetas)
        return np.hstack(list(blocks))[:, : len(observations.row_counts)]

    def predict_rows(
        self,
        targets: PredictionRows,
        streams: np.ndarray,
        *,
        has_noise: bool,
        tails: tuple[float, float],
    ) -> Float[np.ndarray, "3 rows"]:
        """Compute the estimate and interval of each row."""
        _, X, columns, row_subjects, observations, _ = targets
        result = np.empty((3, len(row_subjects)))
        noise = np.random.default_rng([self.seed, 2]).standard_normal((len(self.thetas), 1))
        order = np.argsort(row_subjects, kind="stable")
        block_indices, offsets = np.divmod(row_subjects, _SUBJECTS_PER_BLOCK)
        groups = np.split(order, np.flatnonzero(np.diff(block_indices[order])) + 1)
        for group, effects in zip(groups, self.sample_effects(observations, streams), strict=True):
            for rows in np.split(group, range(_ROWS_PER_BATCH, len(group), _ROWS_PER_BATCH)):
                row_columns = {name: column[rows] for name, column in columns.items()}
                design = evaluate_design(self.structure, X[rows], row_columns, self.thetas)
                design = design @ self.scaling.whitening
                beta_mean, beta, sigma = (array[:, offsets[rows]] for array in effects)
                draws = np.sum(design * (self.scaling.center + beta), axis=-1)
                means = np.sum(design * (self.scaling.center + beta_mean), axis=-1)
                result[0, rows] = means.mean(0)
                result[1:, rows] = np.quantile(draws + has_noise * sigma * noise, tails, axis=0)
        return result

    def _build_posterior(
        self, observations: Observations, block_size: int | None = None
    ) -> BlockedPosterior:
        """Build the blocks of `observations`, and check that the extension is valid for them."""
        evaluate_design(self.structure, observations.X, observations.columns, self.thetas[:1])
        blocks = build_blocks(self.structure, self.scaling, observations, block_size)
        posterior = BlockedPosterior(self.structure, self.scaling, blocks)
        if self.structure.has_subject_priors:
            posterior.compute_subject_priors(self.thetas[0])
        return posterior


def _transform_noise(noise: tuple) -> tuple:
    return mnix.transform_noise(*noise)
