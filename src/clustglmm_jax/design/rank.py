"""Rank checks that distinguish collinear columns from ill-conditioned ones."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from clustglmm_jax.design.frames import format_values

# Exact dependence leaves unit-length columns a singular value of a few rounding errors (1e-16).
# A cubic in calendar year has 1e-10, and a quadratic in an hour of epoch seconds 1e-13.
_SINGULAR_VALUE_TOLERANCE = 1e-14
_MIN_BLOCK_SIZE = 128


def check_rank(matrix: Float[np.ndarray, "rows terms"], names: Sequence[str]) -> None:
    """Raise if `matrix` is rank deficient, naming a minimal set of dependent columns."""
    row_count, column_count = matrix.shape
    if column_count == 0:
        return
    if row_count < column_count:
        raise ValueError(
            f"There are {column_count} terms ({format_values(names)}) but only {row_count} rows "
            "with an observed outcome. Use fewer terms."
        )
    r_factor = compute_normalized_factor(matrix)[0]
    if has_full_rank(r_factor):
        return

    def is_dependent(columns: list[int]) -> bool:
        return not has_full_rank(r_factor[:, columns])

    last_index = bisect_left(
        range(column_count), True, key=lambda k: is_dependent(list(range(k + 1)))
    )
    if np.ptp(matrix[:, last_index]) == 0:
        raise ValueError(
            f"The term {names[last_index]!r} is constant (always {matrix[0, last_index]}) in the "
            "rows with an observed outcome, so its effect cannot be estimated. Remove it from the "
            "formula."
        )
    collinear_indices = list(range(last_index + 1))
    for column in range(last_index):
        if is_dependent(remaining := [other for other in collinear_indices if other != column]):
            collinear_indices = remaining
    collinear_names = format_values((names[column] for column in collinear_indices), max_count=12)
    raise ValueError(
        f"The terms {collinear_names} are collinear, so their effects are not identifiable. "
        "Remove one; for powers of a large number, subtract a typical value first or use poly()."
    )


def compute_normalized_factor(
    matrix: Float[np.ndarray, "rows terms"],
) -> tuple[Float[np.ndarray, "_ terms"], Float[np.ndarray, " terms"]]:
    """Return the QR factor R with its nonzero columns scaled to norm 1, and the original norms."""
    r_factor = compute_triangular_factor(matrix)
    column_norms = np.hypot.reduce(r_factor, axis=0)
    return r_factor / np.where(column_norms > 0, column_norms, 1), column_norms


def has_full_rank(r_factor: Float[np.ndarray, "_ terms"]) -> bool:
    """Whether the given columns from `compute_normalized_factor` are linearly independent."""
    return np.linalg.matrix_rank(r_factor, tol=_SINGULAR_VALUE_TOLERANCE) == r_factor.shape[1]


def compute_triangular_factor(
    matrix: Float[np.ndarray, "rows terms"],
) -> Float[np.ndarray, "_ terms"]:
    """Compute R of the QR decomposition, so that R'R = X'X without squaring the condition number.

    Short blocks are reduced in a tree, which keeps rounding error and memory from growing with
    the number of rows.
    """
    row_count, column_count = matrix.shape
    block_size = max(_MIN_BLOCK_SIZE, 4 * column_count)
    if row_count <= block_size:
        return np.asarray(np.linalg.qr(matrix, mode="r"))
    blocked_row_count = row_count - row_count % block_size
    chunk_size = 1024 * block_size
    chunks = np.split(matrix[:blocked_row_count], range(chunk_size, blocked_row_count, chunk_size))
    blocks = (chunk.reshape(-1, block_size, column_count) for chunk in chunks)
    r_factors = [np.reshape(np.linalg.qr(x, mode="r"), (-1, column_count)) for x in blocks]
    return compute_triangular_factor(np.concatenate([*r_factors, matrix[blocked_row_count:]]))
