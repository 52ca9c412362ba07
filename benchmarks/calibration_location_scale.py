"""Simulation-based calibration of whole location-scale fits (Talts et al., 2018).

    python benchmarks/calibration_location_scale.py [--replications 200] [--figure ranks.png]

Each replication draws hyperparameters from a fixed prior and data from the model, with NumPy and
SciPy alone, and fits them. If the posterior is right, the rank of each true value among the draws
is uniform. The data's log-likelihood is ranked too, since it shows faults of the joint posterior
that no margin does (Modrák et al., 2023). The exit status is 1 if any ranks are not uniform.
"""

import argparse
import sys
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import linalg, stats

import clustglmm_jax as cg
from clustglmm_jax.location_scale import Prior
from clustglmm_jax.plots.canvas import create_panels

CENTER = {"lam": [1.0, -0.5], "omega": [[0.8, 0.3], [0.3, 2.0]], "nu": 10.0, "tau": 0.5}
PRIOR = Prior(centre=CENTER, lam_sd=2, log_omega_sd=1.5, log_nu_sd=1, log_tau_sd=1)
LOG_RATE = -1.5, 0.5
FALSE_ALARM_RATE = 0.01
BIN_COUNT = 10

LINEAR_MODEL = cg.LocationScale("y ~ t", subject="id", prior=PRIOR)
DECAY_MODEL = cg.LocationScale(
    "y ~ 1",
    subject="id",
    prior=PRIOR,
    parameters={"rate": dist.LogNormal(*LOG_RATE)},
    terms=lambda params, rows: {"decay": jnp.exp(-params["rate"] * rows["t"])},
    hyperparameters=lambda params, hyper, subject: {"nu": hyper.nu * subject["x"]},
)


class Scenario(NamedTuple):
    model: cg.LocationScale
    subject_count: int
    max_rows: int
    method: str = "laplace"


SCENARIOS = {
    "few": Scenario(LINEAR_MODEL, 12, 8),
    "short": Scenario(LINEAR_MODEL, 30, 3),
    "many": Scenario(LINEAR_MODEL, 500, 20),
    "nuts": Scenario(LINEAR_MODEL, 12, 8, "nuts"),
    "extension": Scenario(DECAY_MODEL, 10, 25),
}


def draw_hyperparameters(rng):
    root, square = linalg.cholesky(CENTER["omega"]), rng.normal(0, PRIOR.log_omega_sd, (2, 2))
    covariance = PRIOR.lam_sd**2 * CENTER["tau"] * linalg.inv(CENTER["omega"])
    return (
        rng.multivariate_normal(CENTER["lam"], covariance),
        root.T @ linalg.expm((square + square.T) / 2) @ root,
        CENTER["nu"] * rng.lognormal(0, PRIOR.log_nu_sd),
        CENTER["tau"] * rng.lognormal(0, PRIOR.log_tau_sd),
    )


def collect_quantities(lam, omega, nu, tau, beta, sigma, log_likelihood):
    return {
        "lam 1": lam[..., 0],
        "lam 2": lam[..., 1],
        "omega 11": omega[..., 0, 0],
        "omega 12": omega[..., 0, 1],
        "omega 22": omega[..., 1, 1],
        "nu": nu,
        "tau": tau,
        "a subject's beta 2": beta[..., 1],
        "a subject's sigma": sigma,
        "log-likelihood": log_likelihood,
    }


def simulate_dataset(scenario, rng):
    """Return a data set, and the true value of each quantity."""
    lam, omega, nu, tau = draw_hyperparameters(rng)
    is_extended, rate = scenario.model is DECAY_MODEL, rng.lognormal(*LOG_RATE)
    root, columns, log_likelihood = linalg.cholesky(linalg.inv(omega), lower=True), [], 0.0
    for subject in range(scenario.subject_count):
        t = rng.uniform(0, 15 if is_extended else 3, rng.integers(1, scenario.max_rows + 1))
        X = np.column_stack([np.ones(len(t)), np.exp(-rate * t) if is_extended else t])
        x = rng.uniform(1, 5) if is_extended else 1.0
        sigma = np.sqrt(nu * x * tau / rng.chisquare(nu * x))
        beta = lam + sigma * root @ rng.normal(size=2)
        y = rng.normal(X @ beta, sigma)
        shape = tau * (np.eye(len(t)) + X @ root @ root.T @ X.T)
        log_likelihood += stats.multivariate_t.logpdf(y, X @ lam, shape, nu * x)
        columns.append(np.broadcast_arrays(subject, t, x, y))
    data = pd.DataFrame(np.hstack(columns).T, columns=["id", "t", "x", "y"])
    truth = collect_quantities(lam, omega, nu, tau, beta, sigma, log_likelihood)
    return data, truth | ({"rate": rate} if is_extended else {})


def run_replicate(scenario, seed):
    """Return each quantity's rank as a fraction of the draws, and the source of the draws."""
    data, truth = simulate_dataset(
        scenario, np.random.default_rng([seed, scenario.subject_count, 7])
    )
    fit = scenario.model.fit(data, method=scenario.method, seed=seed, progress=False)
    last_subject = fit.subject_draws(scenario.subject_count - 1).isel(subject=0)
    arrays = [fit.posterior[name] for name in CENTER]
    arrays += [last_subject["beta"], last_subject["sigma"], fit.log_likelihood().sum("subject")]
    draws = dict(fit.posterior) | collect_quantities(*map(np.asarray, arrays))
    ranks = {name: float(np.mean(draws[name] < value)) for name, value in truth.items()}
    return ranks, fit.source if fit.converged else "not converged"


def compute_p_values(ranks):
    """Test uniformity in two ways: for a shift, and for intervals of the wrong width."""
    shift = stats.kstest(ranks, "uniform").pvalue
    width = stats.kstest(np.abs(2 * ranks - 1), "uniform").pvalue
    coverage = np.mean((ranks >= 0.025) & (ranks <= 0.975))
    return pd.Series({"p shift": shift, "p width": width, "95% coverage": coverage})


def plot_ranks(ranks, path):
    columns = [(f"{name}: {key}", table[key]) for name, table in ranks.items() for key in table]
    figure, axes = create_panels(len(columns), None, size=(2.6, 1.6), columns=5, sharey=True)
    for panel, (title, values) in zip(axes, columns, strict=True):
        panel.axhspan(*stats.binom.interval(0.99, len(values), 1 / BIN_COUNT), color="0.9")
        panel.hist(values, BIN_COUNT, range=(0, 1), rwidth=0.9)
        panel.set_title(title, fontsize="small")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--figure", help="a file for histograms of the ranks")
    options = parser.parse_args()

    ranks, p_values = {}, []
    for name in options.scenarios:
        results = [run_replicate(SCENARIOS[name], seed) for seed in range(options.replications)]
        ranks[name] = pd.DataFrame([fractions for fractions, _ in results])
        table = ranks[name].apply(compute_p_values).T
        p_values.extend(table[["p shift", "p width"]].to_numpy().ravel())
        print(f"\n{name}: {dict(Counter(source for _, source in results))}")
        print(table.round(3).to_string(), flush=True)
    if options.figure:
        plot_ranks(ranks, options.figure)
    threshold = FALSE_ALARM_RATE / len(p_values)
    print(
        f"\nThe least of {len(p_values)} p-values is {min(p_values):.4f}; "
        f"below {threshold:.5f} fails."
    )
    sys.exit(int(min(p_values) < threshold))


if __name__ == "__main__":
    main()
