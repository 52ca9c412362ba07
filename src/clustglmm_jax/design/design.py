"""The learned design of a whole mixture, and the index of each parameter in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.linalg import block_diag

from clustglmm_jax.design.formulas.aliasing import warn_of_aliased_columns
from clustglmm_jax.design.formulas.terms import Terms
from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.ids import read_subjects
from clustglmm_jax.design.level_bases import compute_cutpoint_prior_mean, estimate_frequencies
from clustglmm_jax.design.limits import MAX_RANDOM_EFFECTS
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.design.priors import Priors
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.design.replication import check_random_intercept
from clustglmm_jax.design.responses import encode_response, learn_levels, validate_response
from clustglmm_jax.design.standardization import ScalingMethod
from clustglmm_jax.design.ties import estimate_resolution
from clustglmm_jax.models.families import FAMILIES
from clustglmm_jax.models.parameters import PriorArrays
from clustglmm_jax.models.structure import OutcomeIndices, Structure


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The levels, spline knots, centers and scales that were learned from a data set.

    Pass a fit's design wherever its parameters meet other data.
    """

    subject: str
    regressions: tuple[Regression, ...]
    varying: frozenset[str]

    @classmethod
    def learn(
        cls,
        outcomes: Mapping[str, Outcome],
        data: pd.DataFrame,
        *,
        subject: str,
        varying: frozenset[str],
        is_single_cluster: bool,
        method: ScalingMethod,
        has_dirichlet_cutpoints: bool,
    ) -> Self:
        """Learn each outcome's design from the rows where it is observed, for fitting."""
        regressions: list[Regression] = []
        subject_codes = read_subjects(data, subject).codes
        has_repeats = np.bincount(subject_codes[subject_codes >= 0]).max() > 1
        is_shared = "cutpoints" not in varying and not is_single_cluster
        for name, outcome in outcomes.items():
            support = FAMILIES[outcome.family].support
            levels = learn_levels(data, name, support, outcome.levels)
            response = encode_response(data, name, support, levels, outcome.trials)
            validate_response(response, name, support)
            is_observed = ~np.isnan(response)
            rows = data[is_observed]
            regression = Regression.learn(
                name, outcome, levels, rows, data, has_shared_cutpoints=is_shared
            )
            _check_effect_count([*regressions, regression])
            regression = regression.drop_aliased(rows)
            if regression.family.has_sigma or (levels and not has_repeats):
                check_random_intercept(
                    name,
                    regression.random,
                    rows,
                    response[is_observed],
                    subject_codes[is_observed],
                    residual="σ" if regression.family.has_sigma else "the logistic residual",
                    hint="write random='0'",
                )
            if regression.family.has_sigma:
                resolution = estimate_resolution(response[is_observed], subject_codes[is_observed])
                regression = replace(regression, resolution=resolution)
            has_normal_cutpoints = support == "ordered" and not has_dirichlet_cutpoints
            if has_normal_cutpoints or (support == "nominal" and method == "whiten"):
                codes = response[is_observed & (method == "whiten")]
                frequencies = estimate_frequencies(codes, regression.level_count)
                regression = replace(regression, level_frequencies=frequencies)
            regressions.append(regression.standardize(rows, response[is_observed], method))
        for x in regressions:
            warn_of_aliased_columns(x.name, [x.cluster, x.fixed, x.random])
        return cls(subject, tuple(regressions), varying)

    @classmethod
    def learn_unscaled(
        cls,
        outcomes: Mapping[str, Outcome],
        data: pd.DataFrame,
        *,
        subject: str,
        varying: frozenset[str],
        observed_only: bool,
    ) -> Self:
        """Learn only the levels and terms, for parameters that are given and need no estimate."""
        regressions = []
        has_subject = read_subjects(data, subject).codes >= 0
        for name, outcome in outcomes.items():
            support = FAMILIES[outcome.family].support
            levels = learn_levels(data, name, support, outcome.levels)
            is_used = has_subject
            if observed_only:
                is_used = ~np.isnan(encode_response(data, name, support, levels, outcome.trials))
            rows = data[is_used if is_used.any() else has_subject]
            regressions.append(Regression.learn(name, outcome, levels, rows, data))
        return cls(subject, tuple(regressions), varying)

    def __repr__(self) -> str:
        return f"Design({', '.join(map(repr, self.names))})"

    def get_regression(self, name: str) -> Regression:
        """Return the regression of the outcome `name`."""
        return self.regressions[self.names.index(name)]

    def list_terms(self) -> list[tuple[str, Terms]]:
        """List each formula's terms with the name of its outcome."""
        return [
            (x.name, terms) for x in self.regressions for terms in (x.cluster, x.fixed, x.random)
        ]

    def remove_scaling(self) -> Self:
        """Return the same terms and levels, with parameters on the data's scale."""
        return replace(self, regressions=tuple(x.remove_scaling() for x in self.regressions))

    @cached_property
    def names(self) -> list[str]:
        return [regression.name for regression in self.regressions]

    @cached_property
    def effect_names(self) -> list[str]:
        return [name for regression in self.regressions for name in regression.effect_names]

    @cached_property
    def effect_map(self) -> Float[np.ndarray, "effect effect"]:
        """The matrix that maps standardized random effects to the data's scale."""
        return block_diag(*(regression.effect_map for regression in self.regressions))

    def build_structure(self, component_count: int) -> Structure:
        # Sort the parameters by kind: 0 is cluster-specific, 1 is shared, 2 is a random effect.
        kinds = [
            np.r_[
                ~regression.is_cluster_specific,
                [x.varies_with not in self.varying for x in regression.outcome.extra_parameters],
                ["cutpoints" not in self.varying] * regression.cutpoint_count,
                [2] * len(regression.effect_names),
            ]
            for regression in self.regressions
        ]
        flat = np.concatenate(kinds)
        indices = iter(np.argsort(np.argsort(flat, kind="stable")).tolist())
        outcomes = []
        for regression in self.regressions:
            coefficient_count = len(regression.is_cluster_specific) + regression.extra_count
            counts = coefficient_count, regression.cutpoint_count, len(regression.effect_names)
            slots = [tuple(islice(indices, count)) for count in counts]
            family = regression.family
            has_subject_variance = bool(regression.outcome.subject_variance)
            predictor_count = len(family.select_predictors(np.zeros(1), regression.level_count)[1])
            outcomes.append(
                OutcomeIndices(family.name, predictor_count, has_subject_variance, *slots)
            )
        specific_count = int(np.count_nonzero(flat < (2 if component_count == 1 else 1)))
        varying = self.varying - {"cutpoints"} if component_count > 1 else frozenset()
        if not any(regression.family.has_sigma for regression in self.regressions):
            varying -= {"sigma"}
        return Structure(component_count, specific_count, tuple(outcomes), varying)

    def build_hyperparameters(self, priors: Priors, *, sparse: bool) -> PriorArrays:
        structure = self.build_structure(1)
        mean, precision = np.zeros((2, structure.coefficient_count))
        is_scaled = np.zeros(structure.coefficient_count, bool)
        for regression, slots in zip(self.regressions, structure.outcomes, strict=True):
            family = regression.family
            sds = priors.get_coefficient_sds(family)
            indices = list(slots.coefficients)
            for parameter in reversed(regression.outcome.extra_parameters):
                (median, sd), last = priors.get_parameter_prior(parameter), indices.pop()
                mean[last], precision[last] = parameter.unconstrain(median), sd**-2
            if cutpoints := list(slots.cutpoints):
                equal = [1 / regression.level_count] * regression.level_count
                mean[cutpoints] = compute_cutpoint_prior_mean(regression.level_frequencies or equal)
                if priors.cutpoint_concentration is None:
                    # The data bound a wide gap on one side only. A long tail would mix slowly.
                    gaps = np.exp(mean[cutpoints[1:]])
                    precision[cutpoints[1:]] = (1 + gaps) / priors.cutpoint_gap_log_sd**2
                    precision[cutpoints[0]] = sds["cutpoints" not in self.varying] ** -2
            precision[indices] = np.where(regression.is_cluster_specific, *sds) ** -2.0
            is_scaled[indices] = (
                regression.is_cluster_specific & family.has_sigma & priors.scale_by_sigma
            )
        is_full = not priors.diagonal_scale
        values = (
            mean,
            precision,
            is_scaled,
            priors.cutpoint_concentration or 0.0,
            priors.precision_shape,
            priors.precision_rate or 0.0,
            priors.precision_rate_shape,
            priors.precision_rate_rate,
            priors.covariance_df + structure.effect_count,
            priors.covariance_scale_df + structure.effect_count * is_full,
            1 / priors.covariance_scale,
            is_full,
            *priors.get_e0_prior(sparse=sparse),
        )
        return PriorArrays(*map(np.asarray, values))


def _check_effect_count(regressions: Sequence[Regression]) -> None:
    names = [name for regression in regressions for name in regression.effect_names]
    if len(names) > MAX_RANDOM_EFFECTS:
        raise ValueError(
            f"The outcomes up to {regressions[-1].name!r} have {len(names)} random effects "
            f"({format_values(names, max_count=3)}), and the limit is {MAX_RANDOM_EFFECTS}. Use "
            "fewer terms in random=, or random='0' for some outcomes."
        )
