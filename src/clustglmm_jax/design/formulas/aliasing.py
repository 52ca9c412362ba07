"""Columns that empty cells or nested factors make linear combinations of earlier columns.

They are dropped, as lme4 does. A row of new data is estimable only if the same combinations hold
in it, and any other row raises: its prediction would depend on which columns were dropped.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from clustglmm_jax.design.formulas.factors import EvaluatedFactor, Factor
from clustglmm_jax.design.formulas.terms import AliasedColumn, Terms
from clustglmm_jax.design.frames import describe_rows, format_values
from clustglmm_jax.design.rank import check_rank, compute_normalized_factor, has_full_rank

_ALIASING_TOLERANCE = 1e-12  # on the residual of a unit-length column, relative to its weights
_ESTIMABILITY_TOLERANCE = 1e-9  # on the residual of a row, relative to its entries


def drop_aliased_columns(designs: Sequence[Terms], rows: pd.DataFrame) -> list[Terms]:
    """Drop the columns of the concatenated `designs` that are aliased by the levels in `rows`.

    A numeric column that is constant or collinear is an error, here or in `check_rank`.
    """
    factors = {factor.label: factor for terms in designs for factor in terms.factors}
    blocks = [block for terms in designs for block in terms.blocks]
    if not any(len(block) > 1 for block in blocks) and all(
        factor.levels is None and not factor.state for factor in factors.values()
    ):
        return list(designs)
    matrix = np.hstack([terms.build_matrix(rows) for terms in designs])
    r_factor, column_norms = compute_normalized_factor(matrix)
    if has_full_rank(r_factor):
        return list(designs)

    values = {label: factor.evaluate(rows) for label, factor in factors.items()}
    _check_numeric_factors(factors, values, rows)
    column_factors = [
        [values[label] for label, _ in block]
        for block in blocks
        for _ in range(math.prod(len(values[x].build_columns(flag)) for x, flag in block))
    ]
    is_kept = _find_kept_columns(r_factor, column_factors)
    names = [name for terms in designs for name in terms.names]
    check_rank(matrix[:, is_kept], list(compress(names, is_kept)))

    weights = np.linalg.lstsq(r_factor[:, is_kept], r_factor[:, ~is_kept], rcond=0)[0]
    weights *= column_norms[~is_kept] / column_norms[is_kept, None]
    residuals = abs(matrix[:, ~is_kept] - matrix[:, is_kept] @ weights).max(0)
    combinations = iter(zip(weights.T.tolist(), (100 * residuals).tolist(), strict=True))
    kept_masks = np.split(is_kept, np.cumsum([len(terms.names) for terms in designs])[:-1])
    return [
        replace(
            terms,
            names=tuple(compress(terms.names, kept_mask)),
            aliased=tuple(
                AliasedColumn(terms.names[index], index, *next(combinations))
                for index in np.flatnonzero(~kept_mask).tolist()
            ),
        )
        for terms, kept_mask in zip(designs, kept_masks, strict=True)
    ]


def build_estimable_matrix(
    designs: Sequence[Terms], rows: pd.DataFrame
) -> Float[np.ndarray, "row column"]:
    """Build the kept columns of `designs`, and raise if a row is not estimable."""
    matrices, dropped = zip(
        *(terms.build_kept_and_aliased_columns(rows) for terms in designs), strict=True
    )
    matrix = np.hstack(matrices) if len(designs) > 1 else matrices[0]
    for terms, columns in zip(designs, dropped, strict=True):
        for aliased, column in zip(terms.aliased, columns.T, strict=True):
            error = abs(column - matrix @ aliased.weights)
            is_inestimable = error > aliased.tolerance + _ESTIMABILITY_TOLERANCE * (
                abs(matrix) @ np.abs(aliased.weights)
            )
            if is_inestimable.any():
                row = rows.iloc[[np.argmax(is_inestimable)]]
                names = dict.fromkeys(name for other in designs for name in other.variables)
                cell = ", ".join(f"{name}={format_values(row[name])}" for name in names)
                raise ValueError(
                    f"The covariates in {describe_rows(rows, is_inestimable)} are a combination "
                    f"that the fitted data lack: {cell}. It needs the coefficient of "
                    f"{aliased.name!r}, which was dropped as aliased. Drop those rows, or fit "
                    "without the interaction or the nested factor."
                )
    return matrix


def warn_of_aliased_columns(outcome: str, designs: Sequence[Terms]) -> None:
    """Report the columns that `drop_aliased_columns` dropped from the design of `outcome`."""
    if names := [column.name for terms in designs for column in terms.aliased]:
        warnings.warn(
            f"The design of {outcome!r} is rank deficient because of empty cells or nested "
            f"factors. Dropped {len(names)} aliased column{'s' * (len(names) > 1)}: "
            f"{format_values(names, max_count=12)}.",
            stacklevel=1,  # one location, so that the designs of one fit warn once
        )


def _find_kept_columns(
    r_factor: Float[np.ndarray, "_ column"], column_factors: Sequence[Sequence[EvaluatedFactor]]
) -> Bool[np.ndarray, " column"]:
    """Keep every column that is independent of the earlier ones, or that may not be dropped.

    An interaction with a factor or an indicator may be dropped. So may a factor's main effect,
    unless it depends on a numeric column.
    """
    column_count = len(column_factors)
    is_kept = np.ones(column_count, bool)
    independent_indices: list[int] = []
    is_numeric = np.array([any(x.codes is None for x in factors) for factors in column_factors])
    basis, upper = np.zeros((len(r_factor), column_count)), np.zeros((column_count, column_count))
    for index, factors in enumerate(column_factors):
        rank, column = len(independent_indices), r_factor[:, index]
        projection = basis.T @ column
        residual = column - basis @ projection
        residual -= basis @ (basis.T @ residual)  # a second pass restores orthogonality
        weights = solve_triangular(upper[:rank, :rank], projection[:rank])
        norm = np.linalg.norm(residual)
        if norm > _ALIASING_TOLERANCE * np.hypot.reduce([1, *weights]):
            basis[:, rank], upper[:, rank], upper[rank, rank] = residual / norm, projection, norm
            independent_indices.append(index)
        elif len(factors) > 1:
            is_kept[index] = not any(map(_is_discrete, factors))
        elif factors and not is_numeric[index]:
            is_kept[index] = (abs(weights[is_numeric[independent_indices]]) > 1e-6).any()
    return is_kept


def _is_discrete(factor: EvaluatedFactor) -> bool:
    """Whether `factor` has levels, or is a 0/1 indicator."""
    return factor.codes is not None or np.isin([*factor.columns.values()], (0, 1)).all().item()


def _check_numeric_factors(
    factors: dict[str, Factor], values: dict[str, EvaluatedFactor], rows: pd.DataFrame
) -> None:
    """Raise if the numeric factors are collinear, regardless of the terms that contain them."""
    intercept = np.ones(len(rows))
    columns = {"Intercept": intercept}
    for label, value in values.items():
        if value.codes is not None:
            continue
        columns |= (factor_columns := value.build_columns(value.spans_intercept))
        r_factor = compute_normalized_factor(
            np.column_stack([intercept, *factor_columns.values()])
        )[0]
        if len(value.columns) > 1 and not has_full_rank(r_factor):
            names = list(factors[label].inputs)
            distinct_count = len(rows[names].drop_duplicates())
            hint = "Its knots coincide or enclose too few values: lower df, or give knots=."
            if distinct_count <= len(factor_columns):
                max_size = distinct_count - 1 + value.spans_intercept
                hint = f"Lower df or degree to {max_size} or less."
            raise ValueError(
                f"{label} has more columns than the {distinct_count} distinct values of "
                f"{format_values(names)} can identify. {hint} With fewer than 4 values, use "
                "poly() or C()."
            )
    check_rank(np.column_stack(list(columns.values())), list(columns))
