"""Unusual and invalid input to the location-scale model, in fitting and in new data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest

import clustglmm_jax as cg
from clustglmm_jax.location_scale import Prior
from clustglmm_jax.location_scale.blocks import build_blocks
from clustglmm_jax.models.location_scale import LocationScaleStructure
from tests.support.location_scale_data import (
    assert_close,
    create_decay_model,
    simulate_decays,
    simulate_lines,
)

DATA = simulate_lines(0, [8] * 24)[0].assign(
    visit=np.tile(np.arange(1, 9), 24), dose=np.tile(["high", "low"], 96)
)
INTERVAL_COLUMNS = ["estimate", "lower", "upper"]


def fit_model(data, formula="y ~ x", **options):
    return cg.LocationScale(formula, **{"subject": "id"} | options).fit(data)


@pytest.fixture(scope="module")
def fit():
    return fit_model(DATA)


def assert_same_draws(first, second):
    for name in first.posterior:
        assert_close(first.posterior[name], second.posterior[name], 1e-7)


def replace_values(column, value, rows=(3, 4)):
    values = DATA[column].astype(object)
    values[list(rows)] = value
    return DATA.assign(**{column: values.infer_objects()})


def test_fit_is_invariant_to_row_order_and_index(fit):
    order = np.random.default_rng(0).permutation(len(DATA))
    shuffled = DATA.iloc[order].set_axis(["a", "b"] * 96)
    other = fit_model(shuffled)
    assert_same_draws(other, fit)
    assert_close(other.subjects(), fit.subjects(), 1e-7)
    table = other.predict(shuffled)
    assert list(table["row"]) == list(shuffled.index)
    assert_close(table[INTERVAL_COLUMNS], fit.predict(DATA)[INTERVAL_COLUMNS].iloc[order], 1e-7)


@pytest.mark.parametrize(
    "ids",
    [
        pd.Index(["007", "7", *(f"s{n:02}" for n in range(22))]),
        pd.CategoricalIndex(list("xwvutsrqponmlkjihgfedcba"), list("zyxwvutsrqponmlkjihgfedcba")),
        pd.Index(2**60 + np.arange(24)),
        pd.Index(np.arange(24), dtype="int64[pyarrow]"),
        pd.date_range("2020-01-01", periods=24),
    ],
    ids=lambda ids: str(ids.dtype),
)
def test_ids_stay_distinct_and_round_trip(fit, ids, tmp_path):
    data = DATA.assign(id=ids[DATA["id"]])
    fit_model(data).save(tmp_path / "fit.nc")
    other = cg.load(tmp_path / "fit.nc")
    assert list(other.subjects().index.unique("id")) == list(ids)
    assert list(other.log_likelihood().indexes["subject"]) == list(ids)
    assert list(other.subject_draws([ids[1]]).indexes["subject"]) == [ids[1]]
    assert other.predict(data).equals(fit.predict(DATA))


def test_id_of_another_dtype_matches_or_raises(fit):
    assert fit.predict(DATA.astype({"id": float})).equals(fit.predict(DATA))
    with pytest.raises(ValueError, match="'0' here but 0 among"):
        fit.predict(DATA.astype({"id": str}))
    with pytest.raises(ValueError, match="'3 ' here but 3 among"):
        fit.predict(DATA, given=DATA[:8].assign(id="3 "))


def test_arrow_table_gives_the_same_fit_and_predictions(fit):
    table = pa.Table.from_pandas(DATA)
    assert_same_draws(fit_model(table), fit)
    assert fit.predict(table, given=table).equals(fit.predict(DATA, given=DATA))


def test_blank_lines_are_ignored(fit):
    data = DATA.reindex([-1, *DATA.index, -2])
    assert_same_draws(fit_model(data), fit)
    assert fit.predict(data).equals(fit.predict(DATA))
    assert list(fit.predict(data[["x"]])["row"]) == list(DATA.index)


def test_a_subject_with_one_row_is_used_and_one_with_none_gets_the_population(fit):
    added = pd.DataFrame({"id": [24, 25], "x": [0.0, np.nan], "y": [4.0, np.nan]})
    other = fit_model(pd.concat([DATA, added]))
    table, lam = other.subjects(), other.posterior["lam"].mean(("chain", "draw"))
    assert other.mode["lam"][0] > fit.mode["lam"][0]
    assert lam[0] < table.loc[(24, "Intercept"), "mean"] < 4
    assert list(table.xs("sigma", level="term")["observations"][-2:]) == [1, 0]
    assert_close(table.loc[25, "mean"][:2], lam, 1e-10)
    assert other.log_likelihood().sizes["subject"] == 25


def test_missing_outcomes_are_dropped_and_can_be_predicted():
    data = DATA.assign(y=DATA["y"].mask(np.random.default_rng(0).random(len(DATA)) < 0.3))
    fit = fit_model(data)
    assert_same_draws(fit, fit_model(data.dropna()))
    for result in (fit.summary(), fit.subjects(), fit.predict(data), fit.log_likelihood()):
        assert np.isfinite(np.asarray(result, dtype=float)).all()


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
@pytest.mark.parametrize("formula", ["y ~ visit", "y ~ dose", "y ~ late"])
def test_extension_dtypes_match_numpy_dtypes(backend, formula):
    data = replace_values("y", np.nan).assign(late=DATA["visit"] > 4)
    converted, fit = data.convert_dtypes(dtype_backend=backend), fit_model(data, formula)
    assert_same_draws(fit_model(converted, formula), fit)
    assert fit.predict(converted).equals(fit.predict(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (replace_values("id", None), "'id' is missing in 2 rows"),
        (replace_values("x", np.nan), "'x' is missing or infinite in 2 rows"),
        (replace_values("x", np.inf), "'x' is missing or infinite in 2 rows"),
        (replace_values("x", "1,5"), "'x' holds text, such as '1,5'.*to_numeric"),
        (replace_values("x", "."), r"'x' holds text, such as '\.'"),
        (DATA.assign(x=pd.Timestamp("2020-03-01")), "'x' holds dates.*Timedelta"),
        (DATA.assign(x=pd.to_timedelta(DATA["visit"], "D")), "'x' holds dates.*Timedelta"),
        (DATA.drop(columns="x"), "'x' is not a column"),
        (DATA.set_index("id"), "reset_index"),
        (DATA[:0], "no rows"),
        (DATA.to_numpy(), "must be a pandas DataFrame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_data_raises_in_every_method(fit, data, message):
    for call in (fit_model, fit.predict, fit.log_likelihood, lambda d: fit.predict(DATA, given=d)):
        with pytest.raises(ValueError, match=message):
            call(data)


@pytest.mark.parametrize(
    ("value", "message"), [("n/a", "'y' holds text, such as 'n/a'"), (np.inf, "'y' is inf in 2")]
)
def test_invalid_outcome_raises_in_every_method_that_reads_it(fit, value, message):
    for call in (fit_model, fit.log_likelihood, lambda d: fit.predict(DATA, given=d)):
        with pytest.raises(ValueError, match=message):
            call(replace_values("y", value))


@pytest.mark.parametrize(
    ("formula", "data", "message"),
    [
        ("y ~ scale(x)", replace_values("x", np.nan), "'x' is missing or infinite in 2 rows"),
        ("y ~ dose", replace_values("dose", "High "), "'High ' and 'high'"),
        ("y ~ x^2", DATA, r"I\(x\*\*2\)"),
        ("y ~ x**2", DATA, r"I\(x\*\*2\)"),
        ("y ~ x + (1 | id)", DATA, "every term already varies by subject"),
        ("x", DATA, "must name the outcome"),
        ("y ~ 0", DATA, "no terms"),
        ("y ~ C(id)", DATA, "24 terms.*at most 12"),
        ("y ~ x + k", DATA.assign(k=3), "'k' is constant"),
        ("y ~ x + k", DATA.assign(k=2 * DATA["x"] - 1), "'Intercept', 'x', 'k' are collinear"),
        ("y ~ x", DATA.assign(y=2.5), "'y' is constant"),
        ("y ~ x", DATA.assign(y=np.nan), "'y' has no observed value"),
        ("y ~ x", DATA.assign(y=DATA["x"] + DATA["id"]), "fit each subject's 'y' exactly"),
        ("y ~ x", DATA.assign(y=DATA["y"] * (DATA["id"] > 9)), "'y' exactly in 10 subjects"),
        ("y ~ x", DATA.assign(id=1), "at least two"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_formula_or_degenerate_data_raises(formula, data, message):
    with pytest.raises(ValueError, match=message):
        fit_model(data, formula)


def test_one_subject_without_residuals_is_fitted():
    fit = fit_model(DATA.assign(y=DATA["y"] * (DATA["id"] > 0)))
    assert fit.converged
    assert fit.subjects().xs("sigma", level="term")["mean"].idxmin() == 0


def test_special_characters_in_names_round_trip(fit, tmp_path):
    names = {"y": "coût/jour $", "x": "dose.mg <5$", "id": "n° patient"}
    data = DATA.rename(columns=names)
    fit_model(data, "`coût/jour $` ~ `dose.mg <5$`", subject="n° patient").save(tmp_path / "fit.nc")
    other = cg.load(tmp_path / "fit.nc")
    assert "lam[dose.mg <5$]" in other.summary().index
    assert other.subjects().index.names == ["n° patient", "term"]
    assert other.predict(data).equals(fit.predict(DATA))


def test_columns_may_be_named_sigma_or_term(fit):
    data = DATA.rename(columns={"x": "sigma", "id": "term"})
    table = fit_model(data, "y ~ sigma", subject="term").subjects()
    assert table.index.is_unique
    assert_close(table, fit.subjects(), 1e-12)


def test_a_caret_inside_i_is_a_power():
    assert_same_draws(fit_model(DATA, "y ~ I(visit^2)"), fit_model(DATA.eval("x = visit**2")))


@pytest.mark.parametrize("basis", ["poly(visit, 2)", "bs(visit, df=2, degree=2)"])
def test_prediction_reuses_fitted_basis(basis):
    fit = fit_model(DATA, f"y ~ {basis}")
    assert_close(
        fit.predict(DATA[5:6])[INTERVAL_COLUMNS], fit.predict(DATA)[INTERVAL_COLUMNS][5:6], 1e-12
    )
    if basis.startswith("bs"):
        with pytest.raises(ValueError, match=r"70.0 is outside .* 1.0 to 8.0"):
            fit.predict(DATA.assign(visit=70))


def test_a_quadratic_in_calendar_year_gives_the_same_curves():
    formula, years = "y ~ visit + I(visit**2)", DATA.assign(visit=DATA["visit"] + 2000)
    expected = fit_model(DATA, formula).predict(DATA)[INTERVAL_COLUMNS]
    assert_close(fit_model(years, formula).predict(years)[INTERVAL_COLUMNS], expected, 1e-6)


def test_prediction_reuses_fitted_levels():
    dose = pd.Categorical(DATA["dose"], ["unused", "high", "low"])
    fit = fit_model(DATA.assign(dose=dose), "y ~ dose")
    assert list(fit.posterior["term"]) == ["Intercept", "dose[T.low]"]
    assert_close(
        fit.predict(DATA[1::2])[INTERVAL_COLUMNS], fit.predict(DATA)[INTERVAL_COLUMNS][1::2], 1e-12
    )
    for value in ("medium", 1):
        with pytest.raises(ValueError, match=f"'dose' is {value!r}.*not among its levels"):
            fit.predict(DATA.assign(dose=value))


def test_one_long_subject_does_not_pad_the_others(fit):
    data = simulate_lines(0, [5000] + [4] * 2000)[0]
    observations = fit.design.read_observations(data)[1]
    blocks = build_blocks(LocationScaleStructure(True, None, ("kept as rows",)), None, observations)
    assert sum(len(block.data.y) for block in blocks) < 2 * len(data)


def test_input_frame_and_jax_config_are_not_modified():
    data = DATA.copy()
    fit = fit_model(data)
    before = fit.subjects()
    fit.predict(data, given=data)
    pd.testing.assert_frame_equal(data, DATA)
    assert not jax.config.jax_enable_x64
    data.loc[:, ["x", "y"]] = 0.0
    assert fit.subjects().equals(before)


def compute_decay_terms(params, rows):
    return {"decay": jnp.exp(-params["rate"] * rows["visit"])}


RATE = {"rate": dist.LogNormal()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": "flat"}, "prior.*'default', 'losmix'"),
        ({"subject": ["id", "dose"]}, "one column"),
        ({"parameters": ["rate"], "terms": compute_decay_terms}, "must be a dict"),
        ({"parameters": RATE}, "Nothing uses parameters"),
        ({"parameters": {"rate": 0.1}, "terms": compute_decay_terms}, "flat prior"),
        ({"parameters": {"rate": dist.Poisson(1)}, "terms": compute_decay_terms}, "continuous"),
        (
            {"parameters": {"nu": dist.Normal()}, "terms": compute_decay_terms},
            "cannot be named 'nu'",
        ),
        (
            {"parameters": {"gamma": dist.Normal()}, "terms": compute_decay_terms},
            "'rate' is not among",
        ),
        ({"terms": "decay"}, "must be a function"),
        ({"terms": lambda _, rows: rows["visit"]}, "must return a dict"),
        ({"terms": lambda _, rows: {"x": rows["visit"]}}, "already has the term 'x'"),
        ({"terms": lambda _, rows: {"a": rows["vist"]}}, "Did you mean 'visit'"),
        ({"terms": lambda _, rows: {"a": rows["visit"][:3]}}, "one value a row"),
        ({"terms": lambda _, rows: {"a": jnp.log(rows["x"])}}, "'a' is undefined"),
        ({"terms": lambda _, rows: {"a": rows["visit"] - rows["visit"].mean()}}, "its own row"),
        ({"terms": lambda _, rows: {"a": np.exp(rows["visit"])}}, "jax.numpy"),
        ({"hyperparameters": lambda _, h, s: {"nu": s["visit"]}}, "one finite value for each"),
        ({"hyperparameters": lambda _, h, s: {"lam": h.nu}}, r"'lam' with shape \(\)"),
        ({"hyperparameters": lambda _, h, s: {"nu": h.nu * s["id"]}}, "makes nu 0 for 1"),
        ({"hyperparameters": lambda _, h, s: {"omega": -h.omega}}, "smallest eigenvalue -"),
        ({"prior": Prior(centre={"lam": [0], "omega": [[1]], "nu": 1, "tau": 1})}, "has 1 coeff"),
    ],
)
def test_invalid_model_argument_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(DATA, **options)


@pytest.mark.parametrize(
    "options", [{"method": "hmc"}, {"draws": 0}, {"draws": 2.5}, {"draws": 10**9}, {"seed": -1}]
)
def test_invalid_fit_option_raises(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        cg.LocationScale("y ~ x", subject="id").fit(DATA, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam_sd": 0}, "lam_sd must be a positive"),
        ({"centre": {"lam": [0]}}, "keys lam, omega, nu and tau"),
        ({"centre": {"lam": [0], "omega": 1, "nu": 1, "tau": 1}}, r"\(p,\), \(p, p\)"),
        ({"centre": {"lam": [0], "omega": [[1]], "nu": 0, "tau": 1}}, "nu and tau positive"),
        ({"centre": {"lam": [0], "omega": [[-1]], "nu": 1, "tau": 1}}, "positive definite"),
    ],
)
def test_invalid_prior_raises(options, message):
    with pytest.raises(ValueError, match=message):
        Prior(**options)


def test_rows_invalid_for_extension_raise():
    fit = create_decay_model().fit(simulate_decays(0)[0])
    for row, message in [
        ({"t": 1}, "subject covariate 'x' is not a column"),
        ({"t": np.nan, "x": 1}, "'t' is missing"),
        ({"t": 1, "x": -1}, "makes nu -"),
        ({"t": -1e6, "x": 1}, "'decay' is undefined or infinite"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(pd.DataFrame([row]))
    with pytest.raises(ValueError, match="makes nu -"):
        fit.log_likelihood(simulate_decays(1)[0].assign(x=-1))
