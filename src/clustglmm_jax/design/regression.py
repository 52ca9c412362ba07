"""One outcome's learned design: from rows of a frame to standardized linear predictors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.linalg import block_diag

from clustglmm_jax.design import level_bases
from clustglmm_jax.design.formulas import offsets
from clustglmm_jax.design.formulas.aliasing import build_estimable_matrix, drop_aliased_columns
from clustglmm_jax.design.formulas.terms import Terms, learn_cluster_and_fixed_terms, learn_terms
from clustglmm_jax.design.levels import Level
from clustglmm_jax.design.outcome import DEFAULT_RANDOM, Outcome
from clustglmm_jax.design.rank import check_rank
from clustglmm_jax.design.responses import encode_response, read_trials
from clustglmm_jax.design.standardization import Scaling, ScalingMethod, learn_scaling
from clustglmm_jax.models.families import FAMILIES, Family, Support


@dataclass(frozen=True, eq=False)
class Regression:
    """The levels, terms and scaling of one outcome.

    Its standardized parameters are, in order: the cluster part's coefficients, the shared part's,
    the cutpoints or the extra parameters, and the random effects. Within a term, a categorical
    outcome's levels vary fastest. An ordinal outcome is coded with an intercept, which is then
    folded into the cutpoints; it counts as shared if `is_level_shared`.
    """

    name: str
    outcome: Outcome
    levels: tuple[Level, ...] | None
    cluster: Terms
    fixed: Terms
    random: Terms
    is_level_shared: bool
    scaling: Scaling
    resolution: float = 0.0  # see `ties`
    level_frequencies: tuple[float, ...] | None = None  # see `level_bases`

    @classmethod
    def learn(
        cls,
        name: str,
        outcome: Outcome,
        levels: tuple[Level, ...] | None,
        rows: pd.DataFrame,
        all_rows: pd.DataFrame,
        *,
        has_shared_cutpoints: bool = False,
    ) -> Self:
        """Learn the terms from `rows`, with no standardization. Splines span `all_rows`."""
        is_ordinal = FAMILIES[outcome.family].support == "ordered"
        cluster, fixed = learn_cluster_and_fixed_terms(
            outcome.cluster + " + 1" * is_ordinal, outcome.fixed, rows, all_rows
        )
        random = learn_terms(outcome.random or DEFAULT_RANDOM, rows, all_rows)
        if outcome.offset is not None:
            fixed = replace(fixed, offset=offsets.learn_offset(outcome.offset, rows))
        is_shared, scaling = is_ordinal and has_shared_cutpoints, Scaling.identity(0, 0, 0)
        regression = cls(name, outcome, levels, cluster, fixed, random, is_shared, scaling)
        return regression.remove_scaling()

    def remove_scaling(self) -> Self:
        counts = len(self.cluster.names + self.fixed.names), len(self.random.names)
        scaling = Scaling.identity(*counts, self.term_size)
        return replace(self, scaling=scaling, level_frequencies=None)

    def drop_aliased(self, rows: pd.DataFrame) -> Self:
        """Drop the columns that empty cells or nested factors in the observed `rows` alias."""
        cluster, fixed = drop_aliased_columns([self.cluster, self.fixed], rows)
        (random,) = drop_aliased_columns([self.random], rows)
        return replace(self, cluster=cluster, fixed=fixed, random=random).remove_scaling()

    def standardize(self, rows: pd.DataFrame, response: np.ndarray, method: ScalingMethod) -> Self:
        """Check that the observed `rows` identify every term, and learn the scaling from them."""
        columns, random = self.build_columns(rows), self.random.build_matrix(rows)
        check_rank(columns, self._column_names.tolist())
        check_rank(random, self.random.names)
        offset = self.build_offset(rows)
        values = response / self.read_trial_counts(rows, response).clip(1)
        if self.fixed.offset and self.family.has_log_link:
            offsets.check_offset_against_counts(self.fixed.offset, offset, response)
        family, level_count = self.family, self.level_count
        scaling = learn_scaling(method, family, values, offset, level_count, columns, random)
        return replace(self, scaling=scaling)

    @property
    def family(self) -> Family:
        return FAMILIES[self.outcome.family]

    @property
    def support(self) -> Support:
        return self.family.support

    @property
    def level_count(self) -> int:
        return len(self.levels or ())

    @property
    def term_size(self) -> int:
        """The number of coefficients of each term."""
        return self.level_count - 1 if self.support == "nominal" else 1

    @property
    def cutpoint_count(self) -> int:
        return self.level_count - 1 if self.support == "ordered" else 0

    @property
    def extra_count(self) -> int:
        return len(self.outcome.extra_parameters)

    @property
    def cluster_terms(self) -> tuple[str, ...]:
        return self.cluster.names[bool(self.cutpoint_count) :]

    @property
    def variables(self) -> list[str]:
        """The columns that the design reads, except the outcome column."""
        names = [*self.cluster.variables, *self.fixed.variables, *self.random.variables]
        offset_inputs = self.fixed.offset.inputs if self.fixed.offset else {}
        unique_names = dict.fromkeys([*names, *offset_inputs, self.outcome.trials])
        return [name for name in unique_names if isinstance(name, str)]

    @property
    def aliased_names(self) -> list[str]:
        return [x.name for terms in (self.cluster, self.fixed, self.random) for x in terms.aliased]

    @property
    def effect_names(self) -> list[str]:
        return self.qualify_terms(self.random.names, by_level=bool(self.outcome.random_by_level))

    def qualify_terms(self, terms: Sequence[str], *, by_level: bool) -> list[str]:
        """Return names such as ``y:age``, or ``y[level]:age`` for every level but the first."""
        levels = self.levels[1:] if self.levels and by_level else ()
        prefixes = [f"{self.name}[{level}]" for level in levels] or [self.name]
        return [f"{prefix}:{term}" for term in terms for prefix in prefixes]

    @cached_property
    def is_cluster_specific(self) -> Bool[np.ndarray, " coefficient"]:
        """Whether each standardized coefficient of a term is in the cluster part."""
        cluster_term_count = len(self.cluster.names) - self.is_level_shared
        return np.repeat(self._free_columns < cluster_term_count, self.term_size)

    @property
    def coefficient_terms(self) -> list[str]:
        """The term of each standardized column that has a coefficient."""
        return self._column_names[self._free_columns].tolist()

    @cached_property
    def effect_map(self) -> Float[np.ndarray, "effect effect"]:
        """The matrix that maps standardized random effects to the data's scale."""
        level_basis = self._level_basis if self.outcome.random_by_level else np.eye(1)
        return self.scaling.unit * np.kron(self.scaling.random_basis, level_basis)

    @cached_property
    def coefficient_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The origin and matrix that map standardized coefficients and cutpoints to data scale.

        The result lists the cluster terms, the shared terms, and the cutpoints or extra parameters.
        """
        inverse_order = np.argsort(self._column_order)
        basis = self.scaling.unit * self.scaling.basis[inverse_order][:, self._free_columns]
        level_basis = self._level_basis if self.support == "nominal" else np.eye(1)
        origin, matrix = self.scaling.origin[inverse_order].ravel(), np.kron(basis, level_basis)
        if not (count := self.cutpoint_count):
            units = [self.scaling.unit**x.has_response_unit for x in self.outcome.extra_parameters]
            return np.append(origin, np.log(units)), block_diag(matrix, np.eye(len(units)))
        slopes = np.pad(matrix[1:], ((0, 0), (0, count)))
        cutpoints = np.hstack([np.tile(-matrix[0], (count, 1)), self._level_basis])
        return np.append(origin[1:], np.full(count, -origin[0])), np.vstack([slopes, cutpoints])

    def read_response(self, data: pd.DataFrame) -> Float[np.ndarray, " row"]:
        """Return the outcome on the data's scale: categories numbered, NaN where missing."""
        return encode_response(data, self.name, self.support, self.levels, self.outcome.trials)

    def build_columns(self, rows: pd.DataFrame) -> Float[np.ndarray, "row column"]:
        return build_estimable_matrix([self.cluster, self.fixed], rows)[:, self._column_order]

    def build_offset(self, rows: pd.DataFrame) -> Float[np.ndarray, " row"]:
        if self.fixed.offset is None:
            return np.zeros(len(rows))
        is_log_scale = not self.family.has_scaled_response
        return offsets.compute_offset(self.fixed.offset, rows, is_log_scale=is_log_scale)

    def read_trial_counts(
        self, rows: pd.DataFrame, successes: np.ndarray | float = 0
    ) -> np.ndarray:
        return read_trials(rows, self.outcome.trials, successes)

    def build_predictors(
        self, rows: pd.DataFrame, indices: Int[np.ndarray, "predictor row"] | None = None
    ) -> tuple[Float[np.ndarray, "parameter predictor row"], Float[np.ndarray, "predictor row"]]:
        """Return the design and offset of the standardized predictors: all, or at `indices`."""
        predictor_count = self.family.count_predictors(self.level_count)
        if indices is None:
            indices = np.arange(predictor_count)[:, None].repeat(len(rows), 1)
        columns, scaling = self.build_columns(rows), self.scaling
        random = build_estimable_matrix([self.random], rows)
        mean_count = predictor_count - len(self.family.parameters)
        is_extra = indices == mean_count + np.arange(self.extra_count)[:, None, None]
        is_mean = indices < mean_count
        indicators = np.arange(self.level_count - 1)[:, None, None] == indices
        level_weights = np.tensordot(self._level_basis.T, indicators, 1)

        def expand_terms(matrix: np.ndarray, by_level: bool | None) -> np.ndarray:
            terms = matrix.T[:, None, None] * (level_weights if by_level else is_mean[None])
            return terms.reshape(terms.shape[0] * terms.shape[1], *indices.shape)

        is_nominal = self.support == "nominal"
        design = [
            expand_terms(columns @ scaling.basis[:, self._free_columns], is_nominal),
            -1.0 * level_weights[: self.cutpoint_count],
            is_extra,
            expand_terms(random @ scaling.random_basis, self.outcome.random_by_level),
        ]
        origin = np.take_along_axis((columns @ scaling.origin).T, indices * is_nominal, 0)
        return np.concatenate(design), (origin + self.build_offset(rows)) * is_mean / scaling.unit

    @cached_property
    def _level_basis(self) -> level_bases.LevelBasis:
        if self.level_frequencies is None or self.levels is None:
            return np.eye(max(self.level_count - 1, 0))
        if self.support == "ordered":
            return level_bases.build_cutpoint_basis(self.level_frequencies)
        return level_bases.build_contrast_basis(self.level_frequencies, self.levels)

    @cached_property
    def _column_order(self) -> Int[np.ndarray, " column"]:
        """The column order: a shared level moves from the front to the shared part."""
        order = np.arange(len(self.cluster.names + self.fixed.names))
        if self.is_level_shared:
            order[: len(self.cluster.names)] = np.roll(order[: len(self.cluster.names)], -1)
        return order

    @property
    def _column_names(self) -> np.ndarray:
        return np.array(self.cluster.names + self.fixed.names)[self._column_order]

    @cached_property
    def _free_columns(self) -> Int[np.ndarray, " column"]:
        """The standardized columns that have a coefficient.

        An ordinal outcome's intercept has none, unless whitening has mixed cluster terms into it.
        It then carries what they leave of the level, which keeps the cutpoints' prior central.
        """
        constant = (self._column_order == 0) & (np.count_nonzero(self.scaling.basis, axis=0) == 1)
        return np.flatnonzero(~constant | (self.support != "ordered"))
