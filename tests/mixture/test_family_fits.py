"""End-to-end fits with the binomial and negative binomial families, and subject variances."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import clustglmm_jax as cg
from tests.support.recovery import count_misclassified, match_clusters
from tests.support.reference import load_dataset, load_reference_results

pytestmark = [pytest.mark.ci, pytest.mark.slow]

SUBJECT_COUNT = 300


def build_visits(visit_count):
    ids, time = np.indices((SUBJECT_COUNT, visit_count)).reshape(2, -1)
    return pd.DataFrame({"id": ids, "time": time / (visit_count - 1)})


def fit_sparse_mixture(data, family, **options):
    model = cg.Model(
        {"y": cg.Outcome(family, cluster="time", **options)}, subject="id", max_clusters=10
    )
    return model.fit(data, progress=False)


def fit_ignoring_warnings(data, family):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return fit_sparse_mixture(data, family)


def assert_near_truth(fit, name, truth):
    draws = fit.posterior[name]
    assert (abs(draws.mean(("chain", "draw")) - truth) < 3.5 * draws.std(("chain", "draw"))).all()


def assert_checks_pass(fit):
    p_values = fit.check("y", "time")["p_value"]
    assert (abs(p_values - 0.5) > 0.475).sum() <= stats.binom.ppf(0.999, len(p_values), 0.05)


def test_binomial_agrees_with_lme4_on_cbpp():
    reference = load_reference_results("glmm_binomial_cbpp")["fits"][-1]
    outcome = cg.Outcome("binomial", fixed="C(period)", trials="size")
    model = cg.Model({"incidence": outcome}, subject="herd", clusters=1)
    fit = model.fit(load_dataset("cbpp"), progress=False)
    assert fit.converged
    means = fit.summary(kind=["beta", "fixed"])["mean"].to_numpy()
    assert (abs(means - pd.Series(reference["beta"])) / pd.Series(reference["beta_se"])).max() < 0.5


@pytest.mark.parametrize(("seed", "size"), [(0, 1), (1, 2), (2, 5)])
def test_negative_binomial_population_is_one_cluster(seed, size):
    rng, data = np.random.default_rng(seed), build_visits(6)
    mean = np.exp(rng.normal(1.5, 0.5, SUBJECT_COUNT)[data["id"]] + 0.5 * data["time"])
    data["y"] = rng.negative_binomial(size, size / (size + mean))
    fit, poisson = (
        fit_sparse_mixture(data, "negative_binomial"),
        fit_ignoring_warnings(data, "poisson"),
    )
    assert fit.converged
    assert fit.n_clusters == 1
    assert_near_truth(fit, "dispersion_y", size)
    assert_checks_pass(fit)
    assert poisson.n_clusters > 1
    assert poisson.overdispersion().loc["y", "overdispersed"]


def simulate_subject_variances(seed, scales, nu):
    """Simulate subjects with one mean curve and scaled inverse chi-square variances."""
    rng, data = np.random.default_rng(seed), build_visits(10)
    sigma = scales * np.sqrt(nu / rng.chisquare(nu, SUBJECT_COUNT))
    mean = rng.normal(size=SUBJECT_COUNT)[data["id"]] + 2 * data["time"]
    return data.assign(y=rng.normal(mean, sigma[data["id"]]))


@pytest.mark.parametrize("seed", range(3))
def test_clusters_that_differ_only_in_variance_are_recovered(seed):
    has_low_variance = pd.Series(np.arange(SUBJECT_COUNT) % 5 < 3)
    data = simulate_subject_variances(seed, np.where(has_low_variance, 0.5, 2), nu=20)
    with pytest.warns(UserWarning, match="differ mainly in the residual variance"):
        fit = fit_sparse_mixture(data, "gaussian", subject_variance=True)
    assert fit.converged
    assert fit.n_clusters == 2
    # A subject's sample variance is F(9, 20) times its cluster's, which gives the Bayes rule.
    thresholds, distribution = np.linspace(1, 16, 200), stats.f(9, 20)
    bayes_error = (
        0.6 * distribution.sf(thresholds) + 0.4 * distribution.cdf(thresholds / 16)
    ).min()
    assert count_misclassified(fit, has_low_variance) <= stats.binom.ppf(
        0.999, SUBJECT_COUNT, bayes_error
    )
    assert_near_truth(fit.relabel(match_clusters(fit, has_low_variance)), "sigma_y", [2, 0.5])
    assert (fit.classify().assignments["cluster"] == fit.assignments["cluster"]).mean() >= 0.98
    assert_checks_pass(fit)


@pytest.mark.parametrize(("seed", "nu"), [(0, 3), (1, 5), (2, 10)])
def test_population_with_subject_variances_is_one_cluster(seed, nu):
    data = simulate_subject_variances(seed, 1, nu)
    fit = fit_sparse_mixture(data, "gaussian", subject_variance=True)
    assert fit.converged
    assert fit.n_clusters == 1
    assert_near_truth(fit, "nu_y", nu)
    assert fit_ignoring_warnings(data, "gaussian").n_clusters > 1
