"""Fitting the location-scale model: optima, draws, invariance and coverage."""

import threading
import warnings
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import linalg, stats

import clustglmm_jax as cg
from clustglmm_jax.inference import nuts, smc
from clustglmm_jax.location_scale import Prior, estimate
from clustglmm_jax.posterior.diagnostics import import_arviz, to_idata
from tests.support.location_scale_data import (
    LAM,
    OMEGA,
    assert_close,
    compute_multivariate_t_log_density,
    create_decay_model,
    is_covered,
    simulate_decays,
    simulate_lines,
)
from tests.support.reference import load_dataset, load_reference_results

MODEL = cg.LocationScale("y ~ x", subject="id")
LOSMIX_MODEL = cg.LocationScale("y ~ x", subject="id", prior="losmix")
DECAY_MODEL = create_decay_model()
DATA = simulate_lines(0, [8] * 24)[0]


@pytest.fixture(scope="module")
def fit():
    return MODEL.fit(DATA)


@pytest.fixture(scope="module")
def nuts_fit():
    return MODEL.fit(DATA, method="nuts", draws=2000, progress=False)


def assert_same_posterior(first, second):
    """Compare three quantiles of each scalar, to 4.5 Monte Carlo standard errors."""
    for level in (0.1, 0.5, 0.9):
        quantiles = second.posterior.quantile(level, ("chain", "draw"))
        inverse_ess = sum(
            1 / fit.summary()[["ess_bulk", "ess_tail"]].min(axis=None) for fit in (first, second)
        )
        fractions = (first.posterior < quantiles).mean(("chain", "draw"))
        for name, fraction in fractions.items():
            assert np.abs(fraction - level).max() < 4.5 * np.sqrt(
                level * (1 - level) * inverse_ess
            ), name


@pytest.mark.parametrize(
    ("name", "dataset_name", "formula", "subject"),
    [
        ("example", "mnix_example", "y ~ 0 + x1 + x2 + x3", "id"),
        ("sleepstudy", "sleepstudy", "Reaction ~ Days", "Subject"),
        ("extension", "mnix_extension", None, None),
    ],
)
def test_losmix_prior_reproduces_reference_optimum(name, dataset_name, formula, subject):
    optimum = load_reference_results(f"losmix_{name}")["local_optimum"]
    if formula is None:
        model = create_decay_model(gamma=1.0, prior="losmix")
    else:
        model = cg.LocationScale(formula, subject=subject, prior="losmix")
    with pytest.warns(UserWarning, match="normal approximation is poor"):
        fit = model.fit(load_dataset(dataset_name))
    lam, omega, nu, tau, *gamma = fit.mode.values()
    psi = np.append(gamma, cg.mnix.to_psi(cg.mnix.Hyperparameters(lam, omega, nu, tau)))
    assert fit.converged
    np.testing.assert_allclose(psi, optimum["psi"], rtol=1e-5)
    # λ and log ν are linear in the fit's own coordinates, so their draws have losmix's SDs.
    sds = np.append(fit.posterior["lam"].std(("chain", "draw")), np.log(fit.posterior["nu"]).std())
    expected = np.sqrt(np.diag(optimum["inverse_hessian"]))[[*len(gamma) + np.arange(len(lam)), -2]]
    np.testing.assert_allclose(sds, expected, rtol=4.5 / np.sqrt(2 * 2000))


def simulate_equal_residuals():
    """Subjects who differ less in variance than chance would make them."""
    data, effects = simulate_lines(1, [8] * 24, nu=1e9)
    x, noise = (np.tile(values, 24) for values in np.random.default_rng(0).normal(size=(2, 8)))
    return data.assign(x=x, y=effects[data["id"], 0] + effects[data["id"], 1] * x + noise)


def simulate_equal_lines():
    """Subjects whose least-squares lines are identical."""
    residuals = [
        rows["y"] - np.polyval(np.polyfit(rows["x"], rows["y"], 1), rows["x"])
        for _, rows in DATA.groupby("id")
    ]
    return DATA.assign(y=DATA["x"] + pd.concat(residuals))


@pytest.mark.parametrize("simulate", [simulate_equal_residuals, simulate_equal_lines])
def test_no_interior_optimum_raises_only_with_losmix_prior(simulate):
    with pytest.raises(ValueError, match=r"no interior optimum.*Use the default prior"):
        LOSMIX_MODEL.fit(simulate())
    fit = MODEL.fit(simulate())
    assert fit.converged
    assert np.isfinite(fit.summary()).all(axis=None)


def test_losmix_prior_rejects_nuts():
    with pytest.raises(ValueError, match="improper"):
        LOSMIX_MODEL.fit(DATA, method="nuts")


def test_mode_is_stationary_point_of_scipy_posterior():
    center = {"lam": [0.5, 0.0], "omega": [[2.0, 0.5], [0.5, 1.0]], "nu": 4.0, "tau": 2.0}
    prior = Prior(centre=center, lam_sd=0.3, log_omega_sd=0.5, log_nu_sd=0.4, log_tau_sd=0.6)
    mode = cg.LocationScale("y ~ x", subject="id", prior=prior).fit(DATA).mode
    root = linalg.sqrtm(center["omega"])
    subjects = [(r["y"].to_numpy(), np.c_[np.ones(8), r["x"]]) for _, r in DATA.groupby("id")]

    def compute_log_posterior(point):
        lam, (a, b, c), logs = point[:2], point[2:5], point[5:]
        omega = root @ linalg.expm([[a, b], [b, c]]) @ root
        return (
            sum(
                compute_multivariate_t_log_density(y, X, lam, omega, *np.exp(logs))
                for y, X in subjects
            )
            + stats.multivariate_normal(center["lam"], 0.18 * linalg.inv(root @ root)).logpdf(lam)
            + stats.norm(0, [0.5, 0.5 / np.sqrt(2), 0.5]).logpdf([a, b, c]).sum()
            + stats.norm(np.log([4, 2]), [0.4, 0.6]).logpdf(logs).sum()
        )

    values, vectors = linalg.eigh(linalg.inv(root) @ mode["omega"] @ linalg.inv(root))
    logarithm = vectors * np.log(values) @ vectors.T
    point = np.r_[mode["lam"], logarithm[np.tril_indices(2)], np.log([mode["nu"], mode["tau"]])]
    gradient = [
        (compute_log_posterior(point + h) - compute_log_posterior(point - h)) / 2e-5
        for h in 1e-5 * np.eye(7)
    ]
    # The curvature is about 10, so this is the optimizer's 1e-5.
    assert np.abs(gradient).max() < 1e-4


def test_a_poor_normal_approximation_is_reported_and_corrected(fit, nuts_fit):
    assert (fit.source, nuts_fit.source) == ("smc", "nuts")
    assert fit.converged
    assert nuts_fit.converged
    assert f"poor (Pareto k {fit.pareto_k:.2f}" in str(fit)
    assert nuts_fit.idata["sample_stats"]["diverging"].shape == (4, 2000)
    assert_same_posterior(fit, nuts_fit)


def test_falls_back_to_nuts_if_smc_does_not_mix(monkeypatch, nuts_fit):
    monkeypatch.setattr(smc, "_MAX_SWEEPS", 1)
    fit = MODEL.fit(DATA, draws=1500, progress=False)
    assert (fit.source, fit.converged, fit.posterior["nu"].shape) == ("nuts", True, (1, 1500))
    assert_same_posterior(fit, nuts_fit)


def test_falls_back_to_nuts_if_newton_does_not_converge(monkeypatch, nuts_fit):
    monkeypatch.setattr("clustglmm_jax.inference.newton._MAX_STEPS", 1)
    fit = MODEL.fit(DATA, progress=False)
    assert (fit.source, fit.converged) == ("nuts", True)
    assert_same_posterior(fit, nuts_fit)


def test_interrupting_a_batch_cancels_running_chains(monkeypatch):
    def fit_problem(model, problem, ids, *arguments):
        if len(ids) == 5:
            sampling.wait(300)
            raise KeyboardInterrupt
        try:
            return original_fit(model, problem, ids, *arguments)
        finally:
            ended.set()

    def run_chunk(*arguments):
        sampling.set()
        interrupted.wait(300)
        chunks.append(None)
        return original_run_chunk(*arguments)

    original_fit, original_run_chunk, chunks = cg.LocationScale._fit_problem, nuts._run_chunk, []
    sampling, interrupted, ended = (threading.Event() for _ in range(3))
    monkeypatch.setattr(cg.LocationScale, "_fit_problem", fit_problem)
    monkeypatch.setattr(nuts, "_run_chunk", run_chunk)
    with pytest.raises(cg.Interrupted):
        MODEL.fit_many({0: simulate_lines(0, [8] * 5)[0], 1: DATA}, method="nuts", progress=False)
    interrupted.set()
    assert ended.wait(300)
    assert len(chunks) == nuts.CHAIN_COUNT


def test_nuts_fallback_is_extended_until_convergence(monkeypatch):
    monkeypatch.setattr(smc, "_MAX_SWEEPS", 1)
    monkeypatch.setattr(estimate, "_NUTS_LENGTH_FACTORS", (0.02, 0.04, 1, 2))
    assert MODEL.fit(DATA, progress=False).converged


def test_short_chains_are_not_converged():
    with pytest.warns(cg.ConvergenceWarning, match="draws=1000"):
        assert not MODEL.fit(DATA, method="nuts", draws=20, progress=False).converged


def test_divergences_are_not_converged():
    thetas, diverging = np.random.default_rng(0).normal(size=(4, 1000, 2)), np.zeros((4, 1000))
    assert not estimate._describe_poor_mixing(thetas)
    assert not estimate._describe_divergences(diverging)
    diverging[0, :40] = 1
    assert "1.0% of the transitions diverged" in estimate._describe_divergences(diverging)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_matches_arviz(shape):
    log_ratios = np.log(stats.genpareto(shape).rvs(4000, random_state=0))
    log_likelihood = xr.DataArray(np.dstack([-log_ratios] * 2), dims=("chain", "draw", "subject"))
    groups = {
        "posterior": log_likelihood.to_dataset(name="x"),
        "log_likelihood": log_likelihood.to_dataset(name="y"),
    }
    with warnings.catch_warnings(action="ignore"):
        expected = import_arviz().loo(to_idata(groups), pointwise=True, reff=1.0).pareto_k.values[0]
    # Releases of ArviZ round the tail's 189.7 draws up or down.
    assert smc.estimate_pareto_k(log_ratios) == pytest.approx(expected, abs=0.02)


def test_many_subjects_in_several_blocks_recover_the_truth():
    counts = np.append(np.full(2500, 4), 5000)
    data, effects = simulate_lines(2, counts)
    fit = MODEL.fit(data)
    table = fit.summary()
    assert fit.source == "normal"
    assert (np.abs(table["mean"] - np.r_[LAM, OMEGA.ravel(), 8, 0.5]) < 4 * table["sd"]).all()
    longest = fit.subjects([2500])
    assert (np.abs(longest["mean"] - effects[-1]) < 4 * longest["sd"]).all()


def test_seed_determines_draws(fit):
    assert MODEL.fit(DATA).posterior.equals(fit.posterior)
    assert not np.allclose(MODEL.fit(DATA, seed=1).posterior["nu"], fit.posterior["nu"])


def test_datasets_of_similar_size_do_not_recompile(fit, nuts_fit):
    compilations = []

    def record_compilation(event, seconds, **details):
        compilations.extend([details] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for subject_count, row_count in [(9, 5), (17, 30), (32, 60)]:
            MODEL.fit(
                simulate_lines(subject_count, [row_count] * subject_count)[0],
                draws=100 * subject_count,
            )
        MODEL.fit(simulate_lines(1, [8] * 30)[0], method="nuts", progress=False)
        assert compilations == []
        jax.jit(lambda x: x)(0)
        assert compilations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.mark.parametrize(
    ("y_unit", "y_origin", "x_unit", "x_origin"),
    [(1e-8, 0, 1e6, 0), (1e8, 0, 1e-6, 0), (1, 1e9, 1, 0), (1, 0, 1, 2000), (1, 0, 3e7, 1.7e9)],
)
def test_fit_is_invariant_to_units_and_origins(fit, y_unit, y_origin, x_unit, x_origin):
    data = DATA.assign(y=DATA["y"] * y_unit + y_origin, x=DATA["x"] * x_unit + x_origin)
    other = MODEL.fit(data)
    # Adding 1e9 rounds y by 1e-7.
    assert_close(other.posterior["nu"], fit.posterior["nu"], 1e-5)
    assert_close(other.posterior["tau"] / y_unit**2, fit.posterior["tau"], 1e-5)
    columns = ["estimate", "lower", "upper"]
    predicted = (other.predict(data)[columns] - y_origin) / y_unit
    assert_close(predicted, fit.predict(DATA)[columns], 1e-5)


def test_fit_is_invariant_to_term_order_and_coding(fit):
    other = cg.LocationScale("y ~ 0 + x + one", subject="id").fit(DATA.assign(one=1))
    for name in fit.mode:
        assert_close(np.flip(other.mode[name]), fit.mode[name], 1e-5)
    terms = {"term": ["one", "x"], "term_other": ["one", "x"]}
    posterior = other.posterior.sel(terms).assign_coords(fit.posterior.coords)
    assert_same_posterior(replace(other, posterior=posterior), fit)


def simulate_equal_variances(seed):
    data, effects = simulate_lines(seed, [10] * 30, nu=1e12)
    return data, {"lam": LAM, "omega": OMEGA, "tau": 0.5}, effects


def simulate_short_subjects(seed):
    data, effects = simulate_lines(seed, [1] * 20 + [2] * 6 + [6] * 6)
    return data, {"lam": LAM, "omega": OMEGA, "nu": 8, "tau": 0.5}, effects


def simulate_large_mean(seed):
    data, effects = simulate_lines(seed, [8] * 30)
    truth = {"lam": LAM + np.array([1e9, 0]), "omega": OMEGA, "nu": 8, "tau": 0.5}
    return data.assign(y=data["y"] + 1e9), truth, effects + np.array([1e9, 0, 0])


def fit_simulation(simulate, seed):
    data, truth, effects = simulate(seed)
    return (
        (DECAY_MODEL if simulate is simulate_decays else MODEL).fit(data, progress=False),
        truth,
        effects,
    )


SIMULATORS = [
    simulate_decays,
    simulate_equal_variances,
    simulate_short_subjects,
    simulate_large_mean,
]


@pytest.mark.parametrize("simulate", SIMULATORS)
@pytest.mark.extended
def test_fits_of_difficult_designs_converge(simulate):
    assert all(fit_simulation(simulate, seed)[0].converged for seed in range(3))


@pytest.mark.parametrize(
    "simulate",
    [
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in SIMULATORS
            if x is not simulate_large_mean
        ),
        simulate_large_mean,
    ],
)
@pytest.mark.extended
def test_intervals_have_nominal_coverage(simulate):
    """Each hyperparameter's 95% interval must cover in at least 85 of 100 replicates.

    A calibrated interval fails with probability below 1e-4, so below 1e-3 over a design's
    hyperparameters. One that covers 75% fails with probability 0.99.
    """
    replicate_count, hits, narrow_hits, subject_coverage = 100, [], [], []
    for seed in range(replicate_count):
        fit, truth, effects = fit_simulation(simulate, seed)
        assert fit.converged
        true_values = np.concatenate([np.ravel(value) for value in truth.values()])
        for level, results in ((0.95, hits), (0.7, narrow_hits)):
            table = fit.summary(level=level)
            table = table[table.index.str.split("[").str[0].isin(list(truth))]
            results.append(is_covered(table, true_values))
        subject_coverage.append(is_covered(fit.subjects(), effects.ravel()).reshape(-1, 3).mean(0))
    min_hits = stats.binom.ppf(1e-4, replicate_count, 0.95)
    assert np.sum(hits, axis=0).min() >= min_hits
    # Negative control: the same bound rejects the 70% intervals.
    assert np.sum(narrow_hits, axis=0).min() < min_hits
    # Subjects of one fit share its errors, so the standard error is taken over fits. The
    # false-alarm rate is 1e-3 for each of the three effects.
    margin = stats.t.isf(1e-3, replicate_count - 1) * stats.sem(subject_coverage)
    # Intervals for effects that depend mostly on a poorly known Ω are exact only on average over
    # the prior, so the calibration benchmark checks the coefficients of short subjects.
    checked_effects = slice(2, None) if simulate is simulate_short_subjects else slice(None)
    assert (np.mean(subject_coverage, axis=0) + margin >= 0.95)[checked_effects].all()
