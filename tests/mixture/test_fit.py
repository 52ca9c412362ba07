"""Running, resuming and reading a fit."""

import dataclasses
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.inference import modes
from clustglmm_jax.inference.blocks import Block
from clustglmm_jax.posterior.diagnostics import import_arviz
from tests.support import panel
from tests.support.recovery import (
    count_misclassified,
    get_confident_assignments,
    has_calibrated_certainty,
)
from tests.support.reference import REPOSITORY_ROOT

pytestmark = pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning")
DATA, LABELS = panel.simulate_data()
KEEP_LATENT = ("labels", "random_effects")


def fit_short_run(data=DATA, model=None, **options):
    return (model or panel.build_model()).fit(
        data, **{"draws": 40, "warmup": 20, "progress": False} | options
    )


def test_true_parameters_are_recovered(panel_fit):
    assert panel_fit.converged
    assert panel_fit.n_clusters == panel_fit.n_clusters_posterior.idxmax() == 2
    assert has_calibrated_certainty(panel_fit, LABELS)
    posterior = panel_fit.posterior
    for name, truth in panel.TRUTH.items():
        draws = posterior[name]
        z_scores = (draws.mean(["chain", "draw"]) - truth) / draws.std(["chain", "draw"])
        assert abs(z_scores).max() < 4, name


def test_more_clusters_than_components_warns(panel_fit):
    assert panel_fit.cautions == ()
    data = DATA.assign(level=DATA["level"] + DATA["id"] % 7 * 10 * DATA["time"])
    with pytest.warns(UserWarning, match="All 5 components are filled in 100% of the draws"):
        fit = fit_short_run(data)
    assert "raise max_clusters=" in fit.cautions[0]


def test_posterior_is_labeled_and_rectangular(panel_fit):
    posterior = panel_fit.posterior
    assert posterior["beta_level"].dims == ("chain", "draw", "cluster", "level_term")
    assert posterior["random_corr"].dims == ("chain", "draw", "effect", "effect_other")
    assert list(posterior["level_term"]) == ["Intercept", "time", "I(time ** 2)"]
    assert all(x.dtype == np.float64 and np.isfinite(x).all() for x in posterior.values())
    np.testing.assert_allclose(posterior["weights"].sum("cluster"), 1)
    assert panel_fit.raw["occupancy"].sum("component").min() == 200
    assert panel_fit.acceptance.min(axis=None) > 0.2


def test_arviz_agrees_with_the_diagnostics(panel_fit):
    expected = import_arviz().summary(
        panel_fit.idata, var_names=["weights", "sigma_level"], round_to="none"
    )
    actual = panel_fit.diagnostics.loc[expected.index]
    np.testing.assert_allclose(actual, expected[actual.columns].astype(float), rtol=1e-6)


def test_summary_filters(panel_fit):
    assert list(panel_fit.summary(outcome="count", cluster=2, kind="beta").index) == [
        "beta_count[2, Intercept]",
        "beta_count[2, time]",
    ]
    with pytest.raises(ValueError, match=r"outcome must be one of .*'count'"):
        panel_fit.summary(outcome="cuont")


def test_random_effects_are_shrunken_subject_residuals(panel_fit):
    design = np.vander(DATA["time"], 3, increasing=True)
    expected = np.vecdot(design, np.array(panel.TRUTH["beta_level"])[DATA["id"].map(LABELS) - 1])
    residuals = (DATA["level"] - expected).groupby(DATA["id"]).mean()
    effects = panel_fit.random_effects().xs("level:Intercept", level="effect")
    assert np.polyfit(residuals, effects["mean"], 1)[0] == pytest.approx(0.5 / 0.7, abs=0.1)
    assert effects["sd"].mean() == pytest.approx((0.5 * 0.2 / 0.7) ** 0.5, abs=0.05)


def test_repr_describes_fit_and_model(panel_fit):
    assert repr(panel_fit).startswith("2 clusters among 200 subjects")
    assert "Converged" in repr(panel_fit)
    assert "flag (bernoulli)" in repr(panel_fit)
    with_text_levels = fit_short_run(DATA.assign(flag=DATA["flag"].map({0: "no", 1: "yes"})))
    assert "flag (bernoulli, the chance of 'yes')" in repr(with_text_levels)
    shared = cg.Model({"y": cg.Outcome("ord", cluster="~ x")}, subject="id", varying=())
    assert "level cannot differ by cluster" in repr(shared)
    assert "Dirichlet" in repr(shared)


def test_fit_is_immutable(panel_fit):
    with pytest.raises(ValueError, match="read-only"):
        panel_fit.posterior["weights"].values[:] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        panel_fit.model = None
    for table in (panel_fit.probabilities, panel_fit.data):
        table.iloc[:] = 0
    assert panel_fit.probabilities.sum(axis=None) == pytest.approx(200)
    assert panel_fit.data.equals(DATA)


def test_fit_is_picklable(panel_fit):
    xr.testing.assert_identical(
        pickle.loads(pickle.dumps(panel_fit)).posterior, panel_fit.posterior
    )


def test_relabel_permutes_clusters(panel_fit):
    swapped = panel_fit.relabel([2, 1])
    np.testing.assert_array_equal(
        swapped.posterior["beta_level"], panel_fit.posterior["beta_level"][:, :, ::-1]
    )
    assert (swapped.assignments["cluster"] == 3 - panel_fit.assignments["cluster"]).all()
    with pytest.raises(ValueError, match="each of"):
        panel_fit.relabel([1, 1])


def replace_run(fit, **changes):
    return replace(
        fit, identified=replace(fit.identified, run=fit.identified.run._replace(**changes))
    )


def test_caution_about_filled_components_follows_identify(panel_fit):
    records = panel_fit.identified.run.records
    sizes = np.array(records.sizes)
    sizes[0, :200] += 1
    fit = replace_run(panel_fit, records=records._replace(sizes=sizes))
    assert "All 5 components are filled" in " ".join(fit.cautions)
    for choice in ({"chains": [1, 2, 3]}, {"burn": 200}, {"clusters": 2}):
        assert not fit.identify(**choice).cautions


def test_overdispersion_follows_identify(panel_fit):
    effects = panel_fit.identified.run.effects
    values = effects.values.copy()
    values[0] *= -1
    fit = replace_run(panel_fit, effects=effects._replace(values=values))
    assert fit.overdispersion()["overdispersed"].all()
    assert not fit.identify(chains=[1, 2, 3]).overdispersion()["overdispersed"].any()
    values[1:, : 200 // effects.stride] *= -1
    assert not fit.identify(chains=[1, 2, 3], burn=200).overdispersion()["overdispersed"].any()


def test_identify_selects_subset_of_draws(panel_fit):
    subset = panel_fit.identify(chains=[1, 3], burn=100, thin=2, columns="beta_level[time]")
    assert list(subset.posterior["chain"]) == [1, 3]
    assert subset.posterior.sizes["draw"] <= (panel_fit.raw.sizes["draw"] - 100) / 2
    assert count_misclassified(subset, get_confident_assignments(panel_fit)) == 0
    with pytest.raises(ValueError, match="No finite draw has 1 filled"):
        panel_fit.identify(clusters=1)


def test_identify_options_persist_through_save_and_resume(tmp_path):
    full_fit, choices = fit_short_run(), {"chains": [1, 3], "burn": 10, "thin": 2}
    full_fit.identify(**choices).save(tmp_path / "subset.nc")
    subset, chosen = cg.load(tmp_path / "subset.nc"), {"chain": [1, 3], "draw": range(10, 40, 2)}
    assert "With identify(chains=(1, 3), burn=10, thin=2)" in repr(subset)
    xr.testing.assert_allclose(
        subset.log_likelihood(DATA, nodes=1), full_fit.log_likelihood(DATA, nodes=1).sel(chosen)
    )
    assert subset.n_clusters_posterior[2] == (full_fit.raw["n_filled"].sel(chosen) == 2).mean()
    xr.testing.assert_identical(
        subset.resume(20, progress=False).posterior,
        fit_short_run(draws=60).identify(**choices).posterior,
    )


def test_resuming_keeps_the_users_numbering():
    xr.testing.assert_identical(
        fit_short_run().relabel([2, 1]).resume(20, progress=False).posterior,
        fit_short_run(draws=60).relabel([2, 1]).posterior,
    )


@pytest.mark.parametrize("thin", [1, 3])
def test_resuming_gives_the_draws_of_one_long_run(thin):
    full_fit, resumed = (
        fit_short_run(draws=130, thin=thin, keep=KEEP_LATENT),
        fit_short_run(thin=thin, keep=KEEP_LATENT).resume(90, progress=False),
    )
    xr.testing.assert_identical(full_fit.raw, resumed.raw)
    xr.testing.assert_identical(full_fit.posterior, resumed.posterior)


def test_thinning_drops_draws_of_the_same_run():
    np.testing.assert_array_equal(
        fit_short_run(draws=10, thin=4).raw["e0"], fit_short_run().raw["e0"][:, 3::4]
    )


def test_kept_draws_agree_with_the_tables():
    fit = fit_short_run(keep=KEEP_LATENT)
    np.testing.assert_allclose(
        (fit.posterior["labels"] == 2).mean(["chain", "draw"]), fit.probabilities[2]
    )
    effects = fit.posterior["random_effects"].mean(["chain", "draw"])
    np.testing.assert_allclose(effects.values.ravel(), fit.random_effects()["mean"])


def test_seeds_and_chains_differ():
    draws = np.concatenate([fit_short_run(seed=seed).raw["beta_level"][:, -1] for seed in (0, 1)])
    assert len(np.unique(draws)) == draws.size


def test_every_type_of_init_is_accepted(panel_fit):
    for init in (
        panel.TRUTH,
        LABELS,
        panel_fit,
        [None, panel.TRUTH, LABELS.astype(str), panel_fit],
    ):
        fit = fit_short_run(init=init, warmup=0, draws=8)
        assert count_misclassified(fit, get_confident_assignments(panel_fit)) == 0
        assert ("began at one point" in repr(fit)) != isinstance(init, list)


def test_interrupt_keeps_completed_draws(monkeypatch):
    def advance_or_interrupt(self, program, chain, *arguments):
        if int(chain.sweep_count) > start + 150:
            raise KeyboardInterrupt
        return advance(self, program, chain, *arguments)

    full_fit, advance = fit_short_run(draws=300), Block.advance
    start = max(chain.sweep_count for chain in full_fit.identified.run.chains) - 300
    with monkeypatch.context() as patch:
        patch.setattr(Block, "advance", advance_or_interrupt)
        with pytest.raises(KeyboardInterrupt) as exit_info:
            fit_short_run(draws=10_000)
    fit = exit_info.value.fit
    xr.testing.assert_identical(
        fit.resume(300 - fit.raw.sizes["draw"], progress=False).raw, full_fit.raw
    )


def test_chains_that_start_in_one_mode_have_distinct_keys(monkeypatch):
    monkeypatch.setattr(modes, "is_same_partition", lambda *_: False)
    monkeypatch.setattr(modes, "rank_comparable", lambda _: [0])
    chains = fit_short_run(chains=4).identified.run.chains
    assert len({tuple(chain.key) for chain in chains}) == 4


def test_progress_bar_is_shown_only_on_request(capsys):
    fit_short_run(progress=True)
    assert "sampling" in capsys.readouterr().err
    fit_short_run()
    assert capsys.readouterr().err == ""


def record_compilations(caplog, function):
    """Call `function`, and return the log messages of the compilations in any thread."""
    caplog.clear()
    jax.config.update("jax_log_compiles", True)  # the context manager is thread-local
    try:
        function()
    finally:
        jax.config.update("jax_log_compiles", False)
    return [message for message in caplog.messages if "Compiling" in message]


def test_a_second_fit_compiles_nothing(panel_fit, caplog):
    def compile_in_worker_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(jax.jit(lambda x: x + 1), 0.0).result()

    def fit_other_data():
        model = panel.build_model(priors=cg.Priors.clustglmm(e0_rate=50))
        fit_short_run(
            panel.simulate_data(210, seed=1)[0], model, seed=5, draws=70, thin=2, chains=3
        )

    assert len(record_compilations(caplog, compile_in_worker_thread)) == 1
    assert record_compilations(caplog, fit_other_data) == []


def test_the_callers_frame_and_settings_are_unchanged():
    data = DATA.copy()
    fit_short_run(data)
    pd.testing.assert_frame_equal(data, DATA)
    assert jax.numpy.ones(1).dtype == np.float32


def print_large_fit_draws(case):
    """Print the bytes of a short run's draws. `case` names the model."""
    data = panel.simulate_data(20_000)[0]
    if case == "location_scale":
        draws = cg.LocationScale("level ~ time", subject="id").fit(data).posterior["lam"]
    else:
        model = (
            panel.build_model()
            if case == "sparse"
            else panel.build_model(clusters=3, max_clusters=None)
        )
        draws = fit_short_run(data, model, draws=10, warmup=54, chains=1).raw["beta_level"]
    print(draws.values.tobytes().hex())


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "sparse",
        pytest.param(
            "three_clusters",
            marks=pytest.mark.xfail(
                jax.__version__.startswith("0.10."),
                reason="This JAX rounds the collapsed move's long sums differently on one core.",
                raises=AssertionError,
            ),
        ),
        "location_scale",
    ],
)
def test_draws_do_not_depend_on_the_number_of_cores(case):
    script = (
        "import os, sys; os.sched_setaffinity(0, map(int, sys.argv[1:]));"
        f"from {__name__} import print_large_fit_draws; print_large_fit_draws({case!r})"
    )
    cores = list(map(str, os.sched_getaffinity(0)))
    outputs = [
        subprocess.check_output([sys.executable, "-c", script, *core_subset], cwd=REPOSITORY_ROOT)
        for core_subset in (cores[:1], cores)
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be an integer"),
        ({"chains": 2.5}, "chains must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"keep": "label"}, "keep must be one of"),
        ({"sampler": "nuts"}, "sampler must be one of"),
        ({"draws": 10**7, "keep": "random_effects"}, r"GiB.*Lower draws=.*keep="),
        ({"init": LABELS[:-1]}, "no label for the subjects 199"),
        ({"init": [None]}, "1 starts for 4 chains"),
        ({"init": panel.TRUTH | {"sigma_level": [1, -1]}}, "sigma_level.*positive"),
        ({"init": panel.TRUTH | {"beta_flag": [1, 2]}}, r"shape \(2,\), but needs \(2, 1\)"),
    ],
)
def test_invalid_fit_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_short_run(**options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: panel.build_model(clusters=2), "not both"),
        (lambda: panel.build_model(varying="covariance_scale"), "needs 'covariance'"),
        (lambda: panel.build_model(varying="sd"), "varying must be one of"),
        (lambda: panel.build_model(subject="count"), "cannot be an outcome"),
        (lambda: cg.Model({"y": "gaussian"}, subject="id"), "needs names and Outcomes"),
        (lambda: cg.Outcome("normal"), "Unknown family 'normal'"),
        (lambda: cg.Outcome("binomial"), "needs trials="),
        (lambda: cg.Outcome("poisson", subject_variance=True), "for gaussian outcomes"),
        (lambda: cg.Outcome("poisson", levels=[0, 1]), "has no levels"),
        (lambda: cg.Priors(precision_shape=0), "precision_shape must be a positive"),
    ],
)
def test_invalid_model_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()
