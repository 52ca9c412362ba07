"""Imputations of missing outcomes."""

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from tests.support.known import (
    MODEL,
    TRUTH,
    assert_uniform,
    build_all_families_case,
    build_fit_at_parameters,
    compute_randomized_ranks,
)
from tests.support.oracle import simulate_visits

GAUSSIAN_PARAMS = {
    "weights": [0.5, 0.5],
    "beta_y": [[-1], [1]],
    "sigma_y": [1, 1],
    "random_cov": [[1]],
}


@pytest.mark.extended
def test_every_family_is_calibrated_and_uses_the_other_values():
    complete, _, fit = build_all_families_case()
    draws = fit.impute(as_draws=True, draws=60)
    for name in MODEL.outcomes:
        outcome_draws = draws.xs(name, level="outcome")
        assert list(outcome_draws.index) == list(complete.index[3::4])
        assert_uniform(
            compute_randomized_ranks(outcome_draws, complete.loc[outcome_draws.index, name])
        )
    # Draws that ignored the subject would be calibrated too.
    last_visits = complete.iloc[3::4]
    for name in ("normal", "count", "spread", "successes"):
        population_mean = fit.predict(last_visits, name, by_cluster=False, draws=1)[
            "estimate"
        ].to_numpy()
        imputed_mean = draws.xs(name, level="outcome").mean(axis=1)
        assert np.mean((imputed_mean - last_visits[name]) ** 2) < np.mean(
            (population_mean - last_visits[name]) ** 2
        )
    # A subject's own variance shows in its residuals, and so in the spread of its imputations.
    observed_sd = fit.data.groupby("id")["jumpy"].std()
    assert np.corrcoef(observed_sd, draws.xs("jumpy", level="outcome").std(axis=1))[0, 1] > 0.3


@pytest.mark.slow
def test_sampled_fit_of_every_family_covers_held_out_values():
    complete, _, known_fit = build_all_families_case()
    with pytest.warns(cg.ConvergenceWarning):
        fit = MODEL.fit(known_fit.data, draws=150, chains=2, progress=False)
    draws = fit.impute(as_draws=True)
    values = []
    for k, name in enumerate(MODEL.outcomes):
        outcome_draws = draws.xs(name, level="outcome")
        values.append(
            compute_randomized_ranks(outcome_draws, complete.loc[outcome_draws.index, name], seed=k)
        )
        assert_uniform(values[-1])
    assert 0.93 <= np.mean(abs(np.concatenate(values) - 0.5) < 0.475) <= 0.97
    assert np.isfinite(fit.log_likelihood(thin=50, precise=False)).all()
    assert fit.n_clusters == len(TRUTH["weights"])


@pytest.mark.slow
def test_survey_intervals_cover_held_out_values(survey_model):
    complete = cg.datasets.survey(1000, missing=0)
    fit = survey_model.fit(cg.datasets.survey(1000, missing=0.3), progress=False)
    table = fit.impute(draws=400).query("outcome == 'salary'").set_index("row")
    is_covered = complete.loc[table.index, "salary"].between(table["lower"], table["upper"])
    assert 0.93 <= is_covered.mean() <= 0.97


def test_table_lists_each_missing_value_once_in_row_order(survey, survey_fit):
    table = survey_fit.impute(draws=50)
    is_missing = survey[["salary", "sick_days", "outlook"]].isna().stack()
    assert list(zip(table["row"], table["outcome"], strict=True)) == list(
        is_missing.index[is_missing]
    )
    assert set(table.query("outcome == 'outlook'")["estimate"]) == {"gloomy", "mixed", "bright"}
    draws = survey_fit.impute(draws=50, as_draws=True).xs("salary", level="outcome")
    salaries = table.query("outcome == 'salary'")["estimate"].astype(float)
    np.testing.assert_allclose(salaries, draws.astype(float).mean(axis=1))
    assert not table.equals(survey_fit.impute(draws=50, seed=1))


def test_by_cluster_matches_conditional_means():
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=2)
    data = pd.DataFrame({"id": [7, 7, 7, 7, 8, 9], "y": [0, 1, None, 2, 5, None]}, list("aabbcc"))
    table = build_fit_at_parameters(model, data, GAUSSIAN_PARAMS).impute(
        by_cluster=True, draws=20_000
    )
    assert table[["row", "cluster"]].to_numpy().tolist() == [["b", 1], ["b", 2], ["c", 1], ["c", 2]]
    assert list(table["position"]) == [2, 2, 5, 5]
    np.testing.assert_allclose(table["estimate"], [0.5, 1, -1, 1], atol=4.5 * np.sqrt(2 / 20_000))


def test_complete_data_gives_an_empty_table():
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=2)
    table = build_fit_at_parameters(
        model, simulate_visits(3, 2).assign(y=range(6)), GAUSSIAN_PARAMS
    ).impute()
    assert table.empty
    assert list(table.columns) == ["row", "outcome", "estimate", "lower", "upper"]


def test_missing_outcome_with_missing_covariate_warns():
    model = cg.Model({"y": cg.Outcome("gaussian", fixed="x")}, subject="id", clusters=2)
    data = pd.DataFrame(
        {
            "id": [1, 1, 1, 2, 2, 2],
            "x": [0, 1, None, 0, 2, np.inf],
            "y": [0, 1, None, 3, None, None],
        }
    )
    with pytest.warns(
        UserWarning, match=r"'y' is not imputed in 2 rows \(the first has index 2\)"
    ) as caught:
        table = build_fit_at_parameters(model, data, GAUSSIAN_PARAMS | {"fixed_y": [1]}).impute()
    assert list(table["row"]) == [4]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("x", ["x", "scale(log(x))"])
def test_spline_range_includes_rows_with_missing_outcomes(x):
    outcome = cg.Outcome("gaussian", cluster="0", fixed=f"0 + bs({x}, degree=1)", random="0")
    model = cg.Model({"y": outcome}, subject="id", clusters=1)
    data = pd.DataFrame({"id": [1, 1, 2, 2, 2], "x": [1, 2, 3, 4, 9], "y": [None, 0, 1, 2, None]})
    fit = build_fit_at_parameters(
        model, data, {"weights": [1], "fixed_y": [100], "sigma_y": [1e-6]}
    )
    np.testing.assert_allclose(fit.impute(draws=5)["estimate"], [0, 100], atol=1e-4)
