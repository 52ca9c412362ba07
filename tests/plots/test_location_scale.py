"""The location-scale figures show what the tables say."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import clustglmm_jax as cg
from tests.support.figures import render_svg
from tests.support.location_scale_data import assert_close, simulate_lines

# As mathtext, this name would fail to render.
NAME = r"a$\b$"
DATA = simulate_lines(0, [8] * 24)[0].rename(columns={"x": NAME})
DATA["id"] = NAME + DATA["id"].astype(str)


@pytest.fixture(scope="module")
def fit():
    return cg.LocationScale(f"y ~ `{NAME}`", subject="id").fit(DATA)


def test_hyperparameters_show_each_entry_once_with_its_mode_and_interval(fit):
    figure = cg.plots.hyperparameters(fit, level=0.8)
    assert len(figure.axes) == 7
    mode, interval = figure.axes[3].lines
    row = fit.summary(level=0.8).loc[f"omega[Intercept, {NAME}]"]
    assert_close(interval.get_xdata(), row[["lower", "upper"]], 1e-12)
    assert mode.get_xdata()[0] == fit.mode["omega"][0, 1]
    assert f">lam[{NAME}]<" in render_svg(figure)


def test_subjects_are_sorted_and_labeled(fit):
    figure, ax = plt.subplots()
    assert cg.plots.subjects(fit, terms="sigma", ax=ax) is figure
    table = fit.subjects().xs("sigma", level="term").sort_values("mean")
    assert_close(ax.lines[0].get_xdata(), table["mean"], 1e-12)
    segments = np.array(ax.collections[0].get_segments())
    assert_close(segments[..., 0], table[["lower", "upper"]], 1e-12)
    assert [tick.get_text().replace(r"\$", "$") for tick in ax.get_yticklabels()] == [*table.index]
    assert f">{NAME}7<" in render_svg(figure)


def test_curves_are_the_predictions_over_the_data(fit):
    figure = cg.plots.subject_curves(fit, DATA, NAME, [f"{NAME}{n}" for n in (9, 3, 4, 5, 6)])
    rows = DATA[DATA["id"] == f"{NAME}3"].sort_values(NAME)
    curve, points = figure.axes[1].lines
    assert len(figure.axes) == 5
    assert_close(points.get_xydata(), rows[[NAME, "y"]], 1e-12)
    assert_close(curve.get_ydata(), fit.predict(rows)["estimate"], 1e-12)
    assert f">id {NAME}3<" in render_svg(figure)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: cg.plots.hyperparameters(fit, ax=plt.gca()), "has 7 panels"),
        (lambda fit: cg.plots.hyperparameters(fit, "sigma"), "names must be one of"),
        (lambda fit: cg.plots.subjects(fit, terms=[]), "0 panels"),
        (lambda fit: cg.plots.subjects(DATA), "not a DataFrame"),
        (lambda fit: cg.plots.subject_curves(fit, DATA, "time"), "'time' is not a column"),
        (lambda fit: cg.plots.subject_curves(fit, DATA, NAME, [77]), "no subject 77"),
    ],
)
def test_invalid_arguments_raise(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)
