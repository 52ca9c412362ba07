"""The mixture under NumPyro's samplers, alone and inside larger models."""

import contextlib
import runpy
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
import xarray as xr
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy import special, stats

import clustglmm_jax as cg
from clustglmm_jax.io.migrations import migrate_header
from clustglmm_jax.mixture.pilot import fit_pilot
from clustglmm_jax.numpyro_interface.kernel import _record_mixture_calls
from clustglmm_jax.numpyro_interface.links import ModelCoupling
from clustglmm_jax.numpyro_interface.mixture import Mixture
from clustglmm_jax.posterior.diagnostics import summarize_posterior
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from tests.support.oracle import Oracle, simulate_visits
from tests.support.posteriors import assert_same_posterior
from tests.support.small_models import OUTCOMES, PRIORS

pytestmark = [
    pytest.mark.usefixtures("double"),
    pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning"),
]


TESTS_DIRECTORY = Path(__file__).parents[1]
EXAMPLES_DIRECTORY = TESTS_DIRECTORY.parent / "examples"


def run_mcmc(kernel, draws, warmup=200, **options):
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **options)
    mcmc.run(jax.random.key(0))
    return mcmc


def draw_samples(kernel, draws, warmup=200, **options):
    return run_mcmc(kernel, draws, warmup, **options).get_samples(group_by_chain=True)


def summarize_sites(samples, names):
    arrays = {
        k: (("chain", "draw", f"{k}_axis")[: samples[k].ndim], np.asarray(samples[k]))
        for k in names
    }
    return summarize_posterior(xr.Dataset(arrays))


# ---- A larger model with all three links

SUBJECT_COUNT, SITE_COUNT = 150, 5
TRUTH = {
    "site": np.array([-1, -0.5, 0, 0.5, 1]),
    "gamma": np.array([-0.5, 1]),
    "alpha": np.array([1, 0.7]),
}
MODEL = cg.Model({"y": cg.Outcome("gaussian", cluster="x")}, subject="id", clusters=2, varying=())


class Scenario(NamedTuple):
    mixture: Mixture
    joint_model: Callable
    labels: np.ndarray


@pytest.fixture(scope="module")
def scenario():
    rng, data = np.random.default_rng(0), simulate_visits(SUBJECT_COUNT, 4)
    w = data.groupby("id")["w"].first().to_numpy()
    labels = (rng.logistic(size=SUBJECT_COUNT) < TRUTH["gamma"][0] + TRUTH["gamma"][1] * w) * 1
    effects, ids = rng.normal(0, 0.7, SUBJECT_COUNT), data["id"]
    y = (
        (4 * labels + effects)[ids]
        + data["x"]
        + TRUTH["site"][ids % SITE_COUNT]
        + rng.normal(0, 0.5, len(data))
    )
    distal_counts = rng.poisson(np.exp(TRUTH["alpha"][0] * labels + TRUTH["alpha"][1] * effects))
    mixture = MODEL.to_numpyro(data.assign(y=y), progress=False)

    def joint_model(add_mixture):
        site = numpyro.sample("site", dist.ZeroSumNormal(1, (SITE_COUNT,)))
        gamma, alpha = (
            numpyro.sample(k, dist.Normal(0, 2).expand([2])) for k in ("gamma", "alpha")
        )

        def compute_distal_log_prob(subjects):
            log_rate = alpha[0] * subjects.labels + alpha[1] * subjects.effects["y:Intercept"]
            return dist.Poisson(jnp.exp(log_rate)).log_prob(distal_counts)

        logits = jnp.stack([jnp.zeros(SUBJECT_COUNT), gamma[0] + gamma[1] * w], axis=1)
        add_mixture(
            offsets={"y": site[ids.to_numpy() % SITE_COUNT]},
            logits=logits,
            factor=compute_distal_log_prob,
        )

    return Scenario(mixture, joint_model, labels)


@pytest.fixture(scope="module")
def gibbs_mcmc(scenario):
    with jax.enable_x64(True):
        return run_mcmc(cg.hmc_gibbs(scenario.joint_model, scenario.mixture.sample).kernel(), 2000)


@pytest.fixture(scope="module")
def gibbs_samples(gibbs_mcmc):
    return gibbs_mcmc.get_samples(group_by_chain=True)


@pytest.mark.extended
def test_gibbs_form_recovers_the_true_parameters(scenario, gibbs_samples):
    mixture, _, labels = scenario
    table = summarize_sites(gibbs_samples, TRUTH)
    assert (abs(table["mean"] - np.concatenate([*TRUTH.values()])) / table["sd"]).max() < 3.9
    assert (mixture.to_fit(gibbs_samples).assignments["cluster"] == labels + 1).mean() > 0.97


def summarize_bounded_effects(*effects):
    """Summarize a bounded transform, since rare label changes dominate a subject's raw moments."""
    lower, median, upper = np.quantile(np.hstack(effects), [0.25, 0.5, 0.75], axis=(0, 1))
    for draws in effects:
        location = np.tanh((draws - median) / (upper - lower))
        yield summarize_sites({"location": location, "spread": location**2}, ["location", "spread"])


@pytest.mark.extended
def test_gibbs_and_marginal_forms_have_the_same_posterior(scenario, gibbs_samples):
    mixture, joint_model, _ = scenario
    samples = draw_samples(NUTS(lambda: joint_model(partial(mixture.marginal, nodes=3))), 600)
    assert_same_posterior(summarize_sites(samples, TRUTH), summarize_sites(gibbs_samples, TRUTH))
    fits = mixture.to_fit(samples), mixture.to_fit(gibbs_samples)
    assert_same_posterior(*(fit.summary() for fit in fits))

    effects = [
        np.asarray(s["mixture.draw.effects"][..., 0, :SUBJECT_COUNT])
        for s in (samples, gibbs_samples)
    ]
    for fit, draws in zip(fits, effects, strict=True):
        moments = np.c_[draws.mean((0, 1)), draws.std((0, 1))]
        np.testing.assert_allclose(fit.random_effects(), fit.design.effect_map.item() * moments)
    assert_same_posterior(*summarize_bounded_effects(*effects))


@pytest.mark.extended
def test_loaded_coupled_fit_rejects_unsupported_calls(scenario, gibbs_samples, tmp_path):
    scenario.mixture.to_fit(gibbs_samples).save(tmp_path / "fit.nc", columns="w")
    fit = cg.load(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match=r"offsets\['y'\] .* fit.without_links"):
        fit.predict(pd.DataFrame({"x": [0]}), "y")
    intercepts = fit.without_links().predict(pd.DataFrame({"x": [0]}), "y", draws=2000)["estimate"]
    np.testing.assert_allclose(intercepts, fit.posterior["beta_y"][..., 0].mean(["chain", "draw"]))
    with pytest.raises(ValueError, match="your own NumPyro run"):
        fit.resume(10)
    for method in (fit.classify, fit.loo, fit.impute, lambda: fit.membership("w")):
        with pytest.raises(ValueError, match="larger model"):
            method()


@pytest.mark.parametrize(
    ("links", "rejected_calls"),
    [
        ("logits", {"mixed", "mixed part", "given", "classify", "likelihood"}),
        ("offsets", {"curve", "mixed", "given", "given cluster", "classify", "likelihood", "plot"}),
        ("factor", set()),
    ],
)
@pytest.mark.extended
def test_calls_on_new_data_raise_only_for_links_that_they_need(
    scenario, gibbs_samples, monkeypatch, links, rejected_calls
):
    def stop_before_compiling(*args, **kwargs):
        raise StopIteration  # before anything compiles

    flags = np.tile(np.array(["logits", "factor", "offsets"]) == links, (1, 2000, 1))
    fit = scenario.mixture.to_fit(gibbs_samples | {"mixture.draw.links": flags})
    data = fit.data[:8]
    monkeypatch.setattr("clustglmm_jax.posterior.likelihood.build_layout", stop_before_compiling)
    monkeypatch.setattr("clustglmm_jax.plots.curves._read_x_column", stop_before_compiling)
    calls = {
        "curve": lambda: fit.predict(data, "y"),
        "part": lambda: fit.predict(data, "y", part="cluster"),
        "mixed": lambda: fit.predict(data, "y", by_cluster=False),
        "mixed part": lambda: fit.predict(data, "y", by_cluster=False, part="cluster"),
        "given": lambda: fit.predict(data, "y", given=data),
        "given cluster": lambda: fit.predict(data, "y", given=data, by_cluster=True),
        "classify": lambda: fit.classify(data),
        "likelihood": lambda: fit.log_likelihood(data),
        "plot": lambda: cg.plots.trajectories(fit),
    }
    for name, call in calls.items():
        expected = pytest.raises(ValueError, match=f"would ignore the {links}")
        with expected if name in rejected_calls else contextlib.suppress(StopIteration):
            call()


@pytest.mark.parametrize("has_fixed_labels", [True, False])
@pytest.mark.extended
def test_identify_keeps_the_numbering(scenario, gibbs_samples, tmp_path, has_fixed_labels):
    """Label 0 is made the smaller cluster, which an order by weight would put last."""
    samples = {name: np.reshape(x, (2, -1, *x.shape[2:])) for name, x in gibbs_samples.items()}
    samples["mixture.draw.parameters.log_weights"] = np.tile(np.log([0.2, 0.8]), (2, 1000, 1))
    samples["mixture.draw.links"] = np.tile([has_fixed_labels, False, True], (2, 1000, 1))
    scenario.mixture.to_fit(samples).save(tmp_path / "fit.nc")
    fit = cg.load(tmp_path / "fit.nc")
    for choice in (
        {"burn": 10},
        {"thin": 3},
        {"chains": 1},
        {"columns": "beta_y"},
        {"clusters": 2},
    ):
        for start, expected in ((fit, [0.2, 0.8]), (fit.relabel([2, 1]), [0.8, 0.2])):
            weights = start.identify(**choice).posterior["weights"].mean(["chain", "draw"])
            np.testing.assert_allclose(weights, expected)


@pytest.mark.parametrize("cluster_count", [2, None])
def test_a_coupled_fit_of_format_1_requires_every_link(cluster_count):
    model = {"outcomes": {"y": {"offset": None}}, "clusters": cluster_count}
    regression = {"cluster": {}, "fixed": {}, "random": {}}
    header = {"settings": {"coupled": True}, "model": model, "regressions": [regression]}
    info = migrate_header("mixture", header, 1)["run_info"]
    assert info["required_links"] == ["logits", "offsets['y']"]
    assert info["has_fixed_labels"] == bool(cluster_count)


@pytest.mark.extended
def test_arviz_saves_the_run_with_no_extra_observed_site(gibbs_mcmc, tmp_path):
    az.from_numpyro(gibbs_mcmc, log_likelihood=False).to_netcdf(tmp_path / "run.nc")
    with xr.open_dataset(tmp_path / "run.nc", group="observed_data") as observed:
        assert [name for name in observed.data_vars if name.endswith("probe")] == []
    with xr.open_dataset(tmp_path / "run.nc", group="posterior") as posterior:
        assert set(posterior.data_vars) == set(gibbs_mcmc.get_samples())
    with pytest.raises(ValueError, match="without '/'"):
        MODEL.to_numpyro(pd.DataFrame(), name="mg/dL")


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # constant sites have no ESS
def test_numpyro_summarizes_the_recorded_links(gibbs_samples):
    summary = numpyro.diagnostics.summary(gibbs_samples["mixture.draw.links"])
    assert set(summary["Param:0"]["mean"]) == {1}  # the model has every link


# ---- Known labels


def build_known_logits(labels, count, *, is_reversed):
    """Return logits that fix the first `count` labels, in the pilot's numbering or against it."""
    is_excluded = (labels[:, None] == np.arange(2)) == is_reversed
    return np.where(is_excluded & (np.arange(SUBJECT_COUNT) < count)[:, None], -np.inf, 0)


@pytest.mark.extended
def test_marginal_draws_labels_with_their_probabilities_under_a_known_label(scenario):
    mixture, _, labels = scenario
    logits = build_known_logits(1 - labels, 12, is_reversed=False)
    logits[0] = -np.inf, 0
    # Offsets of half the gap between the clusters make the labels uncertain.
    offsets = {"y": (4 * labels - 2.0).repeat(4) * (np.arange(4 * SUBJECT_COUNT) >= 48)}

    def model():
        shift = numpyro.sample("shift", dist.Normal())
        exact = mixture.marginal(offsets=offsets, logits=logits + shift * np.arange(2))
        numpyro.deterministic("exact", exact)

    trace = handlers.trace(handlers.seed(model, 0)).get_trace()
    latent = {k: x["value"] for k, x in trace.items() if x["type"] == "sample" and x["value"].size}
    latent["mixture.standardised"] *= 0
    samples = {name: jnp.stack([x] * 400) for name, x in latent.items()}
    samples["shift"] = jnp.linspace(0, 1e-3, 400)
    draws = Predictive(model, samples)(jax.random.key(0))
    exact = draws["exact"][..., 1].mean(0)
    counts = draws["mixture.draw.labels"][:, :SUBJECT_COUNT].sum(0)
    assert ((exact > 0.1) & (exact < 0.9)).sum() > 20
    lower, upper = stats.binom.interval(1 - 1e-3 / SUBJECT_COUNT, 400, exact.clip(1e-12, 1 - 1e-12))
    assert ((lower <= counts) & (counts <= upper)).all()
    assert ((exact[12:] > 0.5) == labels[12:]).mean() < 0.9  # the labels are uncertain
    np.testing.assert_array_equal(exact[:12], logits[:12].argmax(1))


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.extended
def test_gibbs_chains_start_in_the_numbering_of_known_labels(scenario, is_reversed):
    mixture, _, labels = scenario
    logits, expected = build_known_logits(labels, 12, is_reversed=is_reversed), labels ^ is_reversed
    logits[0], expected[0] = logits[0, ::-1].copy(), 1 - expected[0]  # against the data
    model = cg.hmc_gibbs(mixture.sample, logits=logits).model
    trace = handlers.trace(handlers.seed(model, 0)).get_trace()
    start = trace["mixture.draw.labels"]["value"][:SUBJECT_COUNT]
    np.testing.assert_array_equal(start[:12], expected[:12])
    assert (start == expected).mean() > 0.9
    assert np.isfinite(trace["mixture.density"]["fn"].log_factor)


@pytest.mark.slow
def test_both_forms_agree_under_known_labels(scenario):
    mixture, _, labels = scenario
    logits = build_known_logits(labels, 12, is_reversed=True)
    logits[0] = logits[0, ::-1].copy()

    def model(add_mixture):
        add_mixture(logits=logits + numpyro.sample("shift", dist.Normal()) * np.arange(2))

    runs = (
        draw_samples(cg.hmc_gibbs(model, mixture.sample).kernel(), 2000),
        draw_samples(NUTS(lambda: model(mixture.marginal)), 600),
    )
    fits = [mixture.to_fit(samples) for samples in runs]
    assert_same_posterior(*(summarize_sites(samples, ["shift"]) for samples in runs))
    assert_same_posterior(*(fit.summary() for fit in fits))
    for fit in fits:
        np.testing.assert_array_equal(fit.probabilities[:12], np.isfinite(logits[:12]))
        assert (fit.assignments["cluster"] == 2 - labels).mean() > 0.9


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("link", ["logits", "factor"])
def test_links_that_favor_another_order_report_the_relabeling(scenario, link):
    mixture, _, labels = scenario
    logits = jnp.asarray(2.0 * (labels[:, None] != np.arange(2)))
    links = {"logits": logits, "factor": lambda s: logits[np.arange(SUBJECT_COUNT), s.labels]}
    for start, is_reported in ((mixture, True), (mixture.relabel([2, 1]), False)):
        model = cg.hmc_gibbs(start.sample, **{link: links[link]}).model
        trace = handlers.trace(handlers.seed(model, 0)).get_trace()
        fit = start.to_fit({name: np.stack([site["value"]] * 4) for name, site in trace.items()})
        assert ("mixture.relabel([2, 1])" in " ".join(fit.problems)) == is_reported


# ---- Starts


def swap_first_half(state):
    """Return a state in another mode: half of the subjects have the other label."""
    is_swapped = np.arange(len(state.labels)) < SUBJECT_COUNT // 2
    return state._replace(labels=state.labels ^ is_swapped)


@pytest.fixture(scope="module")
def bimodal_pilot(scenario):
    """The last chain has other slopes and another partition than the rest."""
    identified = scenario.mixture.pilot.identified
    run = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, identified.run)
    run.records.parameters.coefficients[3] += 2
    run.records.approximate_log_likelihood[3] -= 100
    run.labels.values[3, :, : SUBJECT_COUNT // 2] ^= 1
    last = run.chains[3]._replace(state=swap_first_half(run.chains[3].state))
    run = run._replace(chains=(*run.chains[:3], last))
    return cg.Fit(MODEL, IdentifiedPosterior.identify_clusters(identified.dataset, run))


@pytest.mark.filterwarnings("error::clustglmm_jax.ConvergenceWarning")
def test_pilot_warns_only_if_chains_disagree_after_extension(scenario, bimodal_pilot, monkeypatch):
    with pytest.warns(cg.ConvergenceWarning, match="too short"):
        short_fit = scenario.mixture.pilot.identify(thin=3)
    for first, extended in (
        (short_fit, None),
        (bimodal_pilot, short_fit),
        (bimodal_pilot, bimodal_pilot),
    ):
        monkeypatch.setattr(cg.Model, "fit", lambda *_, fit=first, **__: fit)
        monkeypatch.setattr(cg.Fit, "resume", lambda *_, fit=extended, **__: fit)
        expected = pytest.warns(
            cg.ConvergenceWarning, match=r"disagree .* Chains \[3\] found other"
        )
        with expected if extended is bimodal_pilot else contextlib.nullcontext():
            assert fit_pilot(MODEL, short_fit.data, progress=False) is (extended or first)


def test_sequential_chains_start_from_each_chain_and_mode(bimodal_pilot):
    mixture = Mixture("mixture", bimodal_pilot)
    kernel = cg.hmc_gibbs(mixture.sample).kernel()
    keys = jax.random.split(jax.random.key(0), 4)
    starts = [kernel.init(key, 0, None, (), {}).z for key in [*keys, keys[1]]]
    assert [int(z["mixture.start"]) for z in starts] == [0, 1, 2, 3, 1]
    assert len({float(z["mixture.parameters.precision"].sum()) for z in starts}) == 4
    shared = [
        np.mean((z["mixture.components"] == starts[0]["mixture.components"])[:SUBJECT_COUNT])
        for z in starts
    ]
    np.testing.assert_allclose(shared, [1, 0.5, 1, 1, 0.5], atol=0.1)


@pytest.mark.extended
def test_missed_pilot_mode_is_reported(bimodal_pilot, gibbs_samples):
    mixture, text = Mixture("mixture", bimodal_pilot), "mode of the pilot's chains [3]"
    assert text in mixture.to_fit(gibbs_samples).problems[0]
    started_in_mode = gibbs_samples | {"mixture.start": np.ones((1, 2000), int)}
    assert text not in " ".join(mixture.to_fit(started_in_mode).problems)


@pytest.mark.slow
def test_both_forms_show_a_second_mode():
    """Three equally spaced groups have two equally good partitions into two clusters."""
    rng, data = np.random.default_rng(0), simulate_visits(90, 4)
    noise = rng.normal(0, 0.5, 120)
    group = data["id"] // 30
    data["y"] = 6.0 * (group - 1) + np.r_[noise, rng.normal(0, 0.5, 120), -noise]
    model = cg.Model(
        {"y": cg.Outcome("gaussian", random="0")}, subject="id", clusters=2, varying=()
    )
    ids = np.arange(90)
    starts = [pd.Series(1 + (ids >= cut), ids) for cut in (30, 30, 60, 60)]
    with pytest.warns(cg.ConvergenceWarning, match="chains disagree"):
        mixture = model.to_numpyro(data, init=starts, progress=False)
    # Marginal chains start at random, so all of 12 are in one mode with a chance of 5e-4.
    for kernel, options in (
        (cg.hmc_gibbs(mixture.sample).kernel(), {"num_chains": 2, "chain_method": "sequential"}),
        (NUTS(mixture.marginal), {"num_chains": 12, "chain_method": "vectorized"}),
    ):
        samples = draw_samples(kernel, 100, 100, **options)
        labels = np.asarray(samples["mixture.draw.labels"])
        joins_first = (labels[..., 30:60] == labels[..., :30]).mean((1, 2))
        assert joins_first.min() < 0.1 < 0.9 < joins_first.max()
        assert "found other clusters" in " ".join(mixture.to_fit(samples).problems)


# ---- A factor on the random effects

TARGETS = np.random.default_rng(1).normal(0, 0.7, SUBJECT_COUNT)
FACTORS = {
    "normal 0.1": lambda x: dist.Normal(x, 0.1).log_prob(TARGETS),
    "normal 0.002": lambda x: dist.Normal(x, 0.002).log_prob(TARGETS),
    "student": lambda x: dist.StudentT(4, x, 0.3).log_prob(TARGETS),
    "laplace": lambda x: dist.Laplace(x, 0.05).log_prob(TARGETS),
    "logistic": lambda x: jnp.log(jax.nn.sigmoid(15 * (x - TARGETS))),
    "poisson": lambda x: dist.Poisson(jnp.exp(5 + x)).log_prob(np.round(np.exp(5 + TARGETS))),
}


def build_density(mixture, compute_factor, **options):
    """Return a function that gives the log-likelihood and the draw at a step along a line."""

    def evaluate(step, kind):
        def model():
            mixture.marginal(factor=lambda s: compute_factor(s, step, kind), **options)

        def get_value(site):
            if site["type"] != "sample" or site["is_observed"]:
                return None
            shape, is_main = site["fn"].shape(), site["name"] == "mixture.standardised"
            return step * np.cos(np.arange(shape[0])) if is_main else jnp.ones(shape)

        trace = handlers.trace(handlers.substitute(model, substitute_fn=get_value)).get_trace()
        draw = {name: x["value"] for name, x in trace.items() if x["type"] == "deterministic"}
        return trace["mixture.density"]["fn"].log_factor, draw

    return evaluate


def compile_value_and_grad(density):
    return jax.jit(jax.value_and_grad(density, has_aux=True))


def integrate_densely(data, name, params, step):
    """Return the log-likelihood of `MODEL` with one of `FACTORS`, by the trapezoidal rule."""
    x, y = (data[column].to_numpy().reshape(SUBJECT_COUNT, 4) for column in "xy")
    grid = np.linspace(-7, 7, 14001)[:, None]
    beta, sigma = params["beta_y"].to_numpy(), params["sigma_y"].item()
    residuals = (y - beta[:, :1, None] - beta[:, 1:, None] * x)[:, None]
    squares = 4 * (residuals.mean(-1) - grid) ** 2 + 4 * residuals.var(-1)
    terms = -squares / (2 * sigma**2) - 2 * np.log(2 * np.pi * sigma**2)
    terms += stats.norm.logpdf(grid, 0, params["random_sd"].item())
    terms += np.asarray(FACTORS[name]((1 + step / 20) * grid))
    weights = 1e-3 * params["weights"].to_numpy()[:, None, None]
    return special.logsumexp(terms, (0, 1), weights).sum()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.extended
def test_one_node_is_exact_for_a_narrow_normal_factor(scenario, gibbs_samples):
    mixture, name = scenario.mixture, "normal 0.002"
    density = build_density(mixture, lambda s, *_: FACTORS[name](s.effects["y:Intercept"]), nodes=1)

    @jax.jit
    def evaluate():  # without the subjects' draw, which would take long to compile
        value, draw = density(0.0, 0)
        return value, {site: x[None] for site, x in draw.items() if ".parameters." in site}

    value, parameters = evaluate()
    fit = mixture.to_fit({site: x[0, :1] for site, x in gibbs_samples.items()} | parameters)
    expected = integrate_densely(fit.data, name, fit.posterior.isel(chain=0, draw=0), 0)
    np.testing.assert_allclose(value, expected, rtol=1e-10)


def compute_errors(mixture, density, kind, integrate):
    """Return the errors of the value and of the slope, relative to `integrate`, and the draw."""
    steps = np.array([-1e-4, 0, 1e-4])
    results = [density(step, kind) for step in steps]
    draws = jax.tree.map(lambda *x: np.stack(x), *(draw for (_, draw), _ in results))
    posterior = mixture.to_fit(draws).posterior.isel(chain=0)
    low, expected, high = (integrate(posterior.isel(draw=k), x) for k, x in enumerate(steps))
    (value, draw), slope = results[1]
    return abs(value - expected), abs(slope - (high - low) / 2e-4), draw


@pytest.fixture(scope="module")
def factor_density(scenario):
    def compute_factor(subjects, step, kind):
        level = (1 + step / 20) * subjects.effects["y:Intercept"]
        return jax.lax.switch(kind, list(FACTORS.values()), level)

    return compile_value_and_grad(build_density(scenario.mixture, compute_factor))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FACTORS)
def test_marginal_with_a_factor_matches_dense_integration(scenario, factor_density, name):
    mixture = scenario.mixture
    integrate = partial(integrate_densely, scenario.mixture.pilot.data, name)
    # A normal factor is exact. Otherwise the documented error is 0.1 in the total.
    tolerance = 1e-5 if name.startswith("normal") else 0.1
    kind = list(FACTORS).index(name)
    value_error, slope_error, draw = compute_errors(mixture, factor_density, kind, integrate)
    assert value_error < tolerance
    if name != "laplace":  # whose derivative jumps between two nodes
        assert slope_error < tolerance
    if name == "normal 0.002":
        effects = (
            mixture.pilot.design.effect_map.item() * draw["mixture.draw.effects"][0, :SUBJECT_COUNT]
        )
        assert stats.kstest((effects - TARGETS) / 0.002, "norm").pvalue > 1e-3


@pytest.mark.extended
def test_only_a_varying_quadrature_error_is_reported(scenario, gibbs_samples):
    for error, is_reported in ((np.full((1, 2000), 3.0), False), (np.eye(1, 2000) * 20, True)):
        fit = scenario.mixture.to_fit(gibbs_samples | {"mixture.draw.quadrature_error": error})
        assert ("Raise nodes=" in " ".join(fit.identify(burn=1).problems)) == is_reported


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("nodes", [None, 5])
def test_a_factor_on_one_of_several_correlated_effects(nodes):
    """The factor reads a Gaussian outcome's slope. A count's effect needs nodes too."""
    rng, data = np.random.default_rng(0), simulate_visits(SUBJECT_COUNT, 4)
    level, slope = rng.normal(0, 0.7, SUBJECT_COUNT)[data["id"]], TARGETS[data["id"]]
    data["y"] = rng.normal(6 * (data["id"] % 2) + level + slope * data["x"], 0.5)
    data["count"] = rng.poisson(np.exp(1 + level))
    outcomes = {
        "count": cg.Outcome("poisson"),
        "y": cg.Outcome("gaussian", cluster="x", random="x"),
    }
    model = cg.Model(outcomes, subject="id", clusters=2, varying=())
    mixture = model.to_numpyro(data, progress=False)
    x, y, counts = (
        data[column].to_numpy().reshape(SUBJECT_COUNT, 4) for column in ("x", "y", "count")
    )
    # Given the count's effect, y and the factor's target are jointly normal.
    design = np.concatenate(
        [np.stack([np.ones_like(x), x], -1), np.tile([0, 1], (SUBJECT_COUNT, 1, 1))], 1
    )
    grid = np.linspace(-4, 4, 801)

    def compute_factor(subjects, step, _):
        return dist.Normal(subjects.effects["y:x"] + step / 20, 0.05).log_prob(TARGETS)

    def integrate(params, step):
        covariance, terms = params["random_cov"].to_numpy(), []
        regression = covariance[1:, 0] / covariance[0, 0]
        conditional_covariance = covariance[1:, 1:] - np.outer(regression, covariance[0, 1:])
        noise = np.diag([params["sigma_y"].item() ** 2] * 4 + [0.05**2])
        variance = design @ conditional_covariance @ design.mT + noise
        for weight, (a, b), (c,) in zip(
            *(params[name].to_numpy() for name in ("weights", "beta_y", "beta_count")), strict=True
        ):
            residuals = np.c_[y - a - b * x, TARGETS - step / 20][..., None]
            residuals = residuals - (design @ regression)[..., None] * grid
            term = -(residuals * np.linalg.solve(variance, residuals)).sum(1) / 2
            term -= np.linalg.slogdet(2 * np.pi * variance)[1][:, None] / 2
            term += stats.poisson.logpmf(counts[..., None], np.exp(c + grid)).sum(1)
            terms.append(
                term + stats.norm.logpdf(grid, 0, covariance[0, 0] ** 0.5) + np.log(weight)
            )
        return special.logsumexp(terms, (0, 2), 0.01).sum()

    density = compile_value_and_grad(build_density(mixture, compute_factor, nodes=nodes))
    assert max(compute_errors(mixture, density, 0, integrate)[:2]) < 0.1


# ---- Other uses, and invalid uses


@pytest.mark.extended
def test_svi_on_the_marginal_form(scenario):
    mixture = scenario.mixture
    guide = AutoMultivariateNormal(mixture.marginal)
    result = SVI(mixture.marginal, guide, optax.adam(0.02), Trace_ELBO()).run(
        jax.random.key(0), 1000, progress_bar=False
    )
    draws = guide.sample_posterior(jax.random.key(1), result.params, sample_shape=(200,))
    approximate = mixture.to_fit(draws).summary(kind="beta")
    exact = mixture.pilot.summary(kind="beta")
    assert (abs(approximate["mean"] - exact["mean"]) < exact["sd"]).all()


@pytest.mark.extended
def test_two_mixtures_in_one_model_and_only_gibbs_sites_change(scenario):
    first = scenario.mixture
    second = MODEL.to_numpyro(
        first.pilot.data.assign(y=lambda d: -d["y"]), name="other", progress=False
    )

    def two_mixture_model():
        shift = numpyro.sample("shift", dist.Normal())
        for mixture in (first, second):
            mixture.sample(offsets={"y": shift * first.pilot.data["w"].to_numpy()})

    gibbs_model = cg.hmc_gibbs(two_mixture_model)
    updated = jax.jit(gibbs_model.gibbs_fn)(
        jax.random.key(0), gibbs_model.initial_values, {"shift": 0.1}
    )
    assert list(updated) == sorted(gibbs_model.gibbs_sites)
    for name in ("mixture.residuals", "other.residuals"):
        assert (updated[name] != gibbs_model.initial_values[name]).all()


def test_unsupported_dependencies_and_handlers_raise(scenario):
    mixture = scenario.mixture

    def model_with_external_likelihood():
        subjects = mixture.sample()
        numpyro.sample("later", dist.Normal(subjects.labels), obs=jnp.zeros(SUBJECT_COUNT))

    def model_with_label_scale():
        with handlers.scale(scale=1.0 + mixture.sample().labels):
            numpyro.sample("later", dist.Normal(), obs=jnp.zeros(SUBJECT_COUNT))

    for model, message in [
        (model_with_label_scale, "The site 'later' depends on the clusters or effects"),
        (handlers.scale(mixture.sample, 0.5), "A handler scales"),
        (handlers.scope(mixture.sample, "part"), "A handler scales, renames"),
        (handlers.condition(mixture.sample, {"mixture.parameters.e0": 1.0}), "or conditions"),
        (handlers.mask(mixture.sample, False), "neither masked"),
        (model_with_external_likelihood, "The site 'later' depends on the clusters or effects"),
        (lambda: numpyro.sample("x", dist.Normal()), "never calls"),
    ]:
        with pytest.raises(ValueError, match=message):
            cg.hmc_gibbs(model)
    with pytest.raises(ValueError, match="Do not pass them again"):
        cg.hmc_gibbs(mixture.sample).model(1)
    with pytest.raises(ValueError, match="must go through hmc_gibbs"):
        draw_samples(NUTS(mixture.sample), 1)
    with jax.enable_x64(False), pytest.raises(ValueError, match="enable_x64"):
        mixture.marginal()


@pytest.mark.parametrize("form", ["sample", "marginal"])
def test_invalid_links_raise_in_both_forms(scenario, form):
    add_mixture = getattr(scenario.mixture, form)
    values_with_nan = np.where(np.arange(SUBJECT_COUNT) == 7, np.nan, 0)
    for links, message in [
        ({"factor": lambda s: (s.labels - s.labels.mean()) ** 2}, "depends on other subjects'"),
        ({"factor": lambda s: 0.0}, r"needs \(150,\)"),
        ({"factor": lambda s: s.labels + values_with_nan}, "NaN for 1 of the subjects: 7"),
        ({"factor": lambda s: numpyro.sample("a", dist.Normal())}, "declares the site 'a'"),
        ({"factor": values_with_nan}, "must be a function"),
        ({"offsets": {"y": jnp.zeros(SUBJECT_COUNT)}}, "one for each of the data's rows"),
        ({"offsets": {"y": values_with_nan.repeat(4)}}, "NaN for 4 of the rows: 28, 29"),
        ({"offsets": {"z": 0}}, "keys of offsets"),
        ({"offsets": np.zeros(4 * SUBJECT_COUNT)}, "must be a dict"),
        ({"logits": np.c_[values_with_nan, values_with_nan]}, "logits is NaN"),
        (
            {"logits": np.nan_to_num(np.c_[values_with_nan, values_with_nan], nan=-np.inf)},
            "every column, for 1 of .*: 7",
        ),
        (
            {"logits": np.nan_to_num(np.c_[values_with_nan, np.zeros(SUBJECT_COUNT)], nan=np.inf)},
            r"logits has \+inf",
        ),
        (
            {"logits": pd.DataFrame(np.zeros((SUBJECT_COUNT, 2)), range(1, SUBJECT_COUNT + 1))},
            "cannot be matched",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            cg.hmc_gibbs(add_mixture, **links)
    with (
        pytest.raises(ValueError, match="outside any plate"),
        numpyro.plate("subjects", SUBJECT_COUNT),
    ):
        handlers.seed(add_mixture, 0)()
    with pytest.raises(ValueError, match="drawn from its prior"):
        Predictive(add_mixture, num_samples=2)(jax.random.key(0))


def test_a_traced_factor_that_reads_other_subjects_raises_in_to_fit(scenario):
    mixture = scenario.mixture

    @jax.jit
    def draw(scale):
        with _record_mixture_calls(), handlers.trace() as trace, handlers.seed(rng_seed=0):
            mixture.sample(factor=lambda s: scale * s.labels.mean() * s.labels)
        return {name: site["value"][None] for name, site in trace.items()}

    with pytest.raises(ValueError, match="depends on other subjects'"):
        mixture.to_fit(draw(1.0))


def test_nan_offset_on_missing_outcome_raises_only_for_jax_arrays(scenario):
    dataset = MODEL.prepare_dataset(
        scenario.mixture.pilot.data.assign(y=lambda d: d["y"].mask(d.index == 5))
    )
    coupling = ModelCoupling(dataset, np.arange(2))
    values_with_nan = np.where(np.arange(4 * SUBJECT_COUNT) == 5, np.nan, 1)
    assert np.isfinite(
        coupling.build_data({"y": values_with_nan}, None, None).stacks[0].offset
    ).all()
    with pytest.raises(
        ValueError, match=r"NaN for 1 of the rows: 5\. .* any finite value is valid"
    ):
        coupling.build_data({"y": jnp.ones(()) * values_with_nan}, None, None)


def test_pandas_links_are_matched_by_their_index(scenario):
    coupling, rng = scenario.mixture.coupling, np.random.default_rng(0)
    offsets = pd.Series(rng.normal(size=4 * SUBJECT_COUNT))
    logits = pd.DataFrame(rng.normal(size=(SUBJECT_COUNT, 2)))
    jax.tree.map(
        np.testing.assert_array_equal,
        coupling.build_data({"y": offsets[::-1]}, logits[::-1], None),
        coupling.build_data({"y": offsets.to_numpy()}, logits.to_numpy(), None),
    )


def test_user_site_may_have_an_improper_prior(scenario):
    def model():
        shift = numpyro.sample("shift", dist.ImproperUniform(dist.constraints.real, (), ()))
        scenario.mixture.sample(offsets={"y": jnp.full(4 * SUBJECT_COUNT, shift)})

    assert "shift" not in cg.hmc_gibbs(model).gibbs_sites


@pytest.mark.extended
def test_labels_identified_only_by_the_factor_are_kept(scenario, gibbs_samples):
    name, mixture = "mixture.draw.parameters.coefficients", scenario.mixture
    exchangeable = np.random.default_rng(0).normal(size=gibbs_samples[name].shape)
    fit = mixture.to_fit(gibbs_samples | {name: exchangeable})
    frequencies = np.mean(
        gibbs_samples["mixture.draw.labels"][..., :SUBJECT_COUNT] == 1, (0, 1), float
    )
    np.testing.assert_allclose(fit.probabilities[2], frequencies)
    assert "resume" not in repr(fit)


@pytest.mark.extended
def test_predictive_gives_the_subjects_of_each_draw(scenario, gibbs_samples):
    first_draws = {name: x[0, :3] for name, x in gibbs_samples.items()}
    predicted = Predictive(
        cg.hmc_gibbs(scenario.joint_model, scenario.mixture.sample).model, first_draws
    )(jax.random.key(0))
    np.testing.assert_allclose(
        predicted["mixture.draw.effects"], first_draws["mixture.draw.effects"], 1e-8
    )


@pytest.mark.slow
def test_chains_run_in_parallel():
    script = f"import jax; jax.config.update('jax_num_cpu_devices', 2); import {__name__} as t"
    subprocess.run(
        [sys.executable, "-c", f"{script}; t.run_parallel_chains()"],
        check=True,
        cwd=TESTS_DIRECTORY.parent,
    )


def run_parallel_chains():
    numpyro.enable_x64()
    data = simulate_visits(40, 4)
    data["y"] = np.random.default_rng(0).normal(data["id"] % 2 * 6)
    mixture = MODEL.to_numpyro(data, progress=False)

    def model(add_mixture):
        add_mixture(offsets={"y": numpyro.sample("slope", dist.Normal()) * data["w"].to_numpy()})

    for kernel in (
        cg.hmc_gibbs(model, mixture.sample).kernel(),
        NUTS(lambda: model(mixture.marginal)),
    ):
        mcmc = MCMC(kernel, num_warmup=50, num_samples=50, num_chains=2, progress_bar=False)
        mcmc.run(jax.random.key(0))
        assert mcmc.chain_method == "parallel"
        assert mixture.to_fit(mcmc.get_samples(group_by_chain=True)).posterior.sizes["chain"] == 2


@pytest.mark.slow
def test_sparse_mixture_warns_if_clusters_differ_from_labels():
    data = simulate_visits(40, 4)
    data["y"] = np.random.default_rng(0).normal(data["id"] % 2 * 10)
    mixture = cg.Model(MODEL.outcomes, subject="id", max_clusters=10).to_numpyro(
        data, progress=False
    )
    samples = draw_samples(
        cg.hmc_gibbs(mixture.sample, factor=lambda s: 0.0 * s.labels).kernel(), 50
    )
    assert mixture.to_fit(samples).n_clusters == 2
    labels = samples["mixture.draw.labels"]
    with pytest.warns(UserWarning, match="Cluster k is not label k - 1"):
        mixture.to_fit(samples | {"mixture.draw.labels": jnp.where(labels == 1, 5, labels)})


# ---- The mixture alone


@pytest.mark.extended
def test_hmc_gibbs_has_the_default_samplers_posterior(panel_fit):
    fit = panel_fit.model.fit(panel_fit.data, sampler="hmc-gibbs", progress=False)
    assert fit.converged
    assert_same_posterior(fit.summary(), panel_fit.summary())
    assert fit.idata.sample_stats["diverging"].mean() < 0.01
    resumed = fit.resume(20, progress=False)
    xr.testing.assert_identical(resumed.raw.isel(draw=slice(-20)), fit.raw)
    assert resumed.raw["n_steps"].min() > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The clusters differ mainly in the slope")
@pytest.mark.parametrize(
    ("names", "varying", "priors"),
    [
        (["normal", "count", "binary", "grade", "kind"], ("sigma", "cutpoints"), "default"),
        (["jumpy", "spread", "successes"], ("sigma", "covariance"), "clustglmm"),
    ],
)
def test_three_samplers_agree_on_every_family(names, varying, priors):
    rng, outcomes = np.random.default_rng(0), {name: OUTCOMES[name] for name in names}
    model = cg.Model(outcomes, subject="id", clusters=2, varying=varying, priors=PRIORS[priors])
    oracle = Oracle(model, simulate_visits(60, 5))
    truth = oracle.draw_prior(rng, 1) | {"weights": np.array([[0.7, 0.3]])}
    truth[f"beta_{names[0]}"][0, :, 1] = [2, -2]
    values = oracle.draw_outcomes(rng, truth | oracle.draw_subjects(rng, truth))
    data = oracle.frame.assign(**{name: y[0] for name, y in values.items()})

    default = model.fit(data, progress=False).summary()
    assert_same_posterior(model.fit(data, sampler="hmc-gibbs", progress=False).summary(), default)
    mixture = model.to_numpyro(data, progress=False)
    assert_same_posterior(
        mixture.to_fit(draw_samples(NUTS(lambda: mixture.marginal(nodes=3)), 400)).summary(),
        default,
    )


@pytest.mark.slow
def test_joint_example_recovers_the_true_parameters_in_both_forms():
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "joint_survival.py"))
    rng = np.random.default_rng(0)
    labels, effects = (rng.random(200) < 0.35) * 1, rng.normal(0, [0.5, 0.1], (200, 2))
    data = pd.DataFrame({"id": np.arange(200).repeat(5), "years": np.tile(range(5), 200)})
    level, slope = (np.array([[0, 0], [1.5, 0.4]])[labels] + effects)[data["id"]].T
    data["log_bilirubin"] = rng.normal(level + slope * data["years"], 0.3)
    truth = {"baseline": [-3.5, -2], "shape": [1.3], "per_level": [1], "per_slope": [5]}
    death = (
        rng.exponential(size=200) / np.exp(np.take(truth["baseline"], labels) + effects @ [1, 5])
    ) ** (1 / 1.3)
    mixture = example["TRAJECTORIES"].to_numpyro(data, progress=False)

    def joint_model(add_mixture):
        example["joint_model"](add_mixture, death.clip(0, 12), death < 12)

    gibbs = summarize_sites(
        draw_samples(cg.hmc_gibbs(joint_model, mixture.sample).kernel(), 3000), truth
    )
    assert (abs(gibbs["mean"] - np.concatenate([*truth.values()])) / gibbs["sd"]).max() < 3.7
    assert_same_posterior(
        summarize_sites(
            draw_samples(NUTS(lambda: joint_model(partial(mixture.marginal, nodes=4))), 400), truth
        ),
        gibbs,
    )
