"""Estimate the standard scale, the prior's center and a starting point from moments of the data."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.rank import check_rank, compute_triangular_factor
from clustglmm_jax.location_scale.blocks import (
    build_blocks,
    compute_block_statistics,
    evaluate_design,
)
from clustglmm_jax.location_scale.observations import LocationScaleDesign, Observations
from clustglmm_jax.location_scale.posterior import BlockedPosterior
from clustglmm_jax.location_scale.prior import TYPICAL_NU, Prior
from clustglmm_jax.models import location_scale
from clustglmm_jax.models.location_scale import LocationScaleStructure, StandardScale
from clustglmm_jax.models.mnix import Statistics


class FitProblem(NamedTuple):
    """A model with its data. Under losmix's prior, ``prior`` only sets the scale."""

    structure: LocationScaleStructure
    prior: Prior
    design: LocationScaleDesign
    observations: Observations
    # Subjects in a block, and in the single block of NUTS. None selects them from the data.
    block_size: int | None = None
    nuts_block_size: int | None = None


class StartingPoint(NamedTuple):
    """A posterior, and the point from which to look for its mode.

    Attributes
    ----------
    exact_fit_count
        The number of subjects with more rows than terms and zero residuals.
    """

    posterior: BlockedPosterior
    theta: Float[np.ndarray, " theta"]
    exact_fit_count: int


def standardize_problem(problem: FitProblem, extension_theta: np.ndarray) -> StartingPoint:
    """Standardize the data, with the added parameters at the unconstrained `extension_theta`.

    Every step commutes with a change of units and with any linear recoding of the design.
    """
    structure, prior, design, observations, block_size, _ = problem
    if prior.centre is not None and len(prior.centre["lam"]) != len(design.names):
        raise ValueError(
            f"The prior's centre has {len(prior.centre['lam'])} coefficients, but the model has "
            f"{len(design.names)}: {format_values(design.names)}."
        )
    (X,) = evaluate_design(structure, observations.X, observations.columns, extension_theta[None])
    scaling = _whiten_design(X, observations.y, design, prior)
    blocks = build_blocks(structure, scaling, observations, block_size)
    block_statistics = [
        compute_block_statistics(structure, scaling, block, extension_theta)
        if structure.added_terms
        else block.data
        for block in blocks
    ]
    statistics = jax.tree.map(lambda *fields: np.concatenate(fields), *block_statistics)
    tau, omega, exact_fit_count = _estimate_moments(statistics, scaling.residual_sd, design)
    scaling = scaling._replace(omega=np.exp(np.log(np.linalg.eigvalsh(omega)).mean()), tau=tau)
    start = np.zeros(len(omega)), omega, TYPICAL_NU, tau
    theta = location_scale.pack_theta(structure, scaling, extension_theta, start)
    if structure.has_subject_priors:
        scaling = _center_on_typical_subject(BlockedPosterior(structure, scaling, blocks), theta)
    if prior.centre is not None:
        scaling, start = _apply_prior_center(scaling, omega, prior.centre)
        theta = location_scale.pack_theta(structure, scaling, extension_theta, start)
        blocks = build_blocks(structure, scaling, observations, block_size)
    return StartingPoint(
        BlockedPosterior(structure, jax.tree.map(np.asarray, scaling), blocks),
        theta,
        exact_fit_count,
    )


def _apply_prior_center(
    estimated: StandardScale, omega: np.ndarray, prior_center: Mapping
) -> tuple[StandardScale, tuple]:
    """Return the scale that a prior's explicit center sets, and the moment estimates on it."""
    root = np.linalg.cholesky(prior_center["omega"]).T
    whitening, center, tau = np.linalg.inv(root), root @ prior_center["lam"], prior_center["tau"]
    scaling = StandardScale(
        root, whitening, center, np.sqrt(tau), 1.0, prior_center["nu"], tau, estimated.prior_sds
    )
    lam = root @ estimated.whitening @ estimated.center - center
    basis_change = estimated.root @ whitening
    return scaling, (lam, basis_change.T @ omega @ basis_change, prior_center["nu"], estimated.tau)


def check_row_by_row(problem: FitProblem, extension_theta: np.ndarray) -> None:
    """Reject added terms such as ``t - t.mean()``, which depend on other rows."""
    structure, _, design, (_, _, X, columns, _), *_ = problem
    (reference,) = evaluate_design(structure, X, columns, extension_theta[None])
    for row in (0, len(X) // 2, len(X) - 1):
        copies = {name: np.full(len(X), column[row]) for name, column in columns.items()}
        isolated = evaluate_design(structure, X, copies, extension_theta[None])[0, row]
        is_changed = np.abs(isolated - reference[row]) > 1e-9 * np.abs(reference).max(axis=0)
        if is_changed.any():
            raise ValueError(
                f"The term {design.names[is_changed.argmax()]!r} must depend on its own row alone. "
                "Compute means, maxima and lags beforehand, as columns of the data."
            )


def _whiten_design(
    X: np.ndarray, y: np.ndarray, design: LocationScaleDesign, prior: Prior
) -> StandardScale:
    row_count, p = X.shape
    triangle = np.zeros((p + 1, p + 1))
    factor = compute_triangular_factor(np.column_stack([X, y]))
    triangle[: len(factor)] = factor / np.sqrt(row_count)
    triangle *= np.where(np.diag(triangle) < 0, -1, 1)[:, None]
    root, center, residual_sd = triangle[:p, :p], triangle[:p, p], float(triangle[p, p])
    # R has the singular values of X, so a well-conditioned design needs no second pass.
    if not np.diag(root).all() or np.linalg.cond(root / np.hypot.reduce(root)) > 1e8:
        check_rank(X, design.names)
    if residual_sd <= 1e-14 * np.hypot.reduce(center):
        raise _create_exact_fit_error(design)
    return StandardScale(
        root, np.linalg.inv(root), center, residual_sd, 1.0, TYPICAL_NU, 1.0, prior.sds
    )


def _estimate_moments(
    statistics: Statistics, residual_sd: float, design: LocationScaleDesign
) -> tuple[float, np.ndarray, int]:
    """Estimate τ from subjects' residuals and the whitened Ω by one EM step; count exact fits."""
    row_counts, anchor, gram, cross, squares = (
        np.array(field[statistics.rows > 0]) for field in statistics
    )
    identity = np.eye(gram.shape[-1])
    residual_df = np.maximum(row_counts - len(identity), 0)
    # Subjects with zero residuals carry no information on the typical size of σ.
    has_residuals = (residual_df > 0) & (squares > _bound_rounding_error(gram, cross, residual_sd))
    if has_residuals.any():
        weights = residual_df[has_residuals]
        tau = np.exp(np.average(np.log(squares[has_residuals] / weights), weights=weights))
    elif residual_df.any():
        raise _create_exact_fit_error(design)
    else:
        tau = residual_sd**2 / 2

    covariance = np.linalg.inv(gram + identity * max(tau / residual_sd**2, 1e-13))
    effects = np.einsum("spq,sq->sp", covariance, cross + np.einsum("spq,sq->sp", gram, anchor))
    effects /= np.sqrt((squares + 4 * tau) / (residual_df + 4))[:, None]
    omega = np.linalg.inv(effects.T @ effects / len(effects) + covariance.mean(axis=0))
    return tau, omega, int(np.sum((residual_df > 0) & ~has_residuals))


def _bound_rounding_error(gram: np.ndarray, cross: np.ndarray, residual_sd: float) -> np.ndarray:
    """Bound the part of r'r that is due only to the anchor's ridge and to rounding."""
    diagonal = np.einsum("spp->sp", gram)
    return 100 * np.sum(cross**2 / (diagonal + 1e-6), axis=1) + 1e-24 * residual_sd**2


def _center_on_typical_subject(posterior: BlockedPosterior, theta: np.ndarray) -> StandardScale:
    """Center the prior on the typical subject's ν and τ, whatever the units of its covariates."""
    scaling, priors = posterior.scaling, posterior.compute_subject_priors(theta)
    for name, values in (("nu", priors.nu), ("tau", priors.tau)):
        typical = getattr(scaling, name)
        scaling = scaling._replace(**{name: typical**2 / np.exp(np.log(values).mean())})
    return scaling


def _create_exact_fit_error(design: LocationScaleDesign) -> ValueError:
    return ValueError(
        f"The terms fit each subject's {design.outcome!r} exactly, which leaves no residual "
        "variance to estimate. Check that the outcome varies within subjects."
    )
