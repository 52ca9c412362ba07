"""Check a normal approximation by importance sampling, and correct it by sequential Monte Carlo."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from clustglmm_jax.inference.newton import NewtonResult

# Unnormalized, and -inf outside the support.
LogDensity = Callable[[Float[np.ndarray, "draws theta"]], Float[np.ndarray, " draws"]]

_MAX_PARETO_K = 0.7
_RECHECK_PAIR_COUNT = 256
_MIN_PARTICLES = 2000
_MIN_DF = 7
_MAX_SWEEPS = 30
_MAX_STAGES = 15


class ImportanceCheck(NamedTuple):
    """Diagnostics of the normal approximation as an importance proposal.

    Attributes
    ----------
    efficiency
        The effective sample size divided by the number of draws.
    mean
        The importance estimate of the posterior mean.
    """

    pareto_k: float
    efficiency: float
    mean: Float[np.ndarray, " theta"]

    @property
    def is_accurate(self) -> bool:
        """Whether no correction is needed. The Pareto k of near-constant ratios is only noise."""
        return self.efficiency >= (0.9 if self.pareto_k <= _MAX_PARETO_K else 0.98)


def check_normal_approximation(
    log_density: LogDensity, mode: NewtonResult, cost: int, rng: np.random.Generator
) -> ImportanceCheck:
    """Compute importance diagnostics of the normal approximation at `mode`.

    `cost` counts the terms of one evaluation of `log_density`. Large data get fewer draws, since
    each costs more and their ratios vary less; a borderline result is rechecked with more.
    """

    def run_check(pair_count: int) -> ImportanceCheck:
        # With antithetic pairs, the error of the mean shrinks with the variation of the ratios.
        half = rng.standard_normal((pair_count, len(mode.theta)))
        noise = np.concatenate([half, -half])
        thetas = mode.theta + noise @ mode.scale.T
        log_ratios = log_density(thetas) + np.sum(noise**2, axis=1) / 2
        return ImportanceCheck(
            estimate_pareto_k(log_ratios),
            _compute_efficiency(log_ratios),
            softmax(log_ratios) @ thetas,
        )

    pair_count = int(np.clip(2**16 // cost, 32, 1024))
    check = run_check(pair_count)
    is_borderline = check.efficiency < 0.95 or check.pareto_k > _MAX_PARETO_K
    if is_borderline and pair_count < _RECHECK_PAIR_COUNT:
        return run_check(_RECHECK_PAIR_COUNT)
    return check


def estimate_pareto_k(log_ratios: Float[np.ndarray, " draws"]) -> float:
    """Estimate the tail shape of importance ratios (Vehtari et al., 2024).

    The estimator is that of Zhang and Stephens (2009). ArviZ has it too, but takes longer to
    import than most fits take to run.
    """
    tail_size = int(np.ceil(min(len(log_ratios) / 5, 3 * np.sqrt(len(log_ratios)))))
    tail = np.exp(np.sort(log_ratios)[-tail_size - 1 :] - log_ratios.max())
    excess = tail[1:] - tail[0]
    quartile = excess[int(tail_size / 4 + 0.5) - 1]
    if not quartile > 1e-100:
        return np.inf
    grid_size = 30 + int(np.sqrt(tail_size))
    grid = 1 / excess[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(grid, excess)).mean(axis=1)
    profile = tail_size * (np.log(-grid / shapes) - shapes - 1)
    shape = np.log1p(-(softmax(profile) @ grid) * excess).mean()
    return float((tail_size * shape + 10 * 0.5) / (tail_size + 10))


def sample_particles(
    log_density: LogDensity,
    mode: NewtonResult,
    draw_count: int,
    rng: np.random.Generator,
    report_steps: Callable[[int], object],
) -> tuple[Float[np.ndarray, "particles theta"], bool]:
    """Return at least `draw_count` particles of tempered SMC, and whether they have mixed.

    The target moves from a t around `mode` to `log_density`, as far at each stage as keeps the
    efficiency above 0.5 (Del Moral et al., 2006). Metropolis sweeps then rejuvenate the resampled
    particles. `report_steps` is called after each sweep.
    """
    base = _MultivariateT(mode.theta, mode.scale)
    thetas = base.sample(max(draw_count, _MIN_PARTICLES), rng)
    log_densities, power = log_density(thetas), 0.0
    for _ in range(_MAX_STAGES):
        log_ratios = log_densities - base.log_prob(thetas)
        steps = (1 - power) * 0.8 ** np.arange(40)
        step = next((x for x in steps if _compute_efficiency(x * log_ratios) > 0.5), steps[-1])
        power = 1.0 if step == steps[0] else power + step

        # Systematic resampling keeps copies adjacent, so the reported ESS reflects duplicates.
        levels = (rng.random() + np.arange(len(thetas))) / len(thetas)
        ancestors = np.searchsorted(np.cumsum(softmax(step * log_ratios))[:-1], levels)
        thetas, log_densities = thetas[ancestors], log_densities[ancestors]

        is_stale = np.ones(len(thetas), dtype=bool)
        for _ in range(_MAX_SWEEPS):
            is_stale &= ~_run_sweep(log_density, base, power, thetas, log_densities, rng)
            report_steps(1)
            if is_stale.mean() < (0.05 if power == 1 else 0.5):
                break
        else:
            return thetas, False
        if power == 1:
            return thetas, True
    return thetas, False


def compute_moments(thetas: Float[np.ndarray, "draws theta"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of `thetas`, and the Cholesky factor of their covariance."""
    center = thetas.mean(axis=0)
    scale = np.asarray(np.linalg.qr((thetas - center) / np.sqrt(len(thetas)), mode="r")).T
    return center, scale * np.sign(np.diag(scale))


class _MultivariateT(NamedTuple):
    """``scipy.stats`` has this too, but importing it would slow the first fit."""

    center: np.ndarray
    scale: np.ndarray

    @property
    def df(self) -> int:
        """At least the dimension, or most of the mass would lie far out in the tails."""
        return max(_MIN_DF, len(self.scale))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        factor = np.sqrt(self.df / rng.chisquare(self.df, (count, 1)))
        return self.center + factor * rng.standard_normal((count, len(self.scale))) @ self.scale.T

    def log_prob(self, thetas: np.ndarray) -> np.ndarray:
        """Compute the log density, up to a constant."""
        distances = np.sum(((thetas - self.center) @ np.linalg.inv(self.scale).T) ** 2, axis=1)
        return -(self.df + len(self.scale)) / 2 * np.log1p(distances / self.df)


def _run_sweep(
    log_density: LogDensity,
    base: _MultivariateT,
    power: float,
    thetas: np.ndarray,
    log_densities: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Update `thetas` and `log_densities` in place; return which took the independent proposal.

    A random walk follows, for the tails, where the independent proposal is seldom accepted.
    """

    def accept_proposal(proposed: np.ndarray, log_correction: np.ndarray | float) -> np.ndarray:
        proposed_densities = log_density(proposed)
        target_change = proposed_densities - log_densities
        base_change = base.log_prob(proposed) - base.log_prob(thetas)
        log_ratio = power * target_change + (1 - power) * base_change + log_correction
        is_accepted = log_ratio > -rng.exponential(size=len(thetas))
        thetas[is_accepted] = proposed[is_accepted]
        log_densities[is_accepted] = proposed_densities[is_accepted]
        return is_accepted

    (particle_count, dimension), (center, scale) = thetas.shape, compute_moments(thetas)
    proposal = _MultivariateT(center, np.sqrt(1 - 1 / base.df) * scale)
    proposed = proposal.sample(particle_count, rng)
    is_accepted = accept_proposal(proposed, proposal.log_prob(thetas) - proposal.log_prob(proposed))
    steps = rng.standard_normal(thetas.shape) @ proposal.scale.T * 2 / np.sqrt(dimension)
    accept_proposal(thetas + steps, 0.0)
    return is_accepted


def _compute_efficiency(log_weights: np.ndarray) -> float:
    weights = softmax(log_weights)
    return float(1 / (len(weights) * weights @ weights))
