"""Evaluate the posterior block by block, so that memory is bounded and programs are reused."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from clustglmm_jax._jax import devices
from clustglmm_jax.inference import newton
from clustglmm_jax.location_scale.blocks import map_in_batches
from clustglmm_jax.models import location_scale
from clustglmm_jax.models.location_scale import (
    LocationScaleStructure,
    PaddedRows,
    StandardScale,
    SubjectBlock,
)
from clustglmm_jax.models.mnix import Hyperparameters

_CPU_BATCH_LIMITS, _ACCELERATOR_BATCH_LIMITS = (2**14, 256), (2**20, 2048)  # values, and draws
_SUBSAMPLE_STRIDE = 16
# The Newton tolerance where a pass over the subjects is expensive. The last step leaves an error of
# about its square in the mode and 1% in the covariance, well within the draws' Monte Carlo error.
_COARSE_TOLERANCE = 0.01

_compute_block_priors = jax.jit(location_scale.compute_subject_priors)


@dataclass(frozen=True, eq=False)
class BlockedPosterior:
    """The unnormalized log posterior of θ, as NumPy functions."""

    structure: LocationScaleStructure
    scaling: StandardScale
    blocks: list[SubjectBlock]

    @property
    def cost(self) -> int:
        """The number of subjects in one evaluation, or of rows if the design depends on θ."""
        return sum(map(_get_block_cost, self.blocks))

    def compute_derivatives(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Compute the log density, its gradient and its negative Hessian."""
        scaling, point = jax.device_put((self.scaling, theta))
        results = [_differentiate(self.structure, scaling, block, point) for block in self.blocks]
        value, gradient, hessian = jax.tree.map(
            lambda *terms: np.sum(terms, axis=0), *jax.device_get(results)
        )
        return value, gradient, -hessian

    def compute_log_densities(
        self, thetas: Float[np.ndarray, "draws theta"]
    ) -> Float[np.ndarray, " draws"]:
        """Compute the log density of many points; it is -inf where it is not finite."""
        total = reduce(operator.add, self.map_draws(location_scale.compute_log_posterior, thetas))
        return np.where(np.isfinite(total), total, -np.inf)

    def find_mode(
        self, theta: np.ndarray, tolerance: float = newton.DEFAULT_TOLERANCE
    ) -> newton.NewtonResult:
        """Run Newton's method from `theta`, first on a subsample if there are many blocks."""
        if len(self.blocks) > 2:
            blocks = self.blocks[::_SUBSAMPLE_STRIDE]
            blocks = [block._replace(prior_fraction=np.array(1 / len(blocks))) for block in blocks]
            coarse_mode = replace(self, blocks=blocks).find_mode(theta, 2 * _COARSE_TOLERANCE)
            theta = coarse_mode.theta if coarse_mode.is_converged else theta
            if self.structure.is_proper:
                tolerance = max(tolerance, _COARSE_TOLERANCE)
        return newton.find_mode(self.compute_derivatives, theta, tolerance)

    def map_draws(self, function: Callable[..., Any], thetas: np.ndarray) -> Iterator[Any]:
        """Apply ``function(structure, scaling, block, theta)`` to all draws, for each block."""
        for block in self.blocks:
            is_accelerator = devices.is_accelerator(block.mask.device)
            max_values, max_draws = (
                _ACCELERATOR_BATCH_LIMITS if is_accelerator else _CPU_BATCH_LIMITS
            )
            batch_size = int(np.clip(max_values // _get_block_cost(block), 1, max_draws))
            yield map_in_batches(
                function, (self.structure, self.scaling, block), thetas, batch_size
            )

    def compute_subject_priors(self, theta: np.ndarray) -> Hyperparameters:
        """Compute each subject's mNIX prior; raise ValueError if one is invalid."""
        block_priors = []
        for block in self.blocks:
            prior = _compute_block_priors(self.structure, self.scaling, block, theta)
            is_subject = np.asarray(block.mask) > 0
            event_shapes = (prior.lam.shape[-1:], prior.omega.shape[-2:], (), ())
            shapes = [is_subject.shape + shape for shape in event_shapes]
            block_priors.append([x[is_subject] for x in map(np.broadcast_to, prior, shapes)])
        lam, omega, nu, tau = priors = Hyperparameters._make(
            map(np.concatenate, zip(*block_priors, strict=True))
        )
        min_eigenvalues = np.linalg.eigvalsh(np.nan_to_num(omega, posinf=0, neginf=0))[:, 0]
        for name, values, lower_bound in (
            ("lam", lam.sum(axis=1), -np.inf),
            ("omega's smallest eigenvalue", min_eigenvalues, 0),
            ("nu", nu, 0),
            ("tau", tau, 0),
        ):
            if (is_invalid := ~(np.isfinite(values) & (values > lower_bound))).any():
                raise ValueError(
                    f"hyperparameters= makes {name} {values[is_invalid][0]:g} for "
                    f"{is_invalid.sum()} subjects, but it must be finite and above {lower_bound}. "
                    "Check the subject covariates, or pass them through exp."
                )
        return priors


@jax.jit
def _differentiate(
    structure: LocationScaleStructure, scaling: StandardScale, block: SubjectBlock, theta: Array
) -> tuple:
    """Compute the value, the gradient and the Hessian in one program."""

    def compute_gradient(theta: Array) -> tuple:
        value, gradient = jax.value_and_grad(location_scale.compute_log_posterior, argnums=3)(
            structure, scaling, block, theta
        )
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(compute_gradient, has_aux=True)(theta)
    return value, gradient, hessian


def _get_block_cost(block: SubjectBlock) -> int:
    return len(block.data.y if isinstance(block.data, PaddedRows) else block.mask)
