"""Predictions, against closed forms and against data from the SciPy model."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import clustglmm_jax as cg
from tests.plots.conftest import close_figures  # noqa: F401
from tests.support.known import (
    MODEL,
    TRUTH,
    assert_uniform,
    assign_labels,
    build_all_families_case,
    build_fit_at_parameters,
    compute_randomized_ranks,
    simulate_from_oracle,
)
from tests.support.oracle import simulate_visits

SINGLE_ROW = pd.DataFrame({"id": [0], "x": 0.7, "w": -1.0, "exposure": 0.4, "trials": 7})
GRID = pd.DataFrame({"years": [0.0, 5.0, 11.0], "city": [0, 1, 1]}, index=list("abc"))


@pytest.fixture(scope="module")
def known_fit():
    return build_all_families_case()[2]


def test_the_mean_averages_over_effects_and_the_typical_value_does_not():
    model = cg.Model({"y": cg.Outcome("bernoulli")}, subject="id", clusters=1)
    params = {"weights": [1], "beta_y": [[-3]], "random_cov": [[4]]}
    fit = build_fit_at_parameters(model, simulate_visits(4, 2).assign(y=[0, 1] * 4), params)
    mean, typical, link = (
        fit.predict(SINGLE_ROW, "y", kind=kind)["estimate"].item()
        for kind in ("mean", "typical", "link")
    )
    assert (round(100 * mean, 1), round(100 * typical, 1)) == (13.0, 4.7)
    assert mean == pytest.approx(stats.norm(-3, 2).expect(special.expit), abs=1e-6)
    assert link == pytest.approx(-3)


@pytest.mark.parametrize("cluster", [1, 2, None])
def test_means_and_observations_of_every_family_match_the_oracle(known_fit, cluster):
    samples, _ = simulate_from_oracle(SINGLE_ROW, 40_000, cluster)
    for name, outcome in MODEL.outcomes.items():
        options, y = {"by_cluster": cluster is not None}, samples[name]
        mean = known_fit.predict(SINGLE_ROW, name, draws=1, **options)
        draws = known_fit.predict(
            SINGLE_ROW, name, kind="observation", as_draws=True, draws=4000, **options
        )
        if cluster:
            mean, draws = mean[mean["cluster"] == cluster], draws.xs(cluster, level="cluster")
        values = y == list(outcome.levels) if outcome.levels else y
        error = values.std(0) / np.sqrt(len(y))
        assert (abs(mean["estimate"] - values.mean(0)) < 4.5 * error).all(), name
        test = stats.ks_2samp(draws.iloc[0].astype(float), y[:, 0], method="asymp")
        assert test.pvalue > 1e-5, name


def test_count_estimates_are_medians_under_a_long_tailed_random_sd(monkeypatch):
    model = cg.Model({"y": cg.Outcome("poisson")}, subject="id", clusters=1)
    data = simulate_visits(4, 2).assign(y=[0, 1, 5, 2, 0, 0, 3, 1])
    fit = build_fit_at_parameters(
        model, data, {"weights": [1], "beta_y": [[0]], "random_cov": [[1]]}
    )
    draws = fit.identified.subsample_draws(1001)
    variances = np.append(np.linspace(1, 3, 1000), 36)
    draws = draws._replace(random_precision=1 / variances.reshape(-1, 1, 1, 1))
    monkeypatch.setattr(
        type(fit.identified), fit.identified.subsample_draws.__name__, lambda *_: draws
    )
    expected = np.exp(np.median(variances) / 2)
    assert fit.predict(SINGLE_ROW, "y")["estimate"].item() == pytest.approx(expected)
    figure = cg.plots.trajectories(assign_labels(fit, np.ones(4, int)), x="x")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), expected)
    # A count whose log rate is symmetric about 0 has P(y ≤ 0) < 0.45 and P(y ≤ 1) > 0.6.
    assert fit.predict(SINGLE_ROW, "y", kind="observation")["estimate"].item() == 1


def test_links_and_typical_values_of_every_family(known_fit):
    x, w, exposure, trials = SINGLE_ROW.iloc[0, 1:]
    grade, kind = x - 0.5 * w, np.array([x, -1])
    expected = {
        "normal": (10 + x + 0.5 * w, lambda eta: eta),
        "jumpy": (-20 + 2 * x, lambda eta: eta),
        "count": (1 + 0.3 * x + exposure, np.exp),
        "spread": (2 + 0.5 * x + exposure, np.exp),
        "binary": (-1 + 0.5 * w, special.expit),
        "successes": (0.5, lambda eta: trials * special.expit(eta)),
        "grade": (grade, lambda eta: np.diff([0, *special.expit(np.r_[-1, 0, 1.5] - eta), 1])),
        "kind": (kind, lambda eta: special.softmax([0, *eta])),
    }
    for name, (eta, inverse) in expected.items():
        link, typical = (
            known_fit.predict(SINGLE_ROW, name, kind=kind, draws=1).query("cluster == 1")
            for kind in ("link", "typical")
        )
        np.testing.assert_allclose(link["estimate"], eta, err_msg=name)
        np.testing.assert_allclose(typical["estimate"], inverse(eta), err_msg=name)
    assert list(link["level"]) == [1, 2]
    assert list(typical["level"]) == [0, 1, 2]


def test_part_argument_excludes_other_terms_and_offset(known_fit):
    def predict_link(name, part):
        return known_fit.predict(SINGLE_ROW, name, kind="link", part=part, draws=1)["estimate"]

    np.testing.assert_allclose(predict_link("normal", "fixed"), -0.5)
    np.testing.assert_allclose(predict_link("normal", "cluster"), [10.7, 10.3])
    np.testing.assert_allclose(
        predict_link("count", "cluster"), np.dot(TRUTH["beta_count"], [1, 0.7])
    )


def test_a_known_subject_has_the_normal_posterior_predictive():
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=2)
    params = {"weights": [0.5, 0.5], "beta_y": [[-1], [1]], "sigma_y": [1, 1], "random_cov": [[1]]}
    given = pd.DataFrame({"id": ["b", "a", "a", "a", "c"], "y": [-5, 0, 1, 2, None]})
    fit, count = build_fit_at_parameters(model, given, params), 20_000
    options = {"given": given, "as_draws": True, "draws": count}
    draws = fit.predict(given[["id"]].iloc[[1, 4]], "y", kind="link", by_cluster=True, **options)
    normal_parameters = [
        (0.5, 0.5),
        (1, 0.5),
        (-1, 1),
        (1, 1),
    ]  # c has no value yet, and keeps the prior
    for (_, row), mean_and_sd in zip(draws.iterrows(), normal_parameters, strict=True):
        assert stats.kstest(row, stats.norm(*mean_and_sd).cdf).pvalue > 1e-4
    mixed = fit.predict(given.iloc[[1]], "y", kind="observation", **options).iloc[0]
    second_probability, sd = special.expit(2 / (1 + 1 / 3)), np.sqrt(1.25)

    def compute_cdf(y):
        return (1 - second_probability) * stats.norm.cdf(
            y, 0.5, sd
        ) + second_probability * stats.norm.cdf(y, 1, sd)

    assert stats.kstest(mixed, compute_cdf).pvalue > 1e-4
    with pytest.raises(ValueError, match="subjects 'z' have no rows in given="):
        fit.predict(pd.DataFrame({"id": ["z"]}), "y", given=given)


def test_intervals_summarize_the_coefficient_posterior(survey_fit):
    posterior = survey_fit.posterior.stack(sample=("chain", "draw"))
    eta = posterior["beta_sick_days"].sel(cluster=2).T.to_numpy() @ [1, 5]
    options = {"kind": "typical", "draws": len(eta), "level": 0.8}
    table = survey_fit.predict(GRID, "sick_days", **options)
    assert list(table.columns) == ["row", "cluster", "estimate", "lower", "upper"]
    assert list(table["row"]) == list("aaabbbccc")
    row = table.set_index(["row", "cluster"]).loc[("b", 2)]
    np.testing.assert_allclose(row, np.quantile(np.exp(eta), [0.5, 0.1, 0.9]))
    plug_in_row = survey_fit.predict(GRID, "sick_days", plug_in=True, **options).iloc[4]
    np.testing.assert_allclose(plug_in_row[2:].astype(float), np.exp(eta.mean()))


def test_the_highest_density_interval_is_the_shortest(known_fit):
    options = {"kind": "observation", "by_cluster": False, "level": 0.9}
    draws = known_fit.predict(SINGLE_ROW, "spread", as_draws=True, **options).iloc[0]
    equal_tailed, hdi = (
        known_fit.predict(SINGLE_ROW, "spread", interval=interval, **options).iloc[0]
        for interval in ("equal-tailed", "hdi")
    )
    assert draws.between(hdi["lower"], hdi["upper"]).mean() >= 0.9
    assert hdi["upper"] - hdi["lower"] < equal_tailed["upper"] - equal_tailed["lower"]


def test_categories_keep_their_labels(survey_fit):
    probabilities = survey_fit.predict(GRID, "outlook")
    assert list(probabilities["level"][:3]) == ["gloomy", "mixed", "bright"]
    np.testing.assert_allclose(probabilities.groupby(["row", "cluster"])["estimate"].sum(), 1)
    late = survey_fit.predict(GRID.tail(1), "outlook", kind="observation")
    assert list(late["estimate"]) == ["mixed", "bright", "gloomy"]


@pytest.mark.slow
def test_intervals_of_a_sampled_fit_cover_new_visits(survey_fit):
    data = cg.datasets.survey(3000, missing=0, seed=1)
    last_visits = data.drop_duplicates("person", keep="last")
    for given in (None, data.drop(last_visits.index)):
        options = {"kind": "observation", "given": given, "by_cluster": False, "draws": 400}
        table = survey_fit.predict(last_visits, "salary", **options)
        is_covered = (
            last_visits["salary"].reset_index(drop=True).between(table["lower"], table["upper"])
        )
        assert 0.93 <= is_covered.mean() <= 0.97


@pytest.mark.slow
def test_predictions_for_known_subjects_are_calibrated(known_fit):
    last_visits = build_all_families_case()[0].iloc[3::4]
    for name in ("spread", "successes", "jumpy"):
        options = {"kind": "observation", "as_draws": True, "draws": 100}
        assert_uniform(
            compute_randomized_ranks(
                known_fit.predict(last_visits, name, given=known_fit.data, **options),
                last_visits[name],
            )
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "pay"}, "outcome must be one of"),
        ({"kind": "response"}, "kind must be one of"),
        ({"interval": "hpd"}, "interval must be one of"),
        ({"part": "random"}, "part must be one of"),
        ({"level": 95}, "between 0 and 1"),
        ({"seed": -1}, "seed must be"),
        ({"data": GRID.head(0)}, "no rows"),
        ({"data": GRID * np.nan}, "'years' is missing"),
        ({"data": GRID.to_dict()}, "must be a pandas DataFrame"),
        (
            {"data": GRID.assign(years=[0, 1e4, 0]), "outcome": "sick_days"},
            "'sick_days' is too large.*index 'b'",
        ),
        (
            {"data": GRID.assign(years=[0, 500, 0]), "outcome": "sick_days", "kind": "observation"},
            "'sick_days' is too large.*index 'b'",
        ),
    ],
)
def test_invalid_arguments_raise(survey_fit, options, message):
    with pytest.raises(ValueError, match=message):
        survey_fit.predict(**{"data": GRID, "outcome": "salary"} | options)
