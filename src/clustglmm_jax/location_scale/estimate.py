"""Draw from the posterior by the cheapest accurate method, and assess convergence."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from clustglmm_jax._arrays import round_up_size
from clustglmm_jax.inference import nuts, smc
from clustglmm_jax.inference.newton import NewtonResult
from clustglmm_jax.location_scale.blocks import build_blocks
from clustglmm_jax.location_scale.posterior import BlockedPosterior
from clustglmm_jax.location_scale.progress import ProgressReporter
from clustglmm_jax.location_scale.standardization import (
    FitProblem,
    StartingPoint,
    check_row_by_row,
    standardize_problem,
)
from clustglmm_jax.models.location_scale import StandardScale, compute_log_posterior
from clustglmm_jax.posterior.convergence import MAX_R_HAT, MIN_ESS
from clustglmm_jax.posterior.diagnostics import compute_convergence_table

_MAX_RESCALINGS = 6
# The fallback to NUTS is extended to these multiples of its initial length, until it converges.
_NUTS_LENGTH_FACTORS = (1, 1.5, 2, 3, 4)
# Below this efficiency, NUTS gains more from a run of SMC to set its coordinates than that costs.
_MIN_EFFICIENCY_WITHOUT_SMC = 0.1
# τ has collapsed if its mode is below this fraction of its estimate from nonzero residuals.
_MIN_TAU_RATIO = 1e-6


@dataclass(frozen=True, eq=False)
class PosteriorEstimate:
    """Draws of θ with their source and diagnostics.

    Attributes
    ----------
    pareto_k, efficiency
        The importance check of the normal approximation.
    source
        ``"normal"``, ``"smc"`` or ``"nuts"``.
    convergence_error
        Why the optimizer or the chains did not converge, with advice; empty if they did.
    is_poor_approximation
        Whether the draws are from a normal approximation that is known to be poor.
    """

    scaling: StandardScale
    mode: Float[np.ndarray, " theta"]
    pareto_k: float
    efficiency: float
    thetas: Float[np.ndarray, "chains draws theta"]
    source: str
    convergence_error: str = ""
    is_poor_approximation: bool = False
    diverging: Bool[np.ndarray, "chains draws"] | None = None


def estimate_posterior(
    problem: FitProblem, method: str, draw_count: int, seed: int, progress: ProgressReporter
) -> PosteriorEstimate:
    """Find the mode, then draw by the cheapest method that is accurate."""
    structure, rng = problem.structure, np.random.default_rng(seed)
    posterior, mode = _find_mode_and_scale(problem)
    if not mode.is_converged and not structure.is_proper:
        raise ValueError(
            "With prior='losmix' these data have no interior optimum: the objective keeps "
            "improving as nu or omega diverges, which that improper prior allows when subjects "
            "differ little in variance or in a coefficient. Use the default prior."
        )
    check = smc.check_normal_approximation(
        posterior.compute_log_densities, mode, posterior.cost, rng
    )
    mode_fields = posterior.scaling, mode.theta, check.pareto_k, check.efficiency

    if method == "laplace" and mode.is_converged and (check.is_accurate or not structure.is_proper):
        center = check.mean if structure.is_proper else mode.theta
        thetas = center + rng.standard_normal((1, draw_count, len(center))) @ mode.scale.T
        return PosteriorEstimate(
            *mode_fields, thetas, "normal", is_poor_approximation=not check.is_accurate
        )

    center, scale = mode.theta, mode.scale
    needs_smc = method == "laplace" or check.efficiency < _MIN_EFFICIENCY_WITHOUT_SMC
    if mode.is_converged and needs_smc:
        with progress.track_steps("Sequential Monte Carlo", None) as report_steps:
            particles, is_mixed = smc.sample_particles(
                posterior.compute_log_densities, mode, draw_count, rng, report_steps
            )
        if method == "laplace" and is_mixed:
            return PosteriorEstimate(*mode_fields, _thin_draws(particles, draw_count), "smc")
        # Even unmixed particles estimate the covariance better than the Hessian at the mode.
        center, scale = smc.compute_moments(particles)

    block_size = problem.nuts_block_size or round_up_size(len(problem.observations.row_counts))
    (block,) = build_blocks(structure, posterior.scaling, problem.observations, block_size)
    initial_count = max(1000, -(-draw_count // nuts.CHAIN_COUNT))
    fallback_counts = [int(initial_count * factor) for factor in _NUTS_LENGTH_FACTORS]
    draw_counts = [draw_count] if method == "nuts" else fallback_counts
    log_density = Partial(compute_log_posterior, structure, posterior.scaling, block)
    track_steps = partial(progress.track_steps, "NUTS")
    for thetas, diverging in nuts.sample_chains(  # noqa: B007
        log_density, center, scale, draw_counts, rng, track_steps
    ):
        if not (mixing_error := _describe_poor_mixing(thetas)):
            break
    convergence_error = mixing_error or _describe_divergences(diverging)
    if method == "laplace":
        thetas, diverging = (
            _thin_draws(np.concatenate(chains), draw_count) for chains in (thetas, diverging)
        )
    return PosteriorEstimate(*mode_fields, thetas, "nuts", convergence_error, diverging=diverging)


def _thin_draws(values: np.ndarray, draw_count: int) -> np.ndarray:
    """Keep evenly spaced draws, as one chain."""
    return values[None, np.arange(draw_count) * len(values) // draw_count]


def _find_mode_and_scale(problem: FitProblem) -> tuple[BlockedPosterior, NewtonResult]:
    """Find the mode. The scale is estimated again there, so it is independent of the start."""
    start = _select_starting_point(problem)
    extension_slice = slice(problem.structure.extension_size)
    if problem.structure.added_terms:
        check_row_by_row(problem, start.theta[extension_slice])
    mode = start.posterior.find_mode(start.theta)
    for _ in range(_MAX_RESCALINGS):
        sds = np.linalg.norm(mode.scale[extension_slice], axis=1)
        shifts = np.abs(mode.theta - start.theta)[extension_slice] / sds
        if not mode.is_converged or (shifts < 0.01).all():
            break
        start = standardize_problem(problem, mode.theta[extension_slice])
        mode = start.posterior.find_mode(start.theta)
    if start.exact_fit_count and mode.theta[-1] - start.theta[-1] < np.log(_MIN_TAU_RATIO):
        raise ValueError(
            f"The terms fit {problem.design.outcome!r} exactly in {start.exact_fit_count} "
            "subjects, and the likelihood grows without bound as their residual SD goes to zero. "
            "The model needs a continuous outcome: drop the subjects that stay at a floor or a "
            "ceiling, or use Model with an ordinal or a count family."
        )
    return start.posterior, mode


def _select_starting_point(problem: FitProblem) -> StartingPoint:
    extension = problem.structure.extension
    if extension is None:
        return standardize_problem(problem, np.empty(0))

    best_start, max_value = None, -np.inf
    failure = ValueError(
        "The posterior is not finite at any starting value. Check that each parameter's prior "
        "covers sensible values, and that the extension's functions have derivatives there."
    )
    for extension_theta in extension.initial_values if extension.size else [np.empty(0)]:
        try:
            start = standardize_problem(problem, extension_theta)
        except ValueError as error:
            # A draw from the prior may make a term constant or infinite where another does not.
            failure = error
            continue
        value, _, information = start.posterior.compute_derivatives(start.theta)
        if value > max_value and np.isfinite(information).all():
            best_start, max_value = start, value
    if best_start is None:
        raise failure
    return best_start


def _describe_poor_mixing(thetas: np.ndarray) -> str:
    """Return a message if R-hat or ESS fails its threshold, else an empty string."""
    table = compute_convergence_table(xr.Dataset({"theta": (("chain", "draw", "entry"), thetas)}))
    r_hat, ess = table["r_hat"].to_numpy().max(), table["ess_bulk"].to_numpy().min()
    if r_hat < MAX_R_HAT and ess >= MIN_ESS:
        return ""
    return (
        f"R-hat is up to {r_hat:.3f} and bulk ESS down to {ess:.0f}, where below "
        f"{MAX_R_HAT} and at least {MIN_ESS} are needed. "
        f"Fit with method='nuts', draws={max(4 * thetas.shape[1], 1000)}."
    )


def _describe_divergences(diverging: np.ndarray) -> str:
    """Return a message if too many transitions diverged, else an empty string."""
    if diverging.mean() > 0.005:
        return (
            f"{diverging.mean():.1%} of the transitions diverged, so part of the posterior may be "
            "missed. Use fewer terms, or tighter priors for the added parameters."
        )
    return ""
