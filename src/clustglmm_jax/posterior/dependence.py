"""Find the covariates that were computed from the variable on a plot's horizontal axis."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax._arrays import select_evenly_spaced_indices

MAX_DISCRETE_VALUES = 50
_MAX_ROW_COUNT = 5000  # the search for interactions uses an evenly spaced subsample
_TIE_TOLERANCE = 0.02  # of a covariate's range; either column may have been rounded
_RESIDUAL_TOLERANCE = 1e-3  # of a covariate's SD

RowValues = Float[np.ndarray, " row"]


@dataclass(frozen=True)
class Dependence:
    """How one outcome's covariates depend on a variable x.

    Attributes
    ----------
    functions
        The covariates that are functions of x alone, such as x itself or ``(x - 75)**2``.
    interactions
        For each covariate such as ``x * treated`` or ``x - entry_age``: the other covariate, and
        the coefficients of its products with `functions`.
    is_indirect
        Only rows that occur at or near a value of x can represent it. Either no covariate is a
        function of x but some vary within subjects, as days do when x is the visit number; or a
        discrete x could move a row into a cell whose coefficient was dropped as aliased.
    """

    functions: list[str]
    interactions: dict[str, tuple[str, np.ndarray]]
    is_indirect: bool
    reference: pd.DataFrame

    @classmethod
    def from_covariates(
        cls,
        covariates: pd.DataFrame,
        x: pd.Series,
        subject_codes: Int[np.ndarray, " row"],
        fixed: Collection[str],
        *,
        has_empty_cells: bool,
    ) -> Self:
        """Infer the dependence on the axis values `x`. No value is NaN. Skip `fixed` columns."""
        if has_empty_cells and x.nunique() <= MAX_DISCRETE_VALUES:
            return cls([], {}, True, covariates)
        free_names = [name for name in covariates.columns if name not in fixed]
        functions = [
            k for k in free_names if k == x.name or _is_function(covariates[k], x.to_numpy())
        ]
        other_covariates = covariates.drop(columns=functions)
        # Of `years = age - entry_age`, the column that varies within subjects is the result.
        variation = (
            (other_covariates.groupby(subject_codes).nunique() - 1).sum().sort_values(kind="stable")
        )
        reference = covariates.iloc[select_evenly_spaced_indices(len(covariates), _MAX_ROW_COUNT)]
        interactions: dict[str, tuple[str, np.ndarray]] = {}
        for name, other in itertools.permutations(variation.index[::-1], 2):
            is_candidate = name in free_names and _is_numeric(reference[name])
            if not is_candidate or {name, other} & interactions.keys():
                continue
            matrix = _multiply_columns(reference, reference, functions, other)
            values = reference[name].to_numpy(float)
            coefficients, _, rank, _ = np.linalg.lstsq(matrix, values)
            error = np.std(values - matrix @ coefficients)
            if len(values) > 2 * rank and error < _RESIDUAL_TOLERANCE * values.std():
                interactions[name] = other, coefficients
        is_indirect = not functions and variation[free_names].any()
        return cls(functions, interactions, bool(is_indirect), reference)

    def substitute_x(self, rows: pd.DataFrame, grid: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with the x of the matching rows of `grid`, and its derived covariates."""
        rows = rows.copy()
        for name in self.functions:
            rows[name] = grid[name].array
        for name, (other, coefficients) in self.interactions.items():
            matrix = _multiply_columns(rows, self.reference, self.functions, other)
            rows[name] = matrix @ coefficients
        return rows


def _is_function(column: pd.Series, x: RowValues) -> bool:
    """Whether `column` agrees where x does, and changes direction far less often than by chance."""
    values = column.to_numpy(float) if _is_numeric(column) else pd.factorize(column)[0]
    groups = pd.Series(values).groupby(x)
    if (groups.max() - groups.min()).max() > _TIE_TOLERANCE * np.ptp(values):
        return False
    shuffled = np.random.default_rng(0).permutation(values)
    return 4 * _count_reversals(groups.median().to_numpy()) < _count_reversals(shuffled)


def _count_reversals(values: RowValues) -> int:
    signs = np.sign(np.diff(values))
    return int(np.count_nonzero(np.diff(signs[signs != 0])))


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _multiply_columns(
    rows: pd.DataFrame, reference: pd.DataFrame, functions: Sequence[str], other: str
) -> Float[np.ndarray, "row product"]:
    """Return the design of ``(1 + functions) * (1 + other)``, coded as in `reference`."""

    def encode_column(name: str) -> np.ndarray:
        if _is_numeric(reference[name]):
            reference_values = reference[name].to_numpy(float)
            return (rows[name].to_numpy(float)[:, None] - reference_values.mean()) / (
                reference_values.std() or 1
            )
        levels = pd.Index(reference[name].unique())
        return levels.get_indexer(rows[name])[:, None] == np.arange(1, len(levels))

    left, right = (
        np.hstack([np.ones((len(rows), 1)), *map(encode_column, names)])
        for names in (functions, [other])
    )
    return (left[:, :, None] * right[:, None]).reshape(len(rows), -1)
