"""The algebra of the multivariate normal-inverse-chi-square (mNIX) model, in pure JAX.

    y_t ~ N(x_t'β, σ²),    β | σ ~ N(λ, σ² Ω⁻¹),    σ² ~ InvGamma(ν/2, ντ/2)

The model and its notation are those of Lysy's losmix vignette. Leading axes are batch axes, and
broadcast against each other.
"""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.linalg import (
    compute_cholesky_factors,
    multiply_transposed_matrix_vector,
    sum_short_axis,
)


class Hyperparameters(NamedTuple):
    """The parameters (λ, Ω, ν, τ) of an mNIX distribution."""

    lam: Float[Array, "*batch p"]
    omega: Float[Array, "*batch p p"]
    nu: Float[Array, "*batch"]
    tau: Float[Array, "*batch"]


class Statistics(NamedTuple):
    """A subject's sufficient statistics, in terms of the residuals r = y - X anchor.

    Any anchor gives the same likelihood. One near the subject's least-squares fit avoids the
    cancellation that y'y suffers when the mean is large relative to σ.

    Attributes
    ----------
    rows, gram, cross, squares
        The number of rows, X'X, X'r and r'r.
    """

    rows: Float[Array, "*batch"]
    anchor: Float[Array, "*batch p"]
    gram: Float[Array, "*batch p p"]
    cross: Float[Array, "*batch p"]
    squares: Float[Array, "*batch"]


class Predictive(NamedTuple):
    """A Student t distribution, in the order of NumPyro's ``StudentT``."""

    df: Float[Array, "*batch"]
    loc: Float[Array, "*batch"]
    scale: Float[Array, "*batch"]


def sufficient_statistics(
    y: Float[Array, " rows"],
    X: Float[Array, "rows p"],
    subject: Int[Array, " rows"],
    subject_count: int,
) -> Statistics:
    """Reduce rows to each subject's statistics. ``subject == subject_count`` marks padding."""

    def sum_by_subject(values: Array) -> Array:
        return jax.ops.segment_sum(values, subject, subject_count)

    gram = sum_by_subject(X[:, :, None] * X[:, None, :])
    # The ridge gives an anchor to subjects with fewer rows than coefficients.
    ridge = jnp.eye(X.shape[1]) * (1e-6 + 1e6 * jnp.finfo(gram.dtype).eps * gram)
    anchor = jax.lax.stop_gradient(
        solve_positive_definite(gram + ridge, sum_by_subject(X * y[:, None]))
    )
    residual = y - jnp.sum(X * anchor.at[subject].get(mode="clip"), axis=-1)
    row_counts = sum_by_subject(jnp.ones_like(residual))
    return Statistics(
        row_counts, anchor, gram, sum_by_subject(X * residual[:, None]), sum_by_subject(residual**2)
    )


def update(prior: Hyperparameters, statistics: Statistics) -> Hyperparameters:
    """Return the posterior of (β, σ²), which is again mNIX.

    Ω̂ = Ω + X'X,  λ̂ = Ω̂⁻¹(Ωλ + X'y),  ν̂ = ν + n,  ν̂τ̂ = ντ + y'y + λ'Ωλ - λ̂'Ω̂λ̂.
    """
    precision, anchor_rhs, prior_rhs, constant = _build_normal_equations(prior, statistics)
    step = multiply_transposed_matrix_vector(_invert_matrix(precision)[0], anchor_rhs)
    lam = statistics.anchor + jnp.moveaxis(step, 0, -1)
    nu = prior.nu + statistics.rows
    tau = (
        prior.nu * prior.tau
        + constant
        + _compute_bilinear_form(precision, anchor_rhs, prior_rhs)[0]
    ) / nu
    return Hyperparameters(lam, prior.omega + statistics.gram, nu, tau)


def log_normaliser(hyper: Hyperparameters) -> Float[Array, "*batch"]:
    """Compute ζ = log Γ(ν/2) - ½ log|Ω| - (ν/2) log(ντ/2)."""
    half_nu = hyper.nu / 2
    return (
        gammaln(half_nu)
        - _compute_log_determinant(hyper.omega) / 2
        - half_nu * jnp.log(half_nu * hyper.tau)
    )


def log_marginal(prior: Hyperparameters, statistics: Statistics) -> Float[Array, "*batch"]:
    """Compute log p(y) with β and σ integrated out, all constants kept.

    This is ζ(posterior) - ζ(prior) - (n/2) log 2π, arranged so that nothing cancels as ν grows.
    """
    *system, constant = _build_normal_equations(prior, statistics)
    product, log_determinant = _compute_bilinear_form(*system)
    half_nu, half_count = prior.nu / 2, statistics.rows / 2
    return (
        _compute_log_gamma_ratio(half_nu, half_count)
        - half_count * jnp.log(jnp.pi * prior.nu * prior.tau)
        - (log_determinant - _compute_log_determinant(prior.omega)) / 2
        - (half_nu + half_count) * jnp.log1p((constant + product) / (prior.nu * prior.tau))
    )


def predictive(hyper: Hyperparameters, x: Float[Array, "*batch p"]) -> Predictive:
    """Return the distribution of one new y at x: t with ν, x'λ and scale² τ(1 + x'Ω⁻¹x)."""
    leverage = jnp.sum(x * solve_positive_definite(hyper.omega, x), axis=-1)
    return Predictive(
        hyper.nu, jnp.sum(x * hyper.lam, axis=-1), jnp.sqrt(hyper.tau * (1 + leverage))
    )


def transform_noise(
    hyper: Hyperparameters, chi_square: Float[Array, "*batch"], normal: Float[Array, "*batch p"]
) -> tuple[Float[Array, "*batch p"], Float[Array, "*batch"]]:
    """Transform χ² variates with ν degrees of freedom and standard normal ones to (β, σ)."""
    sigma = jnp.sqrt(hyper.nu * hyper.tau / chi_square)
    # Ω⁻¹Lz has covariance Ω⁻¹.
    correlated = jnp.sum(compute_cholesky_factors(hyper.omega) * normal[..., None, :], axis=-1)
    return hyper.lam + sigma[..., None] * solve_positive_definite(hyper.omega, correlated), sigma


def to_log_cholesky(omega: Float[Array, "*batch p p"]) -> Float[Array, "*batch entries"]:
    """List the upper Cholesky factor U of Ω = U'U by columns, with its diagonal logged."""
    rows, columns = np.tril_indices(omega.shape[-1])
    entries = compute_cholesky_factors(omega)[..., rows, columns]
    return jnp.where(rows == columns, jnp.log(jnp.where(rows == columns, entries, 1)), entries)


def from_log_cholesky(entries: Float[Array, "*batch entries"]) -> Float[Array, "*batch p p"]:
    """Invert `to_log_cholesky`."""
    full = fill_symmetric(entries)
    is_diagonal = np.eye(full.shape[-1], dtype=bool)
    lower = jnp.where(is_diagonal, jnp.exp(jnp.where(is_diagonal, full, 0)), jnp.tril(full))
    return lower @ lower.mT


def log_cholesky_prior(entries: Float[Array, "*batch entries"]) -> Float[Array, "*batch"]:
    """Compute losmix's improper log prior of the log-Cholesky entries, Σ_j (p - j) log U_jj."""
    p = math.isqrt(2 * entries.shape[-1])
    rows, columns = np.tril_indices(p)
    return entries @ np.where(rows == columns, p - 1 - rows, 0)


def to_psi(hyper: Hyperparameters) -> Float[Array, "*batch psi"]:
    """Map to the unconstrained ψ = (λ, log-Cholesky of Ω, log ν, log τ)."""
    logs = jnp.log(jnp.stack([hyper.nu, hyper.tau], axis=-1))
    return jnp.concatenate([hyper.lam, to_log_cholesky(hyper.omega), logs], axis=-1)


def from_psi(psi: Float[Array, "*batch psi"]) -> Hyperparameters:
    """Invert `to_psi`."""
    p = math.isqrt(2 * psi.shape[-1]) - 1
    if p < 1 or psi.shape[-1] != count_psi_entries(p):
        raise ValueError(f"psi has {psi.shape[-1]} entries, but must have p + p(p + 1)/2 + 2.")
    omega = from_log_cholesky(psi[..., p:-2])
    return Hyperparameters(psi[..., :p], omega, jnp.exp(psi[..., -2]), jnp.exp(psi[..., -1]))


def count_psi_entries(p: int) -> int:
    """Count the free hyperparameters of a model with ``p`` coefficients."""
    return p + p * (p + 1) // 2 + 2


def fill_symmetric(entries: Float[Array, "*batch entries"]) -> Float[Array, "*batch p p"]:
    """Fill a symmetric matrix from its lower triangle, listed by rows."""
    p = math.isqrt(2 * entries.shape[-1])
    rows, columns = np.tril_indices(p)
    basis = np.zeros((len(rows), p, p), dtype=entries.dtype)
    basis[range(len(rows)), rows, columns] = basis[range(len(rows)), columns, rows] = 1
    return jnp.tensordot(entries, basis, axes=1)


def solve_positive_definite(
    matrix: Float[Array, "*batch p p"], vector: Float[Array, "*batch p"]
) -> Float[Array, "*batch p"]:
    """Solve many small positive definite systems."""
    matrix, vector = _move_batch_last((matrix, 2), (vector, 1))
    return jnp.moveaxis(multiply_transposed_matrix_vector(_invert_matrix(matrix)[0], vector), 0, -1)


# Below, matrix axes come first and batch axes last: arithmetic along the batch is many times
# faster than LAPACK on one tiny matrix at a time. The two derivative rules are there for compile
# time, which they make independent of p and several times shorter.
_Matrix = Float[Array, "p p *batch"]
_Vector = Float[Array, "p *batch"]


def _build_normal_equations(
    prior: Hyperparameters, statistics: Statistics
) -> tuple[_Matrix, _Vector, _Vector, Array]:
    """Write the minimum of |y - Xβ|² + (β - λ)'Ω(β - λ) as a'A⁻¹b + c; return A, a, b and c.

    It lies at β = anchor + A⁻¹a = λ - A⁻¹b. The usual difference of two quadratic forms cancels
    as Ω grows, which it does wherever subjects hardly differ in a coefficient.
    """
    lam, omega, anchor, gram, cross = _move_batch_last(
        (prior.lam, 1),
        (prior.omega, 2),
        (statistics.anchor, 1),
        (statistics.gram, 2),
        (statistics.cross, 1),
    )
    deviation = lam - anchor
    constant = statistics.squares - sum(cross * deviation)
    return (
        omega + gram,
        cross + multiply_transposed_matrix_vector(omega, deviation),
        multiply_transposed_matrix_vector(gram, deviation) - cross,
        constant,
    )


def _move_batch_last(*arrays: tuple[Array, int]) -> list[Array]:
    """Move each array's event axes, given by their number, before its aligned batch axes."""
    batch_ndim = max(array.ndim - event_ndim for array, event_ndim in arrays)
    return [
        jnp.moveaxis(
            jnp.expand_dims(array, range(batch_ndim + event_ndim - array.ndim)),
            range(batch_ndim, batch_ndim + event_ndim),
            range(event_ndim),
        )
        for array, event_ndim in arrays
    ]


def _invert_matrix(matrix: _Matrix) -> tuple[_Matrix, Array]:
    """Compute A⁻¹ and log|A| with the sweep operator.

    `_jax.linalg` gives only L⁻¹, so every derivative would need a further matrix product.
    """
    indices = np.arange(len(matrix)).reshape(-1, *[1] * (matrix.ndim - 2))

    def sweep_pivot(matrix: Array, k: Array) -> tuple[Array, Array]:
        pivot, is_pivot = matrix[k, k], indices == k
        row = jnp.where(is_pivot, -1, matrix[k])
        remainder = jnp.where(is_pivot | is_pivot[:, None], 0, matrix)
        return remainder - row[:, None] * (row / pivot), pivot

    swept, pivots = jax.lax.scan(sweep_pivot, matrix, jnp.arange(len(matrix)))
    return -swept, sum_short_axis(jnp.log(pivots), 0)


@jax.custom_jvp
def _compute_bilinear_form(matrix: _Matrix, left: _Vector, right: _Vector) -> tuple[Array, Array]:
    """Compute a'A⁻¹b and log|A| by elimination, which is a third of the work of inverting."""
    product = log_determinant = jnp.zeros((), matrix.dtype)
    while len(matrix):
        inverse = 1 / matrix[0, 0]
        product += left[0] * right[0] * inverse
        log_determinant += jnp.log(matrix[0, 0])
        multipliers = matrix[0, 1:] * inverse
        left, right = left[1:] - multipliers * left[0], right[1:] - multipliers * right[0]
        matrix = matrix[1:, 1:] - multipliers * matrix[1:, :1]
    return product, log_determinant


@_compute_bilinear_form.defjvp
def _compute_bilinear_form_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (matrix, left, right), (matrix_dot, left_dot, right_dot) = primals, tangents
    inverse, log_determinant = _invert_matrix(matrix)
    solved_left, solved_right = (
        multiply_transposed_matrix_vector(inverse, left),
        multiply_transposed_matrix_vector(inverse, right),
    )
    vector_term = jnp.sum(left_dot * solved_right + right_dot * solved_left, axis=0)
    output_tangents = (
        vector_term - jnp.sum(solved_left * solved_right[:, None] * matrix_dot, axis=(0, 1)),
        jnp.sum(inverse * matrix_dot, axis=(0, 1)),
    )
    return (jnp.sum(left * solved_right, axis=0), log_determinant), output_tangents


def _compute_log_determinant(matrix: Float[Array, "*batch p p"]) -> Float[Array, "*batch"]:
    (matrix,) = _move_batch_last((matrix, 2))
    return _compute_bilinear_form(matrix, matrix[0], matrix[0])[1]


_SHIFT = 8
_BERNOULLI = np.array([5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6])
_ORDERS = np.array([10, 8, 6, 4, 2])


@jax.custom_jvp
def _compute_log_gamma_ratio(a: Array, h: Array) -> Array:
    """Compute log Γ(a + h) - log Γ(a) by Stirling's series at a + 8, to about 1e-12.

    The difference of two ``gammaln`` has no digits left by a = 1e15. The product of eight
    factors in `compute_log_rising_factorial` overflows in float32 by a = 1e5.
    """

    def sum_series(z: Array) -> Array:
        return _evaluate_polynomial(_BERNOULLI / (_ORDERS * (_ORDERS - 1)), z**-2) / z

    z = a + _SHIFT
    inverses = 1 / (a[..., None] + np.arange(_SHIFT))
    recurrence = math.prod(1 + h * inverses[..., k] for k in range(_SHIFT))
    stirling = (
        (z + h - 0.5) * jnp.log1p(h / z) + h * (jnp.log(z) - 1) + sum_series(z + h) - sum_series(z)
    )
    return stirling - jnp.log(recurrence)


@_compute_log_gamma_ratio.defjvp
def _compute_log_gamma_ratio_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    a, h = primals

    def compute_digamma_minus_log(x: Array) -> Array:
        """ψ(x) - log(x + 8)."""
        inverses = 1 / (x[..., None] + np.arange(_SHIFT + 1))
        w = inverses[..., -1]
        return (
            w / 2
            - w**2 * _evaluate_polynomial(_BERNOULLI / _ORDERS, w**2)
            - jnp.sum(inverses, axis=-1)
        )

    upper = compute_digamma_minus_log(a + h)
    a_derivative = jnp.log1p(h / (a + _SHIFT)) + upper - compute_digamma_minus_log(a)
    h_derivative = jnp.log(a + h + _SHIFT) + upper
    return _compute_log_gamma_ratio(a, h), a_derivative * tangents[0] + h_derivative * tangents[1]


def _evaluate_polynomial(coefficients: np.ndarray, x: Array) -> Array:
    return reduce(lambda result, coefficient: result * x + coefficient, coefficients.tolist())
