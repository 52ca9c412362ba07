"""The static description of a mixture, for which programs are compiled: sizes and index maps.

Everything that a subject's linear predictors depend on forms one *subject vector*: the
coefficients of its cluster, the shared coefficients, and its random effects, in that order.
Cutpoints count as coefficients, and so do log ν and a family's unconstrained parameters.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from clustglmm_jax.models.families import FAMILIES, Family


class OutcomeIndices(NamedTuple):
    """The indices of one outcome's parameters in the subject vector."""

    family: str
    predictor_count: int
    has_subject_variance: bool  # the last coefficient is then log ν
    coefficients: tuple[int, ...]
    cutpoints: tuple[int, ...]
    effects: tuple[int, ...]

    @property
    def columns(self) -> tuple[int, ...]:
        """The index in the subject vector that each column of the design multiplies."""
        return self.coefficients + self.cutpoints + self.effects


class OutcomeStack(NamedTuple):
    """Outcomes of one family, evaluated together so that more outcomes need no more code."""

    family: Family
    outcomes: list[int]
    columns: Int[np.ndarray, "outcome column"]  # padded with the index of a constant zero


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """The sizes and index maps of a mixture. Two models with equal structures share programs."""

    component_count: int
    cluster_coefficient_count: int  # the leading coefficients, which differ by component
    outcomes: tuple[OutcomeIndices, ...]
    varying: frozenset[str]
    factor_effects: tuple[int, ...] = ()  # the effects that an enclosing model's factor depends on

    @cached_property
    def coefficient_count(self) -> int:
        return sum(len(outcome.coefficients + outcome.cutpoints) for outcome in self.outcomes)

    @cached_property
    def effect_count(self) -> int:
        return sum(len(outcome.effects) for outcome in self.outcomes)

    @property
    def size(self) -> int:
        return self.coefficient_count + self.effect_count

    def count_copies(self, parameter: str) -> int:
        """Return the length of the component axis of `parameter`: 1 unless it varies."""
        return self.component_count if parameter in self.varying else 1

    @cached_property
    def has_sigma(self) -> Bool[np.ndarray, " outcome"]:
        return np.array([FAMILIES[outcome.family].has_sigma for outcome in self.outcomes])

    @cached_property
    def is_quadratic(self) -> Bool[np.ndarray, " outcome"]:
        return np.array([FAMILIES[outcome.family].is_quadratic for outcome in self.outcomes])

    @cached_property
    def subject_variance_outcomes(self) -> Int[np.ndarray, " variance"]:
        """The outcomes with a subject-specific variance."""
        return np.flatnonzero([outcome.has_subject_variance for outcome in self.outcomes])

    @cached_property
    def log_nu_indices(self) -> Int[np.ndarray, " variance"]:
        return np.array([x.coefficients[-1] for x in self.outcomes if x.has_subject_variance], int)

    @cached_property
    def is_in_predictor(self) -> Bool[np.ndarray, " coefficient"]:
        return ~np.isin(np.arange(self.coefficient_count), self.log_nu_indices)

    @cached_property
    def outcome_indices(self) -> Int[np.ndarray, " position"]:
        indices = np.zeros(self.size, int)
        for k, outcome in enumerate(self.outcomes):
            indices[list(outcome.columns)] = k
        return indices

    @property
    def coefficient_outcomes(self) -> Int[np.ndarray, " coefficient"]:
        return self.outcome_indices[: self.coefficient_count]

    @cached_property
    def stacks(self) -> list[OutcomeStack]:
        groups: dict[tuple[str, int], list[int]] = {}
        for k, outcome in enumerate(self.outcomes):
            groups.setdefault((outcome.family, outcome.predictor_count), []).append(k)
        stacks = []
        for (family, _), outcomes in groups.items():
            columns = [self.outcomes[k].columns for k in outcomes]
            width = max(1, *map(len, columns))
            padded = [(*indices, *[self.size] * (width - len(indices))) for indices in columns]
            stacks.append(OutcomeStack(FAMILIES[family], outcomes, np.array(padded)))
        return stacks

    @cached_property
    def non_gaussian_outcomes(self) -> Int[np.ndarray, " non_gaussian"]:
        """The outcomes whose log-likelihood is not quadratic in the random effects."""
        return np.union1d(np.flatnonzero(~self.is_quadratic), self.subject_variance_outcomes)

    @cached_property
    def is_non_gaussian(self) -> Bool[np.ndarray, " effect"]:
        outcomes = self.outcome_indices[self.coefficient_count :]
        is_in_factor = np.isin(np.arange(self.effect_count), self.factor_effects)
        return np.isin(outcomes, self.non_gaussian_outcomes) | is_in_factor

    @property
    def non_gaussian_count(self) -> int:
        return int(self.is_non_gaussian.sum())

    @cached_property
    def effect_order(self) -> Int[np.ndarray, " effect"]:
        return np.argsort(self.is_non_gaussian, kind="stable")

    @cached_property
    def effects_structure(self) -> "Structure":
        """The same outcomes with no coefficients, and the non-Gaussian effects last."""
        start = self.coefficient_count
        ranks = {start + effect: rank for rank, effect in enumerate(self.effect_order)}
        outcomes = [
            x._replace(coefficients=(), cutpoints=(), effects=tuple(ranks[k] for k in x.effects))
            for x in self.outcomes
        ]
        factor_effects = tuple(ranks[start + k] for k in self.factor_effects)
        return Structure(1, 0, tuple(outcomes), frozenset(), factor_effects)

    @cached_property
    def pairs(self) -> Int[np.ndarray, "2 pair"]:
        """The index pairs with nonzero curvature: those within an outcome, each listed once."""
        return np.array(np.nonzero(np.triu(self.outcome_indices[:, None] == self.outcome_indices)))

    @cached_property
    def pair_indices(self) -> Int[np.ndarray, "position position"]:
        """Each pair's index in `pairs`; one past the end for entries of different outcomes."""
        first, second = self.pairs
        indices = np.full((self.size, self.size), len(first))
        indices[first, second] = indices[second, first] = np.arange(len(first))
        return indices

    @cached_property
    def cumsum_matrix(self) -> Float[np.ndarray, "coefficient coefficient"]:
        """The right factor that maps a first cutpoint and the following gaps to cutpoints."""
        matrix = np.eye(self.coefficient_count)
        for outcome in self.outcomes:
            matrix[np.ix_(outcome.cutpoints, outcome.cutpoints)] = np.tri(len(outcome.cutpoints)).T
        return matrix

    @cached_property
    def is_cutpoint(self) -> Bool[np.ndarray, " coefficient"]:
        cutpoints = [k for outcome in self.outcomes for k in outcome.cutpoints]
        return np.isin(np.arange(self.coefficient_count), cutpoints)

    @cached_property
    def is_gap(self) -> Bool[np.ndarray, " coefficient"]:
        return self.cumsum_matrix.sum(0) > 1

    @cached_property
    def category_masks(self) -> Float[np.ndarray, "2 category coefficient"]:
        """For each ordinal category: a mask of the cutpoints above it, and one of those below."""
        tables = [np.zeros((2, 0, self.coefficient_count))]
        for cutpoints in (outcome.cutpoints for outcome in self.outcomes if outcome.cutpoints):
            lower = np.tri(len(cutpoints) + 1, len(cutpoints), -1)
            tables.append(np.stack([1 - lower, lower]) @ np.eye(self.coefficient_count)[cutpoints,])
        return np.concatenate(tables, axis=1)
