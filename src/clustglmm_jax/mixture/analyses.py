"""The methods of `Fit` that return the tables of the `analysis` package."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from clustglmm_jax._validation import validate_choice, validate_integer
from clustglmm_jax.analysis import checks, distal, membership
from clustglmm_jax.analysis.overdispersion import compute_dispersion_table
from clustglmm_jax.analysis.quality import compute_quality_table
from clustglmm_jax.analysis.separation import Separation
from clustglmm_jax.analysis.two_step import FirstStep
from clustglmm_jax.posterior.classification import Classification
from clustglmm_jax.posterior.diagnostics import compute_interval_tails
from clustglmm_jax.posterior.flags import flag_table
from clustglmm_jax.posterior.identified import IdentifiedPosterior

_MIN_DRAW_COUNT = 20
_MAX_DRAW_COUNT = 200
_SUBJECT_DRAW_BUDGET = 200_000  # subjects × draws in the default first step


class AnalysisMixin:
    """A mixin of `Fit`, which supplies `identified` and `classify`."""

    identified: IdentifiedPosterior
    classify: Callable[..., Classification]

    @flag_table
    def quality(self) -> pd.DataFrame:
        """Measure the classification quality. Subjects with no observed outcome are excluded.

        Returns
        -------
        DataFrame
            One row for each cluster:

            - `size`, `share`: of the subjects whose most probable cluster it is
            - `weight`: its share of the population under the model
            - `mean_probability`: the average posterior probability of those subjects
            - `odds_correct`: the odds of `mean_probability` over the odds of `weight`
            - `entropy`: the whole fit's relative entropy, from 0 (uniform) to 1 (certain labels);
              1 if there is one cluster
            - `probability_1`, ...: the classification table, which is those subjects' average
              probability of each cluster
        """
        return compute_quality_table(self.identified)

    @flag_table
    def separation(self) -> pd.DataFrame:
        """Measure how much each cluster-specific parameter separates the clusters.

        Each term is measured net of those before it, so an intercept represents the overall level.
        An ordinal outcome's cutpoints are its intercept, and have one row.

        Returns
        -------
        DataFrame
            One row for each `outcome` and `term`, with ``"sigma"`` for a log residual SD:

            - `separation`: the SD of the parameter between clusters, over the SD of an average
              subject's individual estimate of it within a cluster. Two equal clusters that differ
              in this alone have a gap between them from about 1.5.
            - `share`: its fraction of the sum of all squared separations
        """
        self._require_multiple_clusters("separation")
        # Only a Gaussian outcome's information is independent of its offsets.
        regressions = self.identified.dataset.design.regressions
        names = [regression.name for regression in regressions if not regression.family.has_sigma]
        self.identified.raise_if_linked("separation", names, uses_weights=False)
        return self._separation.table.drop(columns="position")

    @flag_table
    def membership(
        self,
        formula: str,
        *,
        reference: int = 1,
        data: pd.DataFrame | None = None,
        dropna: bool = False,
        level: float = 0.95,
        draws: int | None = None,
    ) -> pd.DataFrame:
        """Odds ratios for belonging to each cluster, by a two-step multinomial logit.

        The clusters stay as fitted. Each subject's likelihood in each cluster replaces its
        latent label, so the odds ratios are not attenuated, and the intervals include the
        uncertainty of the labels and of the cluster parameters.

        Parameters
        ----------
        formula
            Covariates that are constant within each subject, such as ``"sex + age"``.
        reference
            The cluster that the others are compared with.
        data
            A table of the covariates, with the subject ids as a column or its index, and one or
            more rows for each subject. By default the fitted data.
        dropna
            Leave out subjects with a missing covariate, or with no row in `data`. Otherwise they
            are an error.
        level
            The probability of the intervals.
        draws
            The maximum number of posterior draws. By default 200, falling to 20 as the
            subjects go from 1,000 to 10,000.

        Returns
        -------
        DataFrame
            `cluster`, `term`, `odds_ratio`, `lower` and `upper`. The intercept's row has the odds
            where all terms are 0. ``attrs["subjects"]`` is the number of subjects used.
        """
        cluster_count, tails = (
            self._require_multiple_clusters("membership"),
            compute_interval_tails(level),
        )
        reference = validate_integer("reference", reference, 1, cluster_count)
        dropna = validate_choice("dropna", dropna, (True, False))
        design = membership.build_covariate_matrix(
            self._resolve_data(data), self._observed_ids, formula, dropna=dropna
        )
        return membership.compute_odds_ratios(
            self._compute_first_step(draws), design, reference - 1, tails
        )

    @flag_table
    def distal(
        self,
        column: str,
        *,
        covariates: str = "1",
        adjust_effects: bool = True,
        family: str | None = None,
        contrasts: bool = False,
        data: pd.DataFrame | None = None,
        dropna: bool = False,
        level: float = 0.95,
        draws: int | None = None,
    ) -> pd.DataFrame:
        """The mean of a distal outcome in each cluster, by a two-step method.

        The outcome does not affect the clusters, and label uncertainty does not attenuate its
        contrasts. It need not be normal or Poisson. Within a cluster it is regressed on the random
        effects and `covariates`. Each cluster's mean averages over that cluster's distribution of
        effects and the covariates of all subjects. Missing values are excluded from the regression.

        Parameters
        ----------
        column
            An outcome with one value for each subject.
        covariates
            A formula of columns that are constant within each subject, such as ``"sex + age"``.
        adjust_effects
            False assumes that the outcome is unrelated to the random effects. That narrows the
            intervals, and biases the means if it is untrue.
        family
            ``"gaussian"``, ``"bernoulli"``, or for counts ``"poisson"`` or, with the same result,
            ``"negative_binomial"``. By default 0/1 and two labels are binary, other non-negative
            integers are counts, and the rest is Gaussian.
        contrasts
            Compare each pair of clusters instead: by the ``"difference"`` of their means, for
            counts and binary outcomes also by the ``"ratio"``, and for these the ``"odds_ratio"``.
        data, dropna, level, draws
            See `membership`.

        Returns
        -------
        DataFrame
            `cluster`, `estimate`, `lower` and `upper`; with `contrasts`, also `reference` and
            `contrast`. ``attrs["subjects"]`` is the number of subjects used. The mean of a binary
            outcome is the probability of its second level, ``attrs["event"]``.
        """
        tails = compute_interval_tails(level)
        if validate_choice("contrasts", contrasts, (True, False)):
            self._require_multiple_clusters("contrasts=True")
        data, dropna = self._resolve_data(data), validate_choice("dropna", dropna, (True, False))
        design = membership.build_covariate_matrix(
            data, self._observed_ids, covariates, dropna=dropna
        )
        outcome = distal.read_distal_outcome(data, design.index, column, family)
        is_used = self._observed_ids.isin(design.index)
        first_step, effects = self._compute_first_step(draws).select_subjects(is_used), None
        if validate_choice("adjust_effects", adjust_effects, (True, False)):
            parameters = self.identified.subsample_draws(len(first_step.weights))
            effects = self.identified.dataset.layout.quadrature.find_modes(parameters)[
                :, :, is_used
            ]
        return distal.compute_distal_table(
            first_step,
            outcome,
            tails,
            contrasts=contrasts,
            covariates=design,
            effects=effects,
            has_cluster_covariances="covariance" in self.identified.dataset.design.varying,
        )

    @flag_table
    def check(
        self,
        outcome: str,
        time: str | None = None,
        *,
        bins: int = 8,
        level: float = 0.95,
        draws: int = 400,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Compare an outcome with replicates from the posterior, by cluster and over time.

        Parameters
        ----------
        time, bins
            A column of the fitted data, and the number of bins, with about equal row counts, to
            cut it into. A factor has one bin per level. Without it, all visits are pooled.
        level, draws, seed
            The probability of the intervals, the maximum number of replicates, and their seed.

        Returns
        -------
        DataFrame
            A row for each `statistic`, `cluster` and `time` (the bin's mean) that has five
            `rows` or more. Statistics are the mean and SD of a number (over its trials, if it has
            any), a count's share of zeros if any occur, and the share of each category.
            `observed` is the data's value and `expected` the replicates' mean, or under a log link
            their median. It should lie between `lower` and `upper`. `p_value` is the share of
            replicates above the data, with ties halved; near 0 or 1 it shows misfit.
        """
        self.identified.raise_if_coupled("A check")
        return checks.compute_predictive_check(
            np.random.default_rng(validate_integer("seed", seed, 0)),
            self.identified,
            validate_choice("outcome", outcome, self.identified.dataset.design.names),
            time,
            bin_count=validate_integer("bins", bins, 1, checks.MAX_BIN_COUNT),
            draw_count=validate_integer("draws", draws, 2),
            tails=compute_interval_tails(level),
        )

    @flag_table
    def overdispersion(self) -> pd.DataFrame:
        """Test whether each Poisson or binomial outcome varies more than its family allows.

        Returns
        -------
        DataFrame
            By outcome: its `family`; the `rows` used, at most 20,000; the `variance_ratio` of its
            residuals within subjects to the family's; a conservative `p_value`; and whether it is
            `overdispersed`, with a ratio above 1.05 and a p-value below 0.001.
        """
        return compute_dispersion_table(self.identified)

    @cached_property
    def _separation(self) -> Separation:
        return Separation(self.identified)

    @property
    def _observed_ids(self) -> pd.Index:
        """The subjects with an observed outcome. The others are uninformative on the clusters."""
        layout = self.identified.dataset.layout
        return layout.ids[layout.observed]

    def _resolve_data(self, data: pd.DataFrame | None) -> pd.DataFrame:
        return self.identified.dataset.frame if data is None else data

    def _require_multiple_clusters(self, feature_name: str) -> int:
        if (cluster_count := self.identified.selection.cluster_count) == 1:
            raise ValueError(
                f"{feature_name} compares clusters, but this fit has only one cluster."
            )
        return cluster_count

    def _compute_first_step(self, draws: int | None) -> FirstStep:
        if self.identified.selection.draws.size < 2:
            raise ValueError("This fit has only one draw. Continue with fit = fit.resume(500).")
        if draws is None:
            return self._default_first_step
        identified, draws = self.identified, validate_integer("draws", draws, 2)
        probabilities = self.classify(draws=draws).draws.to_numpy().mT
        layout, weights = identified.dataset.layout, identified.subsample_draws(draws).weights
        return FirstStep(layout.ids, weights, probabilities).select_subjects(layout.observed)

    @cached_property
    def _default_first_step(self) -> FirstStep:
        draws = np.clip(
            _SUBJECT_DRAW_BUDGET // len(self._observed_ids), _MIN_DRAW_COUNT, _MAX_DRAW_COUNT
        )
        return self._compute_first_step(int(draws))
