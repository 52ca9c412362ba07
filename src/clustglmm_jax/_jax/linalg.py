"""Linear algebra on large batches of small matrices.

Matrix axes come first and the batch last, so that every operation is vector arithmetic along
the subjects. On a CPU that is about ten times as fast as one LAPACK call for each subject.

No compiled program may call LAPACK. jaxlib splits a large batch over XLA's thread pool and blocks a
thread of that pool until it is done, so concurrent programs deadlock once they occupy every thread.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from clustglmm_jax._jax.fusion import prevent_fusion

AnyArray: TypeAlias = Any  # a field that holds a NumPy array on the host and a JAX one in a program

_MAX_UNROLLED_LENGTH = 24


def sum_arrays(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def dot(x: Array, y: Array, axis: int) -> Array:
    """Return ``(x * y).sum(axis)`` for a short axis, counted from the end and present in both.

    XLA turns a sum of slices into one vectorised loop; a reduction would store the product.
    """
    if not 0 < x.shape[axis] <= _MAX_UNROLLED_LENGTH:
        return (x * y).sum(axis)
    return sum_arrays(map(operator.mul, jnp.unstack(x, axis=axis), jnp.unstack(y, axis=axis)))


def sum_short_axis(x: Array, axis: int) -> Array:
    """Sum over a short axis, in the manner of `dot`."""
    if not 0 < x.shape[axis] <= _MAX_UNROLLED_LENGTH:
        return x.sum(axis)
    return sum_arrays(jnp.unstack(x, axis=axis))


def multiply_matrix_vector(
    matrix: Float[Array, "i j *batch"], x: Float[Array, "j *batch"]
) -> Float[Array, "i ..."]:
    """Return ``matrix @ x`` for each member of the batch."""
    return dot(matrix, x, -x.ndim)


def multiply_transposed_matrix_vector(
    matrix: Float[Array, "j i *batch"], x: Float[Array, "j *batch"]
) -> Float[Array, "i ..."]:
    """Return ``matrix.T @ x`` for each member of the batch."""
    return dot(matrix, x[:, None], -matrix.ndim)


def take(x: Array, indices: np.ndarray | Array) -> Array:
    """Return ``x[indices]`` without bounds checks or wrapping of negative indices."""
    return jnp.asarray(x).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def select_columns(x: Float[Array, "*batch n"], indices: np.ndarray) -> Float[Array, "..."]:
    """Return ``x[..., indices]`` as a matrix product, for a small and finite `x`.

    The gradient of a gather is a scatter-add, which a GPU sums in a different order in every run.
    """
    return jnp.tensordot(x, np.equal.outer(np.arange(x.shape[-1]), indices).astype(float), 1)


def invert_cholesky(matrix: Float[Array, "d d *batch"]) -> Float[Array, "d d *batch"]:
    """Return ``L⁻¹``, where ``matrix = L L'`` and L is lower triangular.

    Gauss-Jordan elimination in place: after step k, the first k + 1 columns hold the inverse so
    far and the rest hold the Schur complement. The program has the same size for any d.
    """
    size = len(matrix)
    if size == 0:
        return matrix
    column = jnp.arange(size).reshape(size, *[1] * (matrix.ndim - 2))
    row = column[:, None]

    def eliminate_column(k: Array, state: Array) -> Array:
        pivot_row = lax.dynamic_index_in_dim(state, k, 0, keepdims=False)
        pivot_column = lax.dynamic_index_in_dim(state, k, 1)
        inverse_root = 1 / jnp.sqrt(lax.dynamic_index_in_dim(pivot_row, k, 0))
        scaled = jnp.where(column == k, 1, pivot_row) * inverse_root
        below = jnp.where(column == k, 0, state) - pivot_column * inverse_root * scaled
        return jnp.where(row > k, below, jnp.where(row < k, state, scaled * (column <= k)))

    return lax.fori_loop(0, size, eliminate_column, matrix)


def invert_cholesky_factors(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Apply `invert_cholesky` to a few matrices, with the batch first."""
    inverse = invert_cholesky(jnp.moveaxis(matrices, (-2, -1), (0, 1)))
    return jnp.moveaxis(inverse, (0, 1), (-2, -1))


def compute_cholesky_factors(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d d"]:
    """Return the lower triangular L with ``L L' = matrix``."""
    return jnp.tril(matrices @ invert_cholesky_factors(matrices).mT)


def compute_log_det(triangular: Float[Array, "d d *batch"]) -> Float[Array, "*batch"]:
    """Return the log-determinant of `triangular`, with one logarithm if that cannot underflow."""
    if len(triangular) > _MAX_UNROLLED_LENGTH:
        return jnp.log(jnp.diagonal(triangular)).sum(-1)
    diagonal = (triangular[k, k] for k in range(len(triangular)))
    return jnp.log(functools.reduce(operator.mul, diagonal, jnp.ones(triangular.shape[2:])))


def compute_half_log_det(matrices: Float[Array, "copy d d"]) -> Float[Array, " copy"]:
    """Return half the log-determinant of a few positive definite matrices, batch first."""
    return -compute_log_det(invert_cholesky(jnp.moveaxis(matrices, 0, -1)))


def exponentiate_columns(x: Float[Array, "k n"]) -> tuple[Float[Array, "k n"], Float[Array, " n"]]:
    """Return ``exp x`` up to a factor in each column, and the log-sum-exp of each column."""
    maximum = prevent_fusion(functools.reduce(jnp.maximum, lax.stop_gradient(x)))
    scaled = prevent_fusion(jnp.exp(x - maximum))
    return scaled, maximum + jnp.log(sum_short_axis(scaled, 0))
