"""Model selection, and the cautions of a fit with a given number of clusters."""

import re
import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.inference.blocks import Block
from clustglmm_jax.mixture.selection.extensions import OutcomeExtension
from tests.support.populations import (
    IDS,
    choose_model,
    create_model,
    get_true_labels,
    simulate_population,
)
from tests.support.recovery import count_misclassified


def fit_without_warnings(model, data, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.fit(data, progress=False, **options)


def format_fit(fit):
    return " ".join(repr(fit).split())


@pytest.fixture(scope="module")
def two_slopes_fit():
    return create_model().fit(simulate_population("two slopes"), progress=False)


# ---- Model selection


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("normal", OutcomeExtension()),
        ("variances", OutcomeExtension(subject_variance=True)),
        ("skewed outcome", OutcomeExtension(subject_variance=True)),
        ("skewed levels", OutcomeExtension()),
        ("uniform levels", OutcomeExtension()),
        pytest.param(
            "overdispersion", OutcomeExtension(overdispersion=True), marks=pytest.mark.slow
        ),
    ],
)
def test_continuous_variation_gives_one_cluster(kind, expected):
    family = "poisson" if kind == "overdispersion" else "gaussian"
    model, choice, _ = choose_model(create_model(family), simulate_population(kind))
    assert model.clusters == 1
    assert choice.extensions == (expected,)


@pytest.mark.parametrize("kind", ["two levels", "unequal spreads", "ceiling"])
def test_separated_clusters_are_recovered(kind):
    model, _, labels = choose_model(create_model(), simulate_population(kind))
    assert model.clusters == 2
    # The closest pair is 5.6 SDs apart, where 0.3% of the subjects are on the wrong side.
    assert pd.crosstab(labels, get_true_labels()).min(axis=1).sum() <= 4


def test_chosen_model_is_explicit_and_gives_the_same_draws(two_slopes_fit):
    fit = two_slopes_fit
    outcome = cg.Outcome("gaussian", cluster="time", random="1", subject_variance=False)
    assert fit.model == cg.Model({"y": outcome}, subject="id", clusters=2, varying="cutpoints")
    assert fit.converged
    assert fit.n_clusters_posterior.to_dict() == {2: 1}
    assert count_misclassified(fit, get_true_labels()) <= 4
    xr.testing.assert_identical(fit.with_clusters(2, progress=False).posterior, fit.posterior)


def test_selection_table(two_slopes_fit):
    table = two_slopes_fit.selection
    assert list(table.index[:3]) == [1, 2, 3]
    assert table["chosen"].idxmax() == table["criterion"].idxmin() == 2
    assert table["chosen"].sum() == 1
    assert table.loc[2, "converged"]
    assert table.loc[2, "smallest_size"] == pytest.approx(74, abs=4)
    figure = cg.plots.selection(two_slopes_fit)
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), table["criterion"])
    plt.close(figure)


def test_choice_is_preserved_by_save_resume_and_relabel(two_slopes_fit, tmp_path):
    two_slopes_fit.save(tmp_path / "fit.nc")
    loaded = cg.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(two_slopes_fit)
    for fit in (loaded, loaded.resume(20, progress=False), loaded.relabel([2, 1])):
        pd.testing.assert_frame_equal(fit.selection, two_slopes_fit.selection)


def test_one_cluster_fit_reports_extension_and_best_partition():
    model = create_model()
    fit = model.fit(simulate_population("slopes"), progress=False)
    assert (fit.n_clusters, fit.converged) == (1, True)
    assert fit.model.outcomes["y"].random == "time"
    assert "Added to y: random='time'." in format_fit(fit)
    assert re.search(
        r"with_clusters\(2\), with about \d+ and \d+ subjects and entropy", format_fit(fit)
    )

    # The user's original model still reads the fit's parameters, given its design.
    params = {name: x[0, 0].to_numpy() for name, x in fit.posterior.items()}
    simulated = [x.simulate(fit.data, params, design=fit.design)[0] for x in (model, fit.model)]
    pd.testing.assert_frame_equal(*simulated)
    with pytest.raises(ValueError, match="same outcomes"):
        create_model(clusters=1).simulate(fit.data, params, design=fit.design)


def test_batch_members_are_chosen_as_single_fits_are(two_slopes_fit):
    datasets = {
        "two": simulate_population("two slopes"),
        "one": simulate_population("slopes"),
        "bad": None,
    }
    with pytest.warns(UserWarning, match="1 data sets could not be fitted"):
        fits = create_model().fit_many(datasets, progress=False)
    assert [fit.n_clusters for fit in fits.values()] == [2, 1]
    assert fits["two"].model == two_slopes_fit.model


def test_init_is_used_only_if_it_has_the_chosen_cluster_count(two_slopes_fit):
    for init, is_used in ((two_slopes_fit, True), (pd.Series(np.arange(220) % 3), False)):
        fit = fit_without_warnings(
            create_model(), two_slopes_fit.data, init=init, draws=20, warmup=20
        )
        assert fit.n_clusters == 2
        assert ("began at one point" in format_fit(fit)) == is_used


# ---- Constant subjects and outliers


@pytest.mark.extended
def test_constant_subjects_form_one_cluster_with_a_positive_sigma():
    fit = create_model().fit(simulate_population("zeros"), progress=False)
    assert fit.converged
    assert count_misclassified(fit, get_true_labels()) == 0
    assert fit.posterior["sigma_y"].min() > 1e-4


@pytest.mark.extended
def test_sigma_on_a_five_point_scale_stays_near_the_rounding_error():
    fit = fit_without_warnings(
        create_model(clusters=2), simulate_population("five-point scale"), draws=200
    )
    # Rounding alone gives 0.29, and a cluster of 20 subjects estimates that to within 7%.
    assert fit.posterior["sigma_y"].median(["chain", "draw"]).min() > 0.2


@pytest.mark.extended
def test_single_outlier_is_reported_and_not_selected_as_a_cluster():
    data = simulate_population("two slopes").set_axis(np.arange(len(IDS)) + 1000)
    data.loc[1027, "y"] = 999
    assert choose_model(create_model(), data).model.clusters == 2
    cautions = fit_without_warnings(create_model(clusters=2), data, draws=100).cautions
    assert "1 outlier: 999 for subject 4 in row 1027" in cautions[0]
    assert "Cluster 2 holds only the subject 4" in cautions[1]
    assert "clusters=1" in cautions[1]


# ---- A given number of clusters


@pytest.mark.parametrize(
    ("kind", "largest_term", "caution"),
    [
        ("two slopes", "time", None),
        ("two levels", "Intercept", None),
        ("slopes", "time", "a random slope explains"),
        ("variances", "sigma", "mainly in the residual variance of 'y'"),
    ],
)
def test_separation_and_its_cautions(kind, largest_term, caution):
    fit = fit_without_warnings(create_model(clusters=2), simulate_population(kind), draws=200)
    table = fit.separation()
    assert list(table.index) == [("y", "Intercept"), ("y", "time"), ("y", "sigma")]
    assert table["share"].idxmax() == ("y", largest_term)
    assert [caution in text for text in fit.cautions] == [True] * bool(caution)
    if kind == "two levels":
        # A third of the subjects are 6 higher, and one subject's level has variance 1 + 1/6. That
        # SD is estimated from 220 subjects, so to within 5%.
        expected = 6 * np.sqrt(2 / 9) / np.sqrt(7 / 6)
        assert table["separation"].max() == pytest.approx(expected, rel=0.2)


def test_unsupported_clusters_get_no_resume_hint():
    fit = fit_without_warnings(
        create_model(clusters=2), simulate_population("normal"), draws=500, thin=4
    )
    assert "do not support" in format_fit(fit)
    assert "resume" not in format_fit(fit)


def test_tables_and_plots_flag_an_unconverged_fit(two_slopes_fit):
    short_fit = fit_without_warnings(two_slopes_fit.model, two_slopes_fit.data, draws=10)
    for fit in (two_slopes_fit, short_fit):
        rows = fit.data[:2]
        for table in (fit.summary(), fit.quality(), fit.assignments, fit.predict(rows, "y")):
            assert table.attrs["converged"] == fit.converged
            assert ("NOT CONVERGED" in repr(table)) != fit.converged
        for figure in (cg.plots.trajectories(fit, draws=5), cg.plots.certainty(fit=fit)):
            assert ("NOT CONVERGED" in [text.get_text() for text in figure.texts]) != fit.converged
            plt.close(figure)
    with pytest.raises(ValueError, match="no number was chosen"):
        cg.plots.selection(short_fit)


# ---- Time limits


@pytest.fixture
def sweep_clock(monkeypatch):
    """Make each sweep take a millisecond, and all else no time."""
    sweep_counts, advance = [], Block.advance

    def count_sweeps(self, program, chain, weights, *arguments):
        sweep_counts.append(weights.shape[-1])
        return advance(self, program, chain, weights, *arguments)

    monkeypatch.setattr(Block, "advance", count_sweeps)
    monkeypatch.setattr(time, "monotonic", lambda: sum(sweep_counts) / 1000)
    return time.monotonic


def test_max_seconds_returns_the_completed_draws(two_slopes_fit, sweep_clock):
    model, data = two_slopes_fit.model, two_slopes_fit.data
    fit = fit_without_warnings(model, data, draws=100_000, max_seconds=6)
    assert 6 <= sweep_clock() <= 6 + 4 * 20 / 1000  # one more round of each chain at most
    draw_count = fit.raw.sizes["draw"]
    xr.testing.assert_identical(fit.raw, fit_without_warnings(model, data, draws=draw_count).raw)


def test_timeout_during_model_selection_warns(two_slopes_fit, sweep_clock):
    with pytest.warns(cg.ConvergenceWarning, match="max_seconds stopped the choice"):
        fit = create_model().fit(
            simulate_population("slopes"), draws=10**5, max_seconds=0.01, progress=False
        )
    assert fit.raw.sizes["draw"] == 20
    assert np.isfinite(fit.random_effects()).all(axis=None)
    assert sweep_clock() < 1


@pytest.mark.parametrize("value", [0, -1, np.nan, "60", True])
def test_invalid_max_seconds_raises(value):
    with pytest.raises(ValueError, match="max_seconds must be a positive number"):
        create_model().fit(simulate_population("normal"), max_seconds=value)


def test_logged_progress_is_monotonic_and_short(two_slopes_fit, capsys):
    two_slopes_fit.with_clusters(2, draws=1000)
    log = capsys.readouterr().err
    counts = [int(count) for count in re.findall(r"(\d+) sweeps", log)]
    assert counts == sorted(counts)
    assert counts[-1] > 4 * 150
    assert len(log) < 1000
