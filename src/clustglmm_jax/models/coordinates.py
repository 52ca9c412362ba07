"""The parameters that the likelihood needs as one unconstrained vector, for Hamiltonian moves."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax.linalg import compute_cholesky_factors, select_columns
from clustglmm_jax.models.parameters import Parameters
from clustglmm_jax.models.structure import Structure


@dataclass(frozen=True)
class Coordinates:
    """Logits of the weights, the coefficients, log τ, and Σ⁻¹'s Cholesky factor with log diagonal.

    The hyperparameters are not among them, nor is ν.
    """

    structure: Structure

    @property
    def size(self) -> int:
        return int(self._block_ends[-1])

    def pack(self, parameters: Parameters) -> Float[Array, " coordinate"]:
        row, column = np.tril_indices(self.structure.effect_count)
        root = compute_cholesky_factors(parameters.random_precision)[:, row, column]
        blocks = (
            parameters.log_weights[:-1] - parameters.log_weights[-1],
            parameters.coefficients.ravel()[self._free_indices],
            jnp.log(parameters.precision[:, self.structure.has_sigma]),
            jnp.where(row == column, jnp.log(root), root),
        )
        return jnp.concatenate([block.ravel() for block in blocks])

    def unpack(
        self, x: Float[Array, " coordinate"], base: Parameters
    ) -> tuple[Parameters, Float[Array, ""]]:
        """Return `base` with the parameters in `x`, and the log Jacobian for `log_prior`."""
        structure, d = self.structure, self.structure.effect_count
        logits, free, log_precision, entries = jnp.split(x, self._block_ends[:-1])
        log_weights = jax.nn.log_softmax(jnp.append(logits, 0))
        expanded = select_columns(free, self._coordinate_indices)
        coefficients = jnp.where(structure.is_in_predictor, expanded, base.coefficients)
        gaussian = np.eye(len(structure.outcomes))[structure.has_sigma]
        log_precision = log_precision.reshape(len(base.precision), len(gaussian)) @ gaussian
        basis = np.eye(d * d)[np.tri(d, dtype=bool).ravel()]
        triangle = entries.reshape(len(base.random_precision), len(basis)) @ basis
        triangle = triangle.reshape(base.random_precision.shape)
        root = jnp.where(np.eye(d), jnp.exp(triangle * np.eye(d)), triangle)
        parameters = base._replace(
            log_weights=log_weights,
            coefficients=coefficients,
            precision=jnp.exp(log_precision),
            random_precision=root @ root.mT,
        )

        powers = np.diag(d + 1 - np.arange(d))
        return parameters, log_precision.sum() + (powers * triangle).sum()

    @cached_property
    def _flat_indices(self) -> Int[np.ndarray, "component coefficient"]:
        """The index of each coefficient's first occurrence in the flattened array."""
        count, size = self.structure.component_count, self.structure.coefficient_count
        is_varying = np.arange(size) < self.structure.cluster_coefficient_count
        return np.arange(size) + size * np.outer(range(count), is_varying)

    @cached_property
    def _free_indices(self) -> Int[np.ndarray, " free"]:
        return np.unique(self._flat_indices[:, self.structure.is_in_predictor])

    @cached_property
    def _coordinate_indices(self) -> Int[np.ndarray, "component coefficient"]:
        return np.searchsorted(self._free_indices, self._flat_indices)

    @cached_property
    def _block_ends(self) -> Int[np.ndarray, " block"]:
        structure, d = self.structure, self.structure.effect_count
        sizes = (
            structure.component_count - 1,
            len(self._free_indices),
            structure.count_copies("sigma") * structure.has_sigma.sum(),
            structure.count_copies("covariance") * d * (d + 1) // 2,
        )
        return np.cumsum(sizes)
