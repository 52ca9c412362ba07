"""Posterior predictive checks, their plot, and the test for overdispersion."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import clustglmm_jax as cg
from clustglmm_jax.analysis.overdispersion import SIGNIFICANCE_LEVEL, report_overdispersion
from tests.support import overlap
from tests.support.figures import render_svg
from tests.support.published_models import PUBLISHED_MODELS
from tests.support.reference import load_dataset

MATHTEXT_NAME = r"a$\b$"  # as mathtext, this would fail to render
IDS, TIME = np.indices((300, 6)).reshape(2, -1)
VISITS = pd.DataFrame({"id": IDS, "time": TIME, "trials": np.resize([0, 1, 5, 10, 20], len(IDS))})


def simulate_counts(seed, level=1.5, size=None, trend=0.1 * TIME):
    """Simulate one population: Poisson, or negative binomial with this `size`."""
    rng = np.random.default_rng(seed)
    mean = np.exp(rng.normal(level, 0.5, 300)[IDS] + trend)
    data = VISITS.assign(
        **{MATHTEXT_NAME: rng.poisson(rng.gamma(size, mean / size) if size else mean)}
    )
    return data.assign(
        wave=[f"{MATHTEXT_NAME}{k}" for k in TIME], incomplete=np.where(IDS == 4, np.nan, TIME)
    )


def simulate_binomial(seed, noise_sd=0.0):
    rng = np.random.default_rng(seed)
    probability = special.expit(rng.normal(rng.normal(-1, 0.5, 300)[IDS] + 0.3 * TIME, noise_sd))
    return VISITS.assign(**{MATHTEXT_NAME: rng.binomial(VISITS["trials"], probability)})


def run_short_fit(data, family="poisson", **options):
    model = cg.Model(
        {MATHTEXT_NAME: cg.Outcome(family, cluster="time", **options)},
        subject="id",
        max_clusters=10,
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.fit(data, draws=200, chains=2, progress=False)


@pytest.fixture(scope="module")
def overdispersed_fit():
    return run_short_fit(simulate_counts(0, size=2))


@pytest.fixture(scope="module")
def poisson_fit():
    return run_short_fit(simulate_counts(0))


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def flag_misfits(table):
    return (table["p_value"] < 0.025) | (table["p_value"] > 0.975)


def assert_few_misfits(table):
    assert flag_misfits(table).sum() <= stats.binom.ppf(0.999, len(table), 0.05)


# ---- Predictive checks


@pytest.mark.parametrize(
    ("outcome", "statistics"),
    [
        ("salary", ["mean", "sd"]),
        ("sick_days", ["mean", "sd", "share of 0"]),
        ("outlook", ["share of gloomy", "share of mixed", "share of bright"]),
    ],
)
def test_correct_model_passes_predictive_check(survey, survey_fit, outcome, statistics):
    table = survey_fit.check(outcome, "years", bins=5)
    assert table["statistic"].unique().tolist() == statistics
    assert len(table) == len(statistics) * 3 * 5
    assert table["rows"].sum() == pytest.approx(len(statistics) * survey[outcome].count())
    assert_few_misfits(table)


@pytest.mark.extended
def test_overlapping_clusters_pass_predictive_check():
    fit = overlap.get_fit()
    table = fit.check("y", "time")
    assert_few_misfits(table)
    # Grouped by their most probable cluster, the same data would fall outside the band.
    last = fit.data.query("time == 3").set_index("id")["y"]
    naive = last.groupby(fit.assignments["cluster"]).std().to_numpy()
    assert (naive < table.query("time == 3 and statistic == 'sd'")["lower"]).all()


def test_single_cluster_statistics_equal_sample_statistics(poisson_fit):
    table = poisson_fit.check(MATHTEXT_NAME, "time").pivot(
        index="time", columns="statistic", values="observed"
    )
    groups = poisson_fit.data.groupby("time")[MATHTEXT_NAME]
    np.testing.assert_allclose(table["mean"], groups.mean())
    np.testing.assert_allclose(table["sd"], groups.std(ddof=0))
    np.testing.assert_allclose(table["share of 0"], groups.agg(lambda y: (y == 0).mean()))
    assert poisson_fit.check(MATHTEXT_NAME, "time", bins=2)["time"].unique().tolist() == [1, 4]
    pooled = poisson_fit.check(MATHTEXT_NAME)
    assert "time" not in pooled
    assert pooled["observed"][0] == pytest.approx(poisson_fit.data[MATHTEXT_NAME].mean())
    pd.testing.assert_frame_equal(pooled, poisson_fit.check(MATHTEXT_NAME))


@pytest.mark.extended
def test_check_detects_nonlinearity_and_excess_zeros(overdispersed_fit):
    nonlinear = overlap.VISITS.assign(y=overlap.VISITS["y"] + (overlap.VISITS["time"] == 1))
    table = overlap.MODEL.fit(nonlinear, progress=False).check("y", "time")
    assert (table.query("statistic == 'mean' and time == 1")["p_value"] == 0).all()
    assert (
        overdispersed_fit.check(MATHTEXT_NAME).query("statistic == 'share of 0'")["p_value"].min()
        == 0
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("count",), {}, "outcome must be one of"),
        ((MATHTEXT_NAME, "tme"), {}, "Did you mean 'time'"),
        ((MATHTEXT_NAME, "incomplete"), {}, "'incomplete' is missing or infinite in 6 rows"),
        ((MATHTEXT_NAME, ["time"]), {}, "time takes the name of a column"),
        ((MATHTEXT_NAME, "time"), {"bins": 0}, "bins must be"),
        ((MATHTEXT_NAME, "time"), {"level": 1}, "level must be"),
    ],
)
def test_check_rejects_invalid_arguments(poisson_fit, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        poisson_fit.check(*arguments, **options)


def test_plot_matches_check_table(survey_fit):
    table = survey_fit.check("salary", "years", draws=50, level=0.5)
    figure = cg.plots.predictive_check(survey_fit, "salary", "years", draws=50, level=0.5)
    cells = table.groupby(["statistic", "cluster"], sort=False)
    for panel, (_, rows) in zip(figure.axes, cells, strict=True):
        expected, inside, outside = panel.lines
        np.testing.assert_array_equal(expected.get_xydata(), rows[["time", "expected"]])
        is_inside = rows["observed"].between(rows["lower"], rows["upper"])
        np.testing.assert_array_equal(inside.get_ydata(), rows["observed"][is_inside])
        np.testing.assert_array_equal(outside.get_ydata(), rows["observed"][~is_inside])


def test_plot_accepts_axes_factor_time_and_mathtext_names(poisson_fit):
    figure, panel = plt.subplots()
    assert (
        cg.plots.predictive_check(poisson_fit, MATHTEXT_NAME, "wave", statistics="sd", ax=panel)
        is figure
    )
    svg = render_svg(figure)
    assert f"{MATHTEXT_NAME}: sd" in svg
    assert f"{MATHTEXT_NAME}5" in svg
    with pytest.raises(ValueError, match="statistics must be one of"):
        cg.plots.predictive_check(poisson_fit, MATHTEXT_NAME, "time", statistics="median")


# ---- Overdispersion


@pytest.mark.extended
def test_overdispersion_is_detected_despite_spurious_clusters(overdispersed_fit):
    assert overdispersed_fit.n_clusters > 1
    (message,) = report_overdispersion(overdispersed_fit.identified)
    assert repr(MATHTEXT_NAME) in message
    assert "negative_binomial" in message
    assert overdispersed_fit.overdispersion().loc[MATHTEXT_NAME, "variance_ratio"] > 2


@pytest.mark.parametrize(("level", "size"), [(-1.0, 1), (1.5, 20), (6.0, 500)])
@pytest.mark.extended
def test_mild_overdispersion_is_detected_in_small_and_large_counts(level, size):
    assert run_short_fit(simulate_counts(0, level, size)).overdispersion()["overdispersed"].item()


@pytest.mark.extended
def test_misspecified_mean_neither_triggers_nor_masks_overdispersion():
    misspecified_fit, misspecified_overdispersed_fit = (
        run_short_fit(simulate_counts(0, size=x, trend=0.7 * (TIME % 2))) for x in (None, 10)
    )
    assert flag_misfits(misspecified_fit.check(MATHTEXT_NAME, "time")).mean() > 0.5
    assert report_overdispersion(misspecified_fit.identified) == []
    assert len(report_overdispersion(misspecified_overdispersed_fit.identified)) == 1


def test_poisson_data_are_not_flagged(poisson_fit, survey_fit):
    for fit in (poisson_fit, survey_fit):
        row = fit.overdispersion().iloc[0]
        assert row["variance_ratio"] == pytest.approx(1, abs=3.5 * np.sqrt(2 / row["rows"]))
        assert report_overdispersion(fit.identified) == []
    assert overlap.get_fit().overdispersion().empty
    assert report_overdispersion(overlap.get_fit().identified) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["psurvey", "mixed_type"])
def test_published_poisson_data_are_not_flagged(name):
    model, file = PUBLISHED_MODELS[name]
    assert (
        not model.fit(load_dataset(file), progress=False).overdispersion()["overdispersed"].item()
    )


@pytest.mark.slow
def test_binomial_outcome_is_flagged_only_if_overdispersed():
    binomial_fit, noisy_fit = (
        run_short_fit(simulate_binomial(0, x), "binomial", trials="trials") for x in (0, 0.5)
    )
    assert_few_misfits(binomial_fit.check(MATHTEXT_NAME, "time"))
    assert report_overdispersion(binomial_fit.identified) == []
    assert "empirical logit" in report_overdispersion(noisy_fit.identified)[0]


@pytest.mark.slow
def test_false_positive_rate_is_at_most_nominal():
    fits = (run_short_fit(simulate_counts(seed, [-3, -1, 1.5, 6][seed % 4])) for seed in range(60))
    table = pd.concat([fit.overdispersion() for fit in fits])
    for level in (SIGNIFICANCE_LEVEL, 0.05):
        assert (table["p_value"] < level).sum() <= stats.binom.ppf(0.99, len(table), level)
