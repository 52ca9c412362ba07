"""Cluster probabilities with the random effects integrated out."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import clustglmm_jax as cg
from tests.support.known import build_all_families_case, build_fit_at_parameters
from tests.support.reference import load_dataset

OUTCOMES = ["salary", "sick_days", "outlook"]
FIXED_RULE = {"nodes": 3, "draws": 20}  # the values then do not depend on the other subjects


@pytest.fixture(scope="module")
def classification(survey_fit):
    return survey_fit.classify()


def test_integrated_probabilities_match_sampled_frequencies(survey_fit, classification):
    # Sampled frequencies have a standard error of at most 0.5 / √400, as the ESS is at least 400.
    assert abs(classification.probabilities - survey_fit.probabilities).max().max() < 4 * 0.025
    is_equal = classification.assignments["cluster"] == survey_fit.assignments["cluster"]
    assert is_equal.mean() >= 0.98


@pytest.mark.slow
def test_psurvey_classification_matches_sampled_assignments():
    outcomes = {
        "income": cg.Outcome("gaussian", cluster="age + I(age**2)"),
        "ntrips": cg.Outcome("poisson", cluster="age"),
        "satisfaction": cg.Outcome("ordinal", cluster="age"),
    }
    fit = cg.Model(outcomes, subject="i").fit(load_dataset("psurvey"), progress=False)
    assert (fit.classify().assignments["cluster"] == fit.assignments["cluster"]).mean() >= 0.98


def test_tables_summarize_the_draws(classification):
    draws = classification.draws
    assert draws.sizes == {"draw": 400, "subject": 400, "cluster": 3}
    np.testing.assert_allclose(draws.sum("cluster"), 1)
    np.testing.assert_allclose(draws.mean("draw"), classification.probabilities)
    row = classification.intervals(0.8).loc[(7, 2)]
    expected = np.quantile(draws.sel(subject=7, cluster=2), [0.1, 0.9])
    np.testing.assert_allclose(row[["lower", "upper"]], expected)
    np.testing.assert_allclose(
        classification.subject_deviance.sum("subject"), classification.deviance
    )
    assert "400 draws" in repr(classification)


def test_deviance_matches_log_likelihood_of_identified_draw(survey, survey_model, survey_fit):
    posterior = survey_fit.posterior
    chain, draw = divmod(posterior["weights"][..., 0].size // 2, posterior.sizes["draw"])
    params = dict(posterior.isel(chain=chain, draw=draw))
    expected = survey_model.log_likelihood(survey, params, nodes=3, design=survey_fit.design)
    deviance = survey_fit.classify(nodes=3, draws=1).subject_deviance[0]
    np.testing.assert_allclose(deviance, -2 * expected, atol=1e-7)


def test_fitted_and_new_subjects_get_equal_probabilities(survey, survey_fit, classification):
    new = survey[survey["person"] <= 10].assign(person=lambda rows: rows["person"] + 1000)
    actual = survey_fit.classify(new).probabilities
    assert list(actual.index) == list(range(1001, 1011))
    np.testing.assert_allclose(actual, classification.probabilities.iloc[:10], atol=1e-4)


def test_probabilities_do_not_depend_on_subject_id(survey, survey_fit):
    rows = survey[survey["person"] == 1].head(2)
    known, new = (survey_fit.classify(rows.assign(person=k), **FIXED_RULE) for k in (1, 999))
    np.testing.assert_allclose(known.probabilities, new.probabilities)


def test_visit_count_causes_no_recompilation(survey, survey_fit, caplog):
    survey_fit.classify(survey.head(1))
    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(0)
        record_count = len(caplog.records)
        for count in (2, 9, 40, 300):
            survey_fit.classify(survey.head(count).assign(person=1), draws=20)
    assert 0 < record_count == len(caplog.records)


def test_dynamic_rows_use_time_ordered_histories(survey, survey_fit):
    data = survey[survey["person"] <= 3].drop_duplicates(["person", "years"])
    data = data.sample(frac=1, random_state=0)
    dynamic = survey_fit.classify(data, dynamic=True, time="years", **FIXED_RULE)
    assert list(dynamic.probabilities.index.get_level_values("person")) == list(data["person"])
    for k, (_, row) in enumerate(data.iterrows()):
        history = data[(data["person"] == row["person"]) & (data["years"] <= row["years"])]
        expected = survey_fit.classify(history, **FIXED_RULE).probabilities.iloc[0]
        np.testing.assert_allclose(dynamic.probabilities.iloc[k], expected, atol=1e-9)
        assert dynamic.probabilities.index[k][1] == len(history)
    np.testing.assert_allclose(dynamic.deviance, survey_fit.classify(data, **FIXED_RULE).deviance)
    assert len(dynamic.intervals()) == 3 * len(data) == dynamic.draws[0].size


def test_probabilities_equal_weights_before_any_outcome(survey, survey_fit):
    rows = survey.head(2).copy()
    rows.loc[0, OUTCOMES] = None
    draw_count = survey_fit.posterior["weights"][..., 0].size
    weights = survey_fit.posterior["weights"].mean(("chain", "draw"))
    for actual in (
        survey_fit.classify(rows, dynamic=True, draws=draw_count),
        survey_fit.classify(rows.head(1), draws=draw_count),
    ):
        np.testing.assert_allclose(actual.probabilities.iloc[0], weights)
        assert list(actual.assignments["observed"]) == [False, True][: len(actual.assignments)]


def test_long_history_between_two_clusters_matches_closed_form():
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=2)
    params = {"weights": [0.5, 0.5], "beta_y": [[-1], [1]], "sigma_y": [1, 1], "random_cov": [[1]]}
    data = pd.DataFrame({"id": np.repeat([1, 2], 50), "y": [-1, 1] * 25 + [0, 2] * 25})
    odds = np.exp(2 / (1 + 1 / 50))  # from the normal density of the subject's mean
    actual = build_fit_at_parameters(model, data, params).classify(draws=1).probabilities[2]
    np.testing.assert_allclose(actual, [0.5, odds / (1 + odds)])


@pytest.mark.extended
def test_probabilities_are_calibrated_with_every_family():
    _, labels, fit = build_all_families_case()
    p, is_first = fit.classify(draws=4).probabilities[1].to_numpy(), labels == 1
    # The scores of a logistic regression of the labels on the log odds, at intercept 0 and slope 1.
    for x in (1, np.log(p / (1 - p))):
        z = np.sum(x * (is_first - p)) / np.sqrt(np.sum(x**2 * p * (1 - p)))
        assert abs(z) < stats.norm.isf(5e-5)


def test_invalid_arguments_raise(survey, survey_fit):
    for options, message in [
        ({"nodes": 0}, "nodes must be an integer"),
        ({"nodes": 5000}, "25,000,000 points"),
        ({"draws": 0}, "draws must be an integer"),
        ({"time": "years"}, "dynamic=True"),
        ({"dynamic": True, "time": "year"}, "Did you mean 'years'"),
    ]:
        with pytest.raises(ValueError, match=message):
            survey_fit.classify(survey.head(), **options)
    with pytest.raises(ValueError, match="Pass fewer subjects or visits"):
        survey_fit.classify(pd.concat([survey] * 2).assign(person=1), dynamic=True)
    with pytest.raises(ValueError, match=r"data\['salary'\] = None"):
        survey_fit.classify(survey.drop(columns="salary"))


@pytest.mark.parametrize("dynamic", [False, True])
def test_non_finite_log_likelihood_error_names_the_subject(survey, survey_fit, dynamic):
    rows = survey.head(3).assign(person="Z", salary=1e200)
    with pytest.raises(ValueError, match="subject 'Z' is not finite in any of the 3 clusters"):
        survey_fit.classify(rows, dynamic=dynamic, draws=5)
