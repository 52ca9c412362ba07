"""The mixture's figures match its tables."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb

import clustglmm_jax as cg
from clustglmm_jax.plots.raw import fit_loess
from clustglmm_jax.posterior.diagnostics import import_arviz
from tests.support.figures import render_svg
from tests.support.known import assign_labels, build_all_families_case, build_fit_at_parameters

MATHTEXT_NAME = r"a$\b$"  # as mathtext, this would fail to render


def get_line_collection(panel):
    return next(
        collection for collection in panel.collections if isinstance(collection, LineCollection)
    )


def test_curves_and_bands_match_predictions(survey_fit):
    panel = cg.plots.trajectories(survey_fit, "salary", at={"city": 1}, level=0.8).axes[0]
    years, curve = panel.lines[1].get_data()
    grid = pd.DataFrame({"years": years, "city": 1})
    table = survey_fit.predict(grid, "salary", level=0.8, draws=400).query("cluster == 2")
    np.testing.assert_allclose(curve, table["estimate"])
    band = panel.collections[1].get_paths()[0].vertices
    np.testing.assert_allclose(
        np.unique(band[band[:, 0] == years[5], 1]), table.iloc[5][["lower", "upper"]].astype(float)
    )
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("years", "salary")


def test_other_covariates_are_averaged_within_the_cluster(survey, survey_fit):
    rural, mixed, urban = (
        cg.plots.trajectories(survey_fit, "salary", at=at).axes[0].lines[0].get_ydata()
        for at in ({"city": 0}, None, {"city": 1})
    )
    members = survey[survey["person"].map(survey_fit.assignments["cluster"]) == 1]
    share = members.dropna(subset="salary")["city"].mean()
    np.testing.assert_allclose((mixed - rural) / (urban - rural), share, atol=1 / 40)


def test_uncertain_subjects_are_gray(survey_fit):
    figure = cg.plots.trajectories(survey_fit, "salary", threshold=0.9, subjects=400)
    colors = get_line_collection(figure.axes[0]).get_colors()[:, :3]
    table = survey_fit.assignments
    expected = np.where(table["certainty"] < 0.9, "0.6", "C" + (table["cluster"] - 1).astype(str))
    np.testing.assert_allclose(colors, list(map(to_rgb, expected)))


def test_categories_are_stacked_for_each_cluster_in_the_given_axes(survey_fit):
    figure, ax = plt.subplots()
    assert cg.plots.trajectories(survey_fit, "outlook", ax=ax) is figure
    outline = ax.child_axes[2].collections[0].get_paths()[0].vertices
    years, top = outline[outline[:, 1].argmax()]
    table = survey_fit.predict(pd.DataFrame({"years": [years]}), "outlook", draws=400)
    assert top == pytest.approx(
        table.query("cluster == 3 and level == 'gloomy'")["estimate"].item()
    )
    assert [text.get_text() for text in ax.get_legend().texts] == ["bright", "mixed", "gloomy"]


def test_curves_match_data_means_for_every_family():
    complete, labels, fit = build_all_families_case()
    figure = cg.plots.trajectories(assign_labels(fit, labels), draws=2)
    panels_by_name = dict(zip(fit.design.names, figure.axes, strict=True))
    rows = complete[labels[complete["id"]] == 1]
    rows = rows.assign(successes=rows["successes"] / rows["trials"])
    for name in ("normal", "count", "binary", "spread", "successes", "jumpy"):
        means = rows.groupby("id")[name].mean()
        assert (
            abs(panels_by_name[name].lines[0].get_ydata().mean() - means.mean()) < 4 * means.sem()
        ), name
    assert "P(binary = 1)" in render_svg(figure)


@pytest.fixture(scope="module")
def edge_case_fit():
    """Special characters, an all-NaN row, a duplicated index, and a cluster with early dropout."""
    data = pd.DataFrame({"id": np.arange(20).repeat(6), MATHTEXT_NAME: np.tile(range(6), 20)})
    data["arm"] = np.where(data[MATHTEXT_NAME] % 2, MATHTEXT_NAME, "_b")
    data["$y$"] = (data[MATHTEXT_NAME] + data["id"] % 3).mask(
        (data["id"] >= 10) & (data[MATHTEXT_NAME] > 3)
    )
    data["z"] = np.where(data.index % 3, MATHTEXT_NAME, np.where(data.index % 2, "_low", "c"))
    data = data.reindex([-1, *data.index]).set_axis([0] * 121)
    outcomes = {
        "$y$": cg.Outcome("gaussian", cluster=f"`{MATHTEXT_NAME}`", fixed="arm"),
        "z": cg.Outcome("categorical", random="0"),
    }
    params = {
        "weights": [0.5, 0.5],
        "beta_$y$": [[0, 1], [2, 1]],
        "fixed_$y$": [3],
        "sigma_$y$": [1, 1],
        "beta_z": np.zeros((2, 1, 2)),
        "random_cov": [[1]],
    }
    fit = build_fit_at_parameters(cg.Model(outcomes, subject="id", clusters=2), data, params)
    return assign_labels(fit, np.repeat([1, 2], 10))


def test_curves_span_cluster_data_and_names_are_escaped(edge_case_fit):
    figure = cg.plots.trajectories(edge_case_fit)
    assert [line.get_xdata().max() for line in figure.axes[0].lines] == [5, 3]
    for drawn in (
        figure,
        cg.plots.observed(edge_case_fit.data, ["$y$", "z"], MATHTEXT_NAME, group="arm"),
    ):
        text = render_svg(drawn)
        assert all(f">{label}<" in text for label in (MATHTEXT_NAME, "$y$", "_low"))


def test_the_legend_counts_only_subjects_with_an_outcome():
    model = cg.Model({"y": cg.Outcome("gaussian", random="0")}, subject="id", clusters=2)
    data = pd.DataFrame({"id": [1, 1, 2, 2, 3], "x": range(5), "y": [0, 1, 2, 3, None]})
    fit = build_fit_at_parameters(
        model, data, {"weights": [0.5, 0.5], "beta_y": [[0], [2]], "sigma_y": [1, 1]}
    )
    figure = cg.plots.trajectories(assign_labels(fit, np.array([1, 2, 1])), x="x", draws=2)
    assert ">Cluster 1 (n = 1)<" in render_svg(figure)


def test_subject_id_can_be_both_column_and_index():
    model = cg.Model(
        {"y": cg.Outcome("gaussian", cluster="x", random="0")}, subject="id", clusters=2
    )
    data = pd.DataFrame({"id": [1, 1, 2, 2], "x": range(4), "y": [0, 1, 2, 4]})
    params = {"weights": [0.5, 0.5], "beta_y": [[0, 1], [2, 0]], "sigma_y": [1, 1]}
    fit = build_fit_at_parameters(model, data.set_index("id", drop=False), params)
    assert (
        cg.plots.trajectories(assign_labels(fit, np.array([1, 2])), draws=2).axes[0].get_xlabel()
        == "x"
    )


def test_factor_is_accepted_as_x(edge_case_fit):
    figure = cg.plots.trajectories(edge_case_fit, x="arm", at={MATHTEXT_NAME: 1})
    np.testing.assert_allclose(
        [line.get_ydata() for line in figure.axes[0].lines], [[1, 4], [3, 6]]
    )
    assert ">_b<" in render_svg(figure)
    panel = cg.plots.observed(edge_case_fit.data, "$y$", "arm").axes[0]
    medians = [line.get_ydata()[0] for line in panel.lines if line.get_linewidth() == 2]
    np.testing.assert_allclose(medians, edge_case_fit.data.groupby("arm")["$y$"].median())


def test_raw_lines_join_each_subject_in_the_order_of_x(survey):
    data = survey.sample(frac=1, random_state=0).convert_dtypes()
    figure = cg.plots.observed(data, "salary", "years", subject="person", subjects=400)
    lines = get_line_collection(figure.axes[0]).get_segments()
    assert len(lines) == 400
    np.testing.assert_allclose(lines[0], survey.query("person == 1")[["years", "salary"]].dropna())


def test_raw_shares_match_crosstab_by_group(survey):
    data = survey.assign(late=survey["years"] > 6, score=survey["outlook"].cat.codes).dropna()
    figure = cg.plots.observed(data, "score", "late", group="group", categorical="score")
    heights = [bar.get_height() for bar in figure.axes[0].child_axes[2].patches]
    rows = data[data["group"] == 3]
    expected = pd.crosstab(rows["score"], rows["late"], normalize="columns")
    np.testing.assert_allclose(heights, expected.to_numpy().ravel())


def test_loess_reproduces_linear_and_piecewise_linear_data():
    x = np.linspace(2000, 2010, 200)
    grid, values = fit_loess(x, 3 * x)
    np.testing.assert_allclose(values, 3 * grid)
    grid, values = fit_loess(x, abs(x - 2005))
    np.testing.assert_allclose(values[[0, -1]], 5)
    assert values.min() < 1


def test_loess_does_not_extrapolate_between_visit_groups():
    # The steep slope within the middle group must not be extrapolated into the gap before it.
    jitter = np.linspace(-0.05, 0.05, 100)
    x, y = np.r_[np.zeros(90), 0.5 + jitter, 1 + jitter[::10]], np.zeros(200)
    y[90:190] = 20 * jitter
    assert abs(fit_loess(x, y)[1]).max() < abs(y).max()


@pytest.mark.parametrize(("dtype", "low"), [(float, 0), ("Int64", 1), ("boolean", 0)])
def test_two_values_are_drawn_as_shares(dtype, low):
    data = pd.DataFrame({"x": [0, 0, 0, 0, 1, 1, 1], "y": [0, 1, 1, 1, 0, 1, None]}) + low
    strip = cg.plots.observed(data.astype({"y": dtype}), "y", "x").axes[0].child_axes[0]
    np.testing.assert_allclose([bar.get_height() for bar in strip.patches], [0.25, 0.5, 0.75, 0.5])


def test_occupancy_and_cluster_count_plots_match_fit(survey_fit):
    lines = cg.plots.occupancy(survey_fit, chains=1).axes[0].lines
    np.testing.assert_allclose(np.sum([line.get_ydata() for line in lines], axis=0), 400)
    largest = max(lines, key=lambda line: line.get_ydata().mean())
    assert largest.get_color() == "C0"
    bars = cg.plots.number_of_clusters(survey_fit).axes[0].patches
    np.testing.assert_allclose([bar.get_height() for bar in bars], survey_fit.n_clusters_posterior)
    subset_figure = cg.plots.number_of_clusters(survey_fit.identify(chains=[0, 2, 3]))
    assert len(subset_figure.axes[0].lines) == 3


def test_parameters_plot_shows_draws_and_true_values(survey_fit):
    truth = {"beta_sick_days": [[1.0, 0], [0.9, -0.06], [0.6, 0.12]]}
    figure = cg.plots.parameters(survey_fit, "beta_sick_days[years]", kind="ecdf", truth=truth)
    curve, truth_line = figure.axes[0].lines[4:]
    draws = survey_fit.posterior["beta_sick_days"].sel(cluster=3, sick_days_term="years")
    np.testing.assert_allclose(np.unique(curve.get_xdata()), np.unique(draws))
    assert truth_line.get_xdata()[0] == 0.12
    assert len(cg.plots.parameters(survey_fit).axes) == 6
    panels = cg.plots.parameters(survey_fit, ["random_corr", "fixed_salary"]).axes
    assert len(panels) == 4
    assert np.trapezoid(*panels[3].lines[0].get_data()[::-1]) == pytest.approx(1, abs=0.01)


def test_certainty_legend_counts_subjects_below_threshold(survey_fit):
    uncertain_count = (survey_fit.assignments["certainty"] < 0.8).sum()
    assert f">{uncertain_count} below 0.8<" in render_svg(
        cg.plots.certainty(survey_fit, threshold=0.8)
    )


def test_probabilities_default_to_least_certain_subjects(survey_fit):
    classified = survey_fit.classify(draws=20)
    panel = cg.plots.probabilities(classified).axes[0]
    subject = classified.assignments["certainty"].idxmin()
    assert panel.get_title() == f"person {subject}"
    expected = classified.draws.sel(subject=subject, cluster=2)
    np.testing.assert_allclose(np.unique(panel.lines[1].get_xdata()), np.unique(expected))


def test_dynamic_probabilities_are_sorted_by_time(survey, survey_fit):
    rows = survey[survey["person"] == 1].drop_duplicates("years")
    line = cg.plots.dynamic_probabilities(survey_fit, rows[::-1], "years").axes[0].lines[1]
    np.testing.assert_allclose(line.get_xdata(), rows["years"])
    expected = survey_fit.classify(rows, dynamic=True).probabilities[2]
    np.testing.assert_allclose(line.get_ydata(), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", ["plot_trace", "plot_autocorr", "plot_forest"])
def test_arviz_draws_its_diagnostics(survey_fit, name):
    getattr(import_arviz(), name)(survey_fit.idata, var_names=["sigma_salary"])
    assert any(panel.has_data() for panel in plt.gcf().axes)


def test_invalid_arguments_raise_before_creating_a_figure(survey, survey_fit):
    plots, invalid_data = (
        cg.plots,
        survey.assign(day=pd.Timestamp("2020-01-01"), text="1,5", none=np.nan),
    )
    for plot, message in [
        (lambda: plots.trajectories(survey), "result of Model.fit"),
        (lambda: plots.trajectories(survey_fit, "pay"), "outcome must be one of"),
        (lambda: plots.trajectories(survey_fit, x="year"), "Did you mean 'years'"),
        (lambda: plots.trajectories(survey_fit, at={"town": 1}), r"key of at.*\['city'\]"),
        (lambda: plots.trajectories(survey_fit, at={"city": [0, 1]}), "one value"),
        (lambda: plots.trajectories(survey_fit, threshold=70), "must be a probability"),
        (lambda: plots.trajectories(survey_fit, "outlook", kind="link"), "drawn as shares"),
        (lambda: plots.trajectories(survey_fit, ax=[]), "3 panels"),
        (lambda: plots.observed(invalid_data, "day", "years"), "holds dates"),
        (lambda: plots.observed(invalid_data, "text", "years"), "holds text"),
        (lambda: plots.observed(invalid_data, "salary", "none"), "nothing to draw"),
        (lambda: plots.observed(survey, "salary", "years", group="person"), "400 different"),
        (lambda: plots.parameters(survey_fit, "beta"), "names must be one of"),
        (lambda: plots.parameters(survey_fit, truth={"weights": [1]}), r"needs \(3,\)"),
        (lambda: plots.probabilities(survey_fit), "result of fit.classify"),
        (lambda: plots.dynamic_probabilities(survey_fit, ids=[0]), "no subject 0"),
        (lambda: plots.occupancy(survey_fit, chains=4), "chains must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot()
        assert not plt.get_fignums()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
def test_survey_example_runs(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    namespace = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "survey.py"))
    assert namespace["loaded"].classify(namespace["newcomer"]).assignments["cluster"].item() == 3
    assert len(plt.get_fignums()) == 12
