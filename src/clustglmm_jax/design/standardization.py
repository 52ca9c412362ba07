"""The linear change of coordinates between the data's scale and the one that priors act on."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from clustglmm_jax.models.families import Family

ScalingMethod = Literal["none", "columns", "whiten"]
Columns = Float[np.ndarray, "row column"]


@dataclass(frozen=True, eq=False)
class Scaling:
    """``coefficients = origin + unit·(basis @ standardized ones)``, and likewise for effects.

    The cluster part's columns come first and `basis` is upper triangular. So a shared coefficient
    never depends on a cluster's, and the change leaves the likelihood as it is.
    """

    unit: float
    origin: Float[np.ndarray, "column predictor"]
    basis: Float[np.ndarray, "column column"]
    random_basis: Float[np.ndarray, "effect effect"]

    @classmethod
    def identity(cls, column_count: int, effect_count: int, width: int) -> "Scaling":
        return cls(1.0, np.zeros((column_count, width)), np.eye(column_count), np.eye(effect_count))


def learn_scaling(
    method: ScalingMethod,
    family: Family,
    response: Float[np.ndarray, " row"],
    offset: Float[np.ndarray, " row"],
    level_count: int,
    columns: Columns,
    random: Columns,
) -> Scaling:
    """Standardize one outcome on its observed rows."""
    width = level_count - 1 if family.support == "nominal" else 1
    if method == "none":
        return Scaling.identity(columns.shape[1], random.shape[1], width)
    if method == "whiten":
        basis, random_basis = compute_whitening_basis(columns), compute_whitening_basis(random)
    else:
        basis, random_basis = _compute_column_basis(columns), _compute_column_basis(random)

    intercepts = np.zeros(width)
    if method == "whiten" or family.has_scaled_response:
        intercepts = family.estimate_intercepts(response, offset, level_count)
    constant = _solve_for_constant(columns)
    unit = 1.0
    if family.has_scaled_response:
        residuals = response - offset - intercepts * constant.any()
        unit = float(np.sqrt(residuals @ residuals / (len(residuals) - 1))) or 1.0
    return Scaling(unit, np.outer(constant, intercepts), basis, random_basis)


def compute_whitening_basis(columns: Columns) -> Float[np.ndarray, "column column"]:
    """Return the triangular basis in which the columns are orthogonal, with mean square 1."""
    triangle = np.linalg.qr(columns, mode="r")
    return np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None]) * np.sqrt(len(columns))


def _compute_column_basis(columns: Columns) -> Float[np.ndarray, "column column"]:
    """Scale each column, and center it if an intercept before it can absorb the mean."""
    sd = columns.std(0, ddof=1) if len(columns) > 1 else np.zeros(columns.shape[1])
    basis = np.diag(1 / np.where(sd > 0, sd, 1))
    for intercept in _find_intercepts(columns):
        is_later = np.arange(len(basis)) > intercept
        basis[intercept, is_later] = -(columns.mean(0) * np.diag(basis))[is_later]
    return basis


def _find_intercepts(columns: Columns) -> np.ndarray:
    return np.flatnonzero((columns == 1).all(0))


def _solve_for_constant(columns: Columns) -> Float[np.ndarray, " column"]:
    """Return the coefficients that give the constant 1, or zeros if there are none."""
    if len(intercepts := _find_intercepts(columns)):
        return np.eye(columns.shape[1])[intercepts[0]]
    basis = compute_whitening_basis(columns)
    coefficients = basis @ (columns @ basis).mean(0)
    return coefficients * np.allclose(columns @ coefficients, 1, rtol=0, atol=1e-9)
