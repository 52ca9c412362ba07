"""Simulated data and oracles for the location-scale model, made with NumPy and SciPy alone."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import stats

from clustglmm_jax.location_scale import LocationScale

LAM = np.array([1.0, -0.5])
OMEGA = np.array([[0.8, 0.3], [0.3, 2.0]])


def draw_effects(rng, subject_count, lam, omega, nu, tau):
    sigma = np.sqrt(tau * nu / rng.chisquare(nu, subject_count))
    deviations = rng.multivariate_normal(np.zeros(len(lam)), np.linalg.inv(omega), subject_count)
    return lam + sigma[:, None] * deviations, sigma


def simulate_lines(seed, row_counts, *, omega=OMEGA, nu=8.0, tau=0.5):
    """Draw y ~ x. Return the frame, and each subject's intercept, slope and sigma."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(len(row_counts)), row_counts)
    beta, sigma = draw_effects(rng, len(row_counts), LAM, omega, nu, tau)
    x = rng.normal(0.5, 1, len(ids))
    y = beta[ids, 0] + beta[ids, 1] * x + sigma[ids] * rng.normal(size=len(ids))
    return pd.DataFrame({"id": ids, "x": x, "y": y}), np.column_stack([beta, sigma])


def simulate_decays(seed):
    """Draw ten subjects and their hyperparameters as in the extension of the losmix vignette."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(2, 2))
    truth = {
        "lam": rng.normal(size=2),
        "omega": root.T @ root / 10,
        "nu": rng.uniform(50, 100),
        "tau": rng.exponential() / 100,
    }
    gamma, x, row_counts = rng.uniform(0, 0.2), rng.uniform(1, 5, 10), rng.integers(20, 51, 10)
    beta, sigma = draw_effects(rng, 10, **truth | {"nu": truth["nu"] * x})
    ids = np.repeat(np.arange(10), row_counts)
    t = np.concatenate([np.arange(1, count + 1) for count in row_counts])
    y = beta[ids, 0] + beta[ids, 1] * np.exp(-gamma * t) + sigma[ids] * rng.normal(size=len(t))
    data = pd.DataFrame({"id": ids, "t": t, "x": x[ids], "y": y})
    return data, truth | {"gamma": gamma}, np.column_stack([beta, sigma])


def create_decay_model(gamma=None, prior="default"):
    return LocationScale(
        "y ~ 1",
        subject="id",
        prior=prior,
        parameters={"gamma": dist.LogNormal(-2, 1.5) if gamma is None else gamma},
        terms=lambda params, rows: {"decay": jnp.exp(-params["gamma"] * rows["t"])},
        hyperparameters=lambda params, hyper, subject: {"nu": hyper.nu * subject["x"]},
    )


def is_covered(table, truth):
    return (table["lower"].to_numpy() <= truth) & (truth <= table["upper"].to_numpy())


def compute_multivariate_t_log_density(y, X, lam, omega, nu, tau):
    """One subject's marginal log-likelihood."""
    shape = tau * (np.eye(len(y)) + X @ np.linalg.solve(omega, X.T))
    return stats.multivariate_t(X @ lam, shape, df=nu).logpdf(y)


def assert_close(actual, expected, tolerance):
    """Compare relative to the largest entry, since an exact zero has no relative error."""
    expected = np.asarray(expected, dtype=float)
    atol = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=atol)
