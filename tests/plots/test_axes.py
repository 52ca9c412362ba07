"""Curves against a column that the formulas read only through others, and against dates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.dates import date2num

import clustglmm_jax as cg
from tests.support import overlap
from tests.support.figures import render_svg
from tests.support.known import assign_labels, build_fit_at_parameters

_RNG, _IDS = np.random.default_rng(0), np.arange(120).repeat(5)
DATA = pd.DataFrame(
    {
        "id": _IDS,
        "visit": np.tile(range(5), 120),
        "entry_age": _RNG.uniform(60, 70, 120)[_IDS],
        "treated": _IDS % 2,
        "arm": np.array(["placebo", "drug"])[_IDS % 2],
        "noise": _RNG.normal(size=600),
        "y": _RNG.normal(size=600),
    }
).assign(
    years=lambda d: 2 * d["visit"] + _RNG.uniform(-0.4, 0.4, 600),
    age=lambda d: d["entry_age"] + d["years"],
    rounded_age=lambda d: d["age"].round(1),
    centered=lambda d: (d["age"] - 70) / 10,
    squared=lambda d: d["centered"] ** 2,
    period=lambda d: np.where(d["age"] > 70, "late", "early"),
    product=lambda d: d["centered"] * d["treated"],
    elapsed=lambda d: pd.to_timedelta(365 * d["years"], "D"),
    date=lambda d: pd.Timestamp("2020-01-01") + d["elapsed"],
)


def plot_sum_of_terms(formula, x, **options):
    """Plot a fit whose slopes are all 1 and whose intercept is 0."""
    model = cg.Model({"y": cg.Outcome("gaussian", cluster=formula)}, subject="id", clusters=1)
    slopes = [1] * len(formula.split("+"))
    params = {"weights": [1], "beta_y": [[0, *slopes]], "sigma_y": [1], "random_cov": [[1]]}
    fit = assign_labels(build_fit_at_parameters(model, DATA, params), np.ones(120, int))
    return cg.plots.trajectories(fit, x=x, draws=2, **options)


@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        ("centered", None, lambda z: z),
        ("centered + squared + treated", None, lambda z: z + z**2 + 0.5),
        ("centered + period", None, lambda z: z + (z > 0)),
        ("centered + squared", {"squared": 2}, lambda z: z + 2),
        ("centered + treated + product", None, lambda z: 1.5 * z + 0.5),
        ("centered + arm + product", {"arm": "drug"}, lambda z: 2 * z),
    ],
)
def test_covariates_computed_from_x_follow_it(formula, at, expected):
    age, curve = plot_sum_of_terms(formula, "age", at=at).axes[0].lines[0].get_data()
    np.testing.assert_allclose(curve, expected((age - 70) / 10), atol=1e-9)


def test_difference_between_x_and_another_covariate_follows_x():
    figure = plot_sum_of_terms("centered + entry_age + I(years**2)", "age", at={"entry_age": 65})
    age, curve = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(curve, (age - 70) / 10 + 65 + (age - 65) ** 2)


def test_rounded_x_is_followed_and_an_unrelated_covariate_is_averaged():
    age, curve = plot_sum_of_terms("centered + noise", "rounded_age").axes[0].lines[0].get_data()
    residuals = curve - (age - 70) / 10
    assert np.ptp(residuals) <= 0.01
    assert abs(residuals.mean() - DATA["noise"].mean()) < 0.05


def test_curve_against_the_visit_number_uses_the_times_of_those_visits():
    visit, curve = plot_sum_of_terms("years", "visit").axes[0].lines[0].get_data()
    np.testing.assert_allclose(curve, DATA.groupby("visit")["years"].mean()[visit], atol=0.02)


@pytest.mark.filterwarnings("ignore:The design of 'y' is rank deficient")
def test_curve_avoids_the_empty_cell_of_an_interaction():
    data = DATA.query("visit < 2 or (visit == 2 and treated)")
    outcome = cg.Outcome("gaussian", cluster="C(visit) * treated")
    params = {"weights": [1], "beta_y": [[0, 1, 2, 4, 8]], "sigma_y": [1], "random_cov": [[1]]}
    fit = build_fit_at_parameters(cg.Model({"y": outcome}, subject="id", clusters=1), data, params)
    panel = cg.plots.trajectories(assign_labels(fit, np.ones(120, int)), draws=2).axes[0]
    np.testing.assert_allclose(panel.lines[0].get_ydata(), [2, 7, 6])


@pytest.mark.extended
def test_predictive_check_reports_time_bins_as_dates():
    origin, fit = pd.Timestamp("2020-01-01"), overlap.get_fit()
    frame = fit.data.assign(date=lambda d: origin + pd.to_timedelta(d["time"], "W"))
    fit = replace(
        fit,
        identified=replace(fit.identified, dataset=replace(fit.identified.dataset, frame=frame)),
    )
    expected = fit.check("y", "time", draws=4)
    expected["time"] = origin + pd.to_timedelta(expected["time"], "W")
    pd.testing.assert_frame_equal(fit.check("y", "date", draws=4), expected, check_dtype=False)
    assert ">Jan<" in render_svg(cg.plots.predictive_check(fit, "y", "date", draws=4))


def test_legend_of_a_long_ordinal_scale_fits_in_the_figure():
    figure = cg.plots.observed(DATA.assign(y=DATA.index % 31), "y", "visit", categorical="y")
    assert ">27<" in render_svg(figure)
    assert figure.axes[0].get_legend().get_window_extent().height < figure.bbox.height


def test_dates_and_durations_are_accepted_as_x():
    figure = plot_sum_of_terms("years", "date")
    dates, curve = figure.axes[0].lines[0].get_data()
    np.testing.assert_allclose(curve, (dates - date2num(pd.Timestamp("2020-01-01"))) / 365)
    assert ">2024<" in render_svg(figure)
    panel = plot_sum_of_terms("years", "elapsed").axes[0]
    np.testing.assert_allclose(panel.lines[0].get_ydata(), panel.lines[0].get_xdata() / 365)
    assert panel.get_xlabel() == "elapsed (days)"
    assert ">2024<" in render_svg(cg.plots.observed(DATA, "y", "date", subject="id"))


@pytest.mark.parametrize(
    "convert_time",
    [
        lambda elapsed: elapsed,
        lambda elapsed: pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + elapsed,
        lambda elapsed: (pd.Timestamp("2020-01-01") + elapsed).dt.date,
        lambda elapsed: (pd.Timestamp("2020-01-01") + elapsed).dt.to_period("D"),
        lambda elapsed: (pd.Timestamp("2020-01-01") + elapsed).astype("timestamp[ns][pyarrow]"),
    ],
)
def test_dates_and_durations_order_the_visits(survey, survey_fit, convert_time):
    rows = survey[survey["person"] < survey["person"].unique()[3]].sample(frac=1, random_state=0)
    rows = rows.assign(when=convert_time(pd.to_timedelta(3650 * rows["years"], "D")))
    expected, actual = (
        survey_fit.classify(rows, dynamic=True, time=time, draws=20) for time in ("years", "when")
    )
    pd.testing.assert_frame_equal(actual.probabilities, expected.probabilities)
    figure = cg.plots.dynamic_probabilities(survey_fit, rows, "when", ids=rows["person"][:1])
    assert (np.diff(figure.axes[0].lines[0].get_xdata()) >= 0).all()
    with pytest.raises(ValueError, match="'when' is missing"):
        survey_fit.classify(rows.assign(when=rows["when"].shift()), dynamic=True, time="when")
