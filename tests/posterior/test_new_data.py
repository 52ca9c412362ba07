"""Unusual and invalid new data, through every method of a mixture that accepts data."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import clustglmm_jax as cg
from tests.support.known import build_fit_at_parameters, get_raw_draw

OUTCOMES = ["salary", "sick_days", "outlook"]
FEW_DRAWS = {"draws": 8}


def simulate_rows(fit, data):
    rows, labels = fit.model.simulate(data, get_raw_draw(fit), design=fit.design)
    return rows[OUTCOMES].dropna(how="all").astype(object), labels


METHODS = {
    "classify": lambda fit, data: fit.classify(data, nodes=3, **FEW_DRAWS).probabilities,
    "dynamic": lambda fit, data: (
        fit.classify(data, dynamic=True, nodes=3, **FEW_DRAWS).probabilities
    ),
    "log_likelihood": lambda fit, data: fit.log_likelihood(data, nodes=3, thin=500)[
        0
    ].T.to_pandas(),
    "model.log_likelihood": lambda fit, data: fit.model.log_likelihood(
        data, get_raw_draw(fit), nodes=3, design=fit.design
    ),
    "given": lambda fit, data: fit.predict(data, "salary", given=data, **FEW_DRAWS)["estimate"],
    "predict": lambda fit, data: fit.predict(data, "salary", **FEW_DRAWS)["estimate"],
    "simulate": lambda fit, data: simulate_rows(fit, data)[0]["salary"].astype(float),
}
SUBJECT_METHODS = ["classify", "log_likelihood", "model.log_likelihood"]
OUTCOME_READING_METHODS = [*SUBJECT_METHODS, "dynamic", "given"]


@pytest.fixture(scope="module")
def new_data(survey):
    return survey[survey["person"] <= 4].dropna().reset_index(drop=True)


def replace_value(data, column, value):
    changed = data.astype({column: object})
    changed.loc[5, column] = value
    return changed


EQUIVALENT_FRAMES = {
    "duplicated index": lambda data: data.set_axis([0] * len(data)),
    "nested index": lambda data: data.set_index(["person", "years"], drop=False),
    "blank line": lambda data: data.reindex([*data.index[:3], -1, *data.index[3:]]),
    "nullable": lambda data: data.astype({"outlook": "string"}).convert_dtypes(),
    "arrow": lambda data: data.astype({"outlook": str}).convert_dtypes(dtype_backend="pyarrow"),
    "boolean": lambda data: data.astype({"city": bool}),
    "categorical ids": lambda data: data.assign(person=pd.Categorical(data["person"], range(9))),
    "other order of levels": lambda data: data.assign(
        outlook=data["outlook"].cat.reorder_categories(["mixed", "bright", "gloomy"])
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_equivalent_frames_give_equal_results(survey_fit, new_data, method):
    expected = METHODS[method](survey_fit, new_data)
    for case, change in EQUIVALENT_FRAMES.items():
        data = change(new_data)
        before = data.copy()
        np.testing.assert_allclose(METHODS[method](survey_fit, data), expected, err_msg=case)
        pd.testing.assert_frame_equal(data, before)
    assert not jax.config.jax_enable_x64
    table = pa.Table.from_pandas(new_data).replace_schema_metadata()
    np.testing.assert_allclose(METHODS[method](survey_fit, table), expected)


@pytest.mark.parametrize("method", [*OUTCOME_READING_METHODS, "simulate"])
def test_id_in_two_spellings_raises(survey_fit, new_data, method):
    with pytest.raises(ValueError, match="case, spaces or type"):
        METHODS[method](survey_fit, replace_value(new_data, "person", str(new_data["person"][5])))


def test_id_in_another_spelling_than_in_given_raises(survey_fit, new_data):
    with pytest.raises(ValueError, match="'1' here but 1 among"):
        survey_fit.predict(new_data.astype({"person": str}), "salary", given=new_data)


@pytest.mark.parametrize("method", SUBJECT_METHODS)
@pytest.mark.parametrize("ids", [["7", "007", "a", "é"], [2**53 + k for k in (3, 2, 1, 0)]])
def test_results_follow_the_ids_in_any_order(survey_fit, new_data, method, ids):
    renamed = new_data.assign(person=new_data["person"].map(dict(enumerate(ids, 1))))
    actual = METHODS[method](survey_fit, renamed.sample(frac=1, random_state=0))
    np.testing.assert_allclose(actual.loc[ids], METHODS[method](survey_fit, new_data), atol=1e-9)


def test_rows_keep_their_order_and_labels(survey_fit, new_data):
    shuffled = new_data.sample(frac=1, random_state=0)
    tables = [survey_fit.predict(data, "salary", by_cluster=False) for data in (new_data, shuffled)]
    assert list(tables[1]["row"]) == list(shuffled.index)
    pd.testing.assert_frame_equal(tables[1].sort_values("row", ignore_index=True), tables[0])
    rows, labels = simulate_rows(survey_fit, shuffled.assign(person=shuffled["person"].astype(str)))
    assert list(rows.index) == list(shuffled.index)
    assert list(labels.index) == ["1", "2", "3", "4"]


@pytest.mark.parametrize("method", SUBJECT_METHODS)
def test_rows_without_outcomes_are_ignored_and_need_no_covariates(survey_fit, new_data, method):
    actual = METHODS[method](survey_fit, pd.concat([new_data, pd.DataFrame({"person": [1, 99]})]))
    np.testing.assert_allclose(actual.iloc[:4], METHODS[method](survey_fit, new_data))
    assert method == "classify" or (actual.loc[99] == 0).all()


@pytest.mark.parametrize("method", OUTCOME_READING_METHODS)
def test_one_row_with_one_outcome_and_one_level(survey_fit, new_data, method):
    row = new_data.head(1).assign(salary=None, sick_days=np.nan)
    gloomy, bright = (
        METHODS[method](survey_fit, row.assign(outlook=x)) for x in ("gloomy", "bright")
    )
    assert np.isfinite(gloomy.to_numpy()).all()
    assert not np.allclose(gloomy, bright)


INVALID_VALUES = [
    ("years", None, "'years' is missing or infinite in 1 row \\(index 5\\)"),
    ("years", np.inf, "'years' is missing or infinite in 1 row \\(index 5\\)"),
    ("years", "1,5", "'years' holds text, such as '1,5'"),
    ("person", None, "'person' is missing in 1 row \\(index 5\\)"),
    ("salary", "n/a", "'salary' holds text, such as 'n/a'"),
    ("salary", np.inf, "'salary' is inf in 1 row \\(index 5\\)"),
    ("sick_days", -1, "negative or fractional in 1 row \\(index 5\\)"),
    ("sick_days", 0.5, "negative or fractional in 1 row \\(index 5\\)"),
    ("outlook", "Mixed ", "'Mixed ' in 1 row \\(index 5\\).*'mixed'"),
]


@pytest.mark.parametrize("method", METHODS)
def test_invalid_value_errors_name_the_row(survey_fit, new_data, method):
    for column, value, message in INVALID_VALUES:
        if column in OUTCOMES and method not in OUTCOME_READING_METHODS:
            continue
        if (column, method) != ("person", "predict"):
            with pytest.raises(ValueError, match=message):
                METHODS[method](survey_fit, replace_value(new_data, column, value))
    with pytest.raises(ValueError, match="'years' holds dates"):
        METHODS[method](survey_fit, new_data.assign(years=pd.Timestamp("2020-01-01")))
    with pytest.raises(ValueError, match="'city' is not a column"):
        METHODS[method](survey_fit, new_data.drop(columns="city"))


NAME = "é.y/$ <"


@pytest.fixture(scope="module")
def spline_fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "visit": np.arange(30).repeat(2),
            "my age": np.linspace(60, 90, 60),
            "site": rng.choice(["a", "b", "c"], 60),
            "dose": rng.choice([1, 2], 60),
            NAME: rng.normal(size=60),
        }
    )
    outcome = cg.Outcome(
        "gaussian", cluster="bs(`my age`, df=4)", fixed="site + C(dose)", random="poly(`my age`, 1)"
    )
    params = {
        "weights": [0.5, 0.5],
        f"beta_{NAME}": rng.normal(size=(2, 5)),
        f"fixed_{NAME}": [10, 20, 100],
        f"sigma_{NAME}": [1, 1],
        "random_cov": np.eye(2),
    }
    return build_fit_at_parameters(
        cg.Model({NAME: outcome}, subject="visit", clusters=2), data, params
    )


def test_new_data_uses_fitted_knots_and_levels(spline_fit):
    data, row = spline_fit.data, spline_fit.data.iloc[[20]]
    full_estimates = (
        spline_fit.predict(data, NAME, **FEW_DRAWS).query("row == 20")["estimate"].to_numpy()
    )
    np.testing.assert_allclose(
        spline_fit.predict(row, NAME, **FEW_DRAWS)["estimate"], full_estimates
    )
    low, high = (
        spline_fit.predict(row.assign(site=site, dose=dose), NAME, **FEW_DRAWS)["estimate"]
        for site, dose in (("a", 1), ("c", 2.0))
    )
    np.testing.assert_allclose(high - low, 120)
    single_subject = spline_fit.classify(data[data["visit"] == 10], dynamic=True, **FEW_DRAWS)
    expected = spline_fit.classify(**FEW_DRAWS).probabilities.loc[10]
    np.testing.assert_allclose(single_subject.intervals()["estimate"].iloc[2:], expected)
    assert single_subject.probabilities.reset_index().shape == (2, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"my age": 95}, "95.0 is outside the range of the spline's knots"),
        ({"site": "d"}, "'site' is 'd'.*not among its levels"),
        ({"site": 1}, "'site' is 1.*not among its levels"),
        ({"dose": 3}, "'dose' is 3.*not among its levels"),
    ],
)
def test_values_outside_the_fitted_design_raise(spline_fit, change, message):
    data = spline_fit.data.head(2).assign(**change)
    with pytest.raises(ValueError, match=message):
        spline_fit.predict(data, NAME)
    with pytest.raises(ValueError, match=message):
        spline_fit.classify(data)


def test_results_are_invariant_to_large_shifts():
    outcomes = {
        "y": cg.Outcome("gaussian", cluster="year"),
        "n": cg.Outcome("poisson", cluster="year"),
    }
    model = cg.Model(outcomes, subject="id", clusters=2)
    frame = pd.DataFrame({"id": np.arange(20).repeat(4), "year": np.tile(range(4), 20)})
    params = {
        "weights": [0.5, 0.5],
        "beta_y": np.array([[0, 1], [0, 0.5]]),
        "sigma_y": [1, 1],
        "beta_n": np.array([[16, 0], [16.1, 0]]),
        "random_cov": np.diag([1, 0.04]),
    }
    data, _ = model.simulate(frame, params)
    shifted_data = data.assign(year=data["year"] + 2020, y=data["y"] + 1e9)
    shifted_params = params | {"beta_y": params["beta_y"] @ [[1, 0], [-2020, 1]] + [1e9, 0]}
    # Numbers near 1e9 carry seven decimals.
    np.testing.assert_allclose(
        model.log_likelihood(shifted_data, shifted_params),
        model.log_likelihood(data, params),
        atol=1e-4,
    )
    actual, expected = (
        build_fit_at_parameters(model, *case).classify(**FEW_DRAWS).probabilities
        for case in ((shifted_data, shifted_params), (data, params))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert expected[1].std() > 0.02
