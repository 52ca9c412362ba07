"""The mNIX model as pure, batched JAX functions.

    y_t ~ N(x_t'β, σ²),    β | σ ~ N(λ, σ² Ω⁻¹),    σ² ~ InvGamma(ν/2, ντ/2)

Called on concrete values, each function computes in float64 and returns NumPy. Under ``jax.jit``,
``jax.grad`` or ``jax.vmap`` it follows the caller's precision, so enable float64 around those.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Float

from clustglmm_jax._jax.precision import convert_to_floats, run_in_float64
from clustglmm_jax.design.frames import index_subjects
from clustglmm_jax.models import mnix as algebra
from clustglmm_jax.models.mnix import Hyperparameters, Predictive, Statistics
from clustglmm_jax.models.mnix_distribution import MNIX, sample_effects, validate_hyperparameters

__all__ = [
    "MNIX",
    "Hyperparameters",
    "Predictive",
    "Statistics",
    "from_log_cholesky",
    "from_psi",
    "log_cholesky_prior",
    "log_marginal",
    "log_normaliser",
    "objective",
    "predictive",
    "simulate",
    "sufficient_statistics",
    "to_log_cholesky",
    "to_psi",
    "update",
]


def _wrap_public_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit `function`, and make it accept numbers and lists and compute in float64."""
    compiled = jax.jit(function)

    def convert_argument(value: Any) -> Any:
        return (
            validate_hyperparameters(value)
            if isinstance(value, Hyperparameters)
            else convert_to_floats(value)
        )

    @wraps(function)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        return compiled(
            *map(convert_argument, args),
            **{name: convert_argument(value) for name, value in kwargs.items()},
        )

    return run_in_float64(call_compiled)


update = _wrap_public_function(algebra.update)
log_normaliser = _wrap_public_function(algebra.log_normaliser)
log_marginal = _wrap_public_function(algebra.log_marginal)
predictive = _wrap_public_function(algebra.predictive)
to_log_cholesky = _wrap_public_function(algebra.to_log_cholesky)
from_log_cholesky = _wrap_public_function(algebra.from_log_cholesky)
log_cholesky_prior = _wrap_public_function(algebra.log_cholesky_prior)
to_psi = _wrap_public_function(algebra.to_psi)
from_psi = _wrap_public_function(algebra.from_psi)


@jax.jit(static_argnums=3)
def _compute_statistics(y: Array, X: Array, subject: Array, subject_count: int) -> Statistics:
    """Anchor each subject at the pooled fit wherever its rows leave a coefficient undetermined."""
    (pooled,) = algebra.sufficient_statistics(y, X, jnp.zeros_like(subject), 1).anchor
    statistics = algebra.sufficient_statistics(y - X @ pooled, X, subject, subject_count)
    return statistics._replace(anchor=statistics.anchor + pooled)


def sufficient_statistics(
    y: Float[ArrayLike, " rows"],
    X: Float[ArrayLike, "rows p"] | None = None,
    subject: ArrayLike | None = None,
) -> Statistics:
    """Reduce rows to sufficient statistics, differentiably in ``y`` and ``X``.

    Parameters
    ----------
    y, X
        Finite values. Without ``X`` the model has an intercept alone.
    subject
        Each row's id, concrete and in any order. The result then has one entry a subject, in the
        order of the sorted ids. Without it, all rows are one subject's.
    """
    y = convert_to_floats(y)
    X = np.ones((y.size, 1)) if X is None else convert_to_floats(X)
    ids = np.zeros(y.size) if subject is None else np.asarray(subject)
    if y.ndim != 1 or X.ndim != 2 or not y.shape == X.shape[:1] == ids.shape:
        raise ValueError(
            f"y has shape {y.shape}, X {X.shape} and subject {ids.shape}; they must be "
            "(rows,), (rows, p) and (rows,)."
        )
    for name, values in (("y", y), ("X", X)):
        if (
            isinstance(values, np.ndarray)
            and (invalid_indices := np.argwhere(~np.isfinite(values))).size
        ):
            raise ValueError(
                f"{name} is missing or infinite in {len(invalid_indices)} entries, first in row "
                f"{invalid_indices[0, 0]}. Fill in those values or drop those rows."
            )
    # With a second column, a row that lacks its id is an error rather than a blank line.
    subjects = index_subjects(pd.DataFrame({"subject": ids, "row": 0}), "subject")
    statistics = run_in_float64(_compute_statistics)(y, X, subjects.codes, len(subjects.ids))
    return statistics if subject is not None else Statistics(*(field[0] for field in statistics))


@run_in_float64
def simulate(
    key: Array, hyper: Hyperparameters, shape: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Draw β and σ, ``shape`` times for each entry of the batch.

    For draws from the posterior, pass ``update(prior, statistics)``.
    """
    return sample_effects(key, validate_hyperparameters(hyper), tuple(shape))


def objective(
    y: Float[ArrayLike, " rows"], X: Float[ArrayLike, "rows p"], subject: ArrayLike
) -> Callable[[Float[ArrayLike, " psi"]], Float[Array, ""]]:
    """Build losmix's objective, as a jittable and differentiable function of ψ.

    It is the negative log posterior under `log_cholesky_prior`, without the likelihood's constant
    (rows/2) log 2π, of ψ = (λ, log-Cholesky of Ω, log ν, log τ). That posterior is improper: the
    function may have a local minimum, but has no global one.
    """
    statistics = sufficient_statistics(y, X, subject)
    return lambda psi: _compute_objective(statistics, psi)


@_wrap_public_function
def _compute_objective(statistics: Statistics, psi: Array) -> Array:
    p = statistics.anchor.shape[-1]
    if psi.shape != (algebra.count_psi_entries(p),):
        raise ValueError(
            f"psi has shape {psi.shape}, but {p} columns need "
            f"{algebra.count_psi_entries(p)} entries."
        )
    log_likelihoods = algebra.log_marginal(algebra.from_psi(psi), statistics)
    constants = statistics.rows / 2 * np.log(2 * np.pi)
    return -jnp.sum(log_likelihoods + constants) - algebra.log_cholesky_prior(psi[p:-2])
