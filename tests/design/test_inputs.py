"""Edge cases and invalid data in the input of `Model.fit`."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import clustglmm_jax as cg
from tests.support import panel
from tests.support.recovery import (
    count_misclassified,
    get_confident_assignments,
    has_calibrated_certainty,
)

DATA, LABELS = panel.simulate_data()
GRID = pd.DataFrame({"time": range(5)})


def fit_model(data, model=None, **options):
    return (model or panel.build_model()).fit(data, progress=False, **options)


def fit_short_run(data, model=None):
    with warnings.catch_warnings(action="ignore", category=cg.ConvergenceWarning):
        return fit_model(data, model, draws=20, warmup=8)


def prepare_arrays(data, model=None):
    return jax.tree.leaves((model or panel.build_model()).prepare_dataset(data).layout.data)


def replace_value(column, value, data=DATA):
    values = data[column].astype(object if isinstance(value, str | None) else float)
    return data.assign(**{column: values.mask(data.index == 7, value)})


def assert_same_curve(fit, reference, outcome, grid=GRID, inverse_transform=lambda x: x):
    """Two runs' means differ by under 0.3 posterior SDs, six times their Monte Carlo error."""
    actual, expected = (
        fit.predict(grid, outcome, kind="link"),
        reference.predict(GRID, outcome, kind="link"),
    )
    sd = (expected["upper"] - expected["lower"]) / 3.92
    assert (abs(inverse_transform(actual["estimate"]) - expected["estimate"]) / sd).max() < 0.3


# ---- Rows and ids


@pytest.mark.extended
def test_fit_is_invariant_to_row_order_and_index(panel_fit):
    fit = fit_model(DATA.sample(frac=1, random_state=0).set_axis([3] * len(DATA)))
    np.testing.assert_allclose(fit.probabilities, panel_fit.probabilities, atol=0.1)
    assert_same_curve(fit, panel_fit, "level")


@pytest.mark.parametrize(
    "rename",
    [
        lambda k: "0" * (k % 2 * 2) + str(k // 2),
        lambda k: 2**60 + k,
        lambda k: pd.Timestamp("2020-01-01") + pd.Timedelta(days=k),
    ],
)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_assignments_preserve_subject_ids(panel_fit, rename, dtype):
    ids = DATA["id"].map(rename)
    fit = fit_short_run(DATA.assign(id=ids.astype(dtype or ids.dtype)))
    assert set(fit.assignments.index) == set(ids)
    expected = get_confident_assignments(panel_fit).rename(rename)
    assert list(fit.assignments["cluster"].loc[expected.index]) == list(expected)


def test_empty_row_is_ignored():
    np.testing.assert_equal(
        prepare_arrays(DATA.reindex([*DATA.index[:9], -1, *DATA.index[9:]])), prepare_arrays(DATA)
    )


def test_subjects_with_few_or_no_observations_are_classified(panel_fit):
    data = DATA[(DATA["id"] > 0) | (DATA["time"] == 4)].astype({"count": float, "flag": float})
    data.loc[data["id"] == 1, "count"] = np.nan
    data.loc[data["id"] == 2, ["level", "count", "flag", "time"]] = np.nan
    fit = fit_short_run(data)
    assert list(fit.assignments["observed"][:3]) == [True, True, False]
    assert fit.assignments.loc[1, "cluster"] == LABELS[1]
    np.testing.assert_allclose(
        fit.probabilities.loc[2], fit.posterior["weights"].mean(["chain", "draw"])
    )
    assert "1 of the subjects have no observed outcome" in repr(fit)


def test_fit_converges_with_30_percent_missing_outcomes():
    rng, outcomes = np.random.default_rng(0), ["level", "count", "flag"]
    fit = fit_model(
        DATA.assign(**{name: DATA[name].mask(rng.random(len(DATA)) < 0.3) for name in outcomes})
    )
    assert fit.converged
    assert has_calibrated_certainty(fit, LABELS)


def test_subject_with_many_rows_adds_little_padding():
    ids = np.append(np.arange(2000).repeat(4), [2000] * 5000)
    data, _ = panel.build_model().simulate(
        pd.DataFrame({"id": ids, "time": np.arange(len(ids)) % 4}), panel.TRUTH
    )
    assert panel.build_model().prepare_dataset(data).layout.data.stacks[
        0
    ].response.size < 1.5 * len(data)


# ---- Columns


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_arrays_are_invariant_to_dtype(backend):
    data = replace_value("count", np.nan).assign(flag=DATA["flag"] == 1)
    np.testing.assert_equal(
        prepare_arrays(data.convert_dtypes(dtype_backend=backend)), prepare_arrays(data)
    )
    np.testing.assert_equal(
        prepare_arrays(data.assign(flag=DATA["flag"].map({0: "no", 1: "yes"}))),
        prepare_arrays(data),
    )


def test_special_characters_in_names_are_preserved_in_summary_and_file(tmp_path):
    level, time = "größe / $m$ <b>", "days.since start"
    fit = fit_short_run(
        DATA.rename(columns={"level": level, "time": time}), panel.build_model(level, time)
    )
    assert f"beta_{level}[1, {time}]" in fit.summary().index
    fit.save(tmp_path / "fit.nc")
    xr.testing.assert_identical(cg.load(tmp_path / "fit.nc").posterior, fit.posterior)


def build_single_outcome_model(family="gaussian", name="level", **formulas):
    return cg.Model({name: cg.Outcome(family, **formulas)}, subject="id")


def test_caret_inside_i_is_exponentiation():
    np.testing.assert_equal(
        prepare_arrays(DATA, build_single_outcome_model(cluster="I(time^2)")),
        prepare_arrays(DATA, build_single_outcome_model(cluster="I(time**2)")),
    )


def test_unused_levels_are_dropped_from_covariates_and_kept_in_outcomes():
    arm = pd.Categorical(np.where(DATA["id"] % 2, "b", "c"), categories=["a", "b", "c"])
    data, model = (
        DATA.assign(arm=arm, grade=DATA["flag"] * 2),
        build_single_outcome_model("ordinal", "grade", fixed="arm", levels=range(4)),
    )
    (regression,) = model.prepare_dataset(data).design.regressions
    assert regression.fixed.names == ("arm[T.c]",)
    assert regression.cutpoint_count == 3


TEXT_GRADES = DATA["time"].map(dict(enumerate(["none", "mild", "severe", "mild", "none"])))
INVALID_CASES = {
    "missing id": (replace_value("id", None), None, "'id'.*missing"),
    "missing covariate": (replace_value("time", np.nan), None, "'time'.*1 row"),
    "infinite covariate": (replace_value("time", np.inf), None, "'time'.*1 row"),
    "missing in scale()": (
        replace_value("time", np.nan),
        build_single_outcome_model(fixed="scale(time)"),
        "'time'.*1 row",
    ),
    "missing offset": (
        replace_value("time", np.nan),
        build_single_outcome_model(offset="time"),
        "offset 'time'.*1 row",
    ),
    "infinite outcome": (replace_value("level", -np.inf), None, "'level' is -inf"),
    "decimal comma": (replace_value("level", "1,5"), None, "'level'.*'1,5'"),
    "dot for missing": (replace_value("time", "."), None, r"'time'.*'\.'"),
    "n/a in a count": (replace_value("count", "n/a"), None, "'count'.*'n/a'"),
    "case and spaces": (DATA.assign(flag=["Yes", "yes ", "No", "No"] * 250), None, "'Yes'.*'yes '"),
    "date": (
        DATA.assign(time=pd.Timestamp("2020") + DATA["time"] * pd.Timedelta("1D")),
        None,
        r"'time'.*\.dt\.|Timedelta",
    ),
    "constant column": (DATA.assign(dose=3), build_single_outcome_model(fixed="dose"), "dose"),
    "collinear": (
        DATA.assign(months=DATA["time"] * 12),
        build_single_outcome_model(cluster="time", fixed="months"),
        "months.*time|time.*months",
    ),
    "unordered text": (
        DATA.assign(grade=TEXT_GRADES),
        build_single_outcome_model("ordinal", "grade"),
        "levels=.*ordered Categorical",
    ),
    "undeclared level": (
        DATA.assign(grade=TEXT_GRADES),
        build_single_outcome_model("ordinal", "grade", levels=["none", "mild"]),
        "'severe'",
    ),
    "negative count": (replace_value("count", -9), None, "'count' is negative.*-9"),
    "fractional count": (replace_value("count", 0.5), None, "'count'.*0.5"),
    "three binary values": (replace_value("flag", 2), None, "'flag' has 3 values"),
    "constant outcome": (DATA.assign(level=2.0), None, "'level' is constant"),
    "more successes than trials": (
        DATA,
        build_single_outcome_model("binomial", "count", trials=2),
        "trials=2.*less than",
    ),
    "id as a category": (
        DATA.assign(code=DATA["id"]),
        build_single_outcome_model("categorical", "code"),
        "'code' has.*levels",
    ),
    "misspelled column": (DATA.rename(columns={"time": "Time"}), None, "'time'.*'Time'"),
    "no rows": (DATA[:0], None, "no rows"),
    "not a frame": (DATA.to_dict(), None, "DataFrame"),
    "nothing differs": (
        DATA,
        build_single_outcome_model("poisson", "count", cluster="0"),
        "Nothing in this model differs",
    ),
    "no parameters": (
        DATA,
        cg.Model(
            {"flag": cg.Outcome("bin", cluster="0", fixed="0", random="0")},
            subject="id",
            clusters=1,
        ),
        "no parameters",
    ),
    "too few subjects": (
        DATA[:10],
        panel.build_model(max_clusters=None, clusters=3),
        "only 2 subjects",
    ),
}


@pytest.mark.parametrize("case", INVALID_CASES)
def test_invalid_data_raises_before_compilation(case, monkeypatch):
    data, model, message = INVALID_CASES[case]
    monkeypatch.setattr("clustglmm_jax.inference.runner.Runner", None)  # nothing may be compiled
    with pytest.raises(ValueError, match=message):
        fit_model(data, model)


@pytest.mark.parametrize(
    ("formula", "hint"), [("time^2", r"I\("), ("time**2", r"I\("), ("(1 | id)", "random=")]
)
def test_unsupported_r_formula_raises_with_hint(formula, hint):
    with pytest.raises(ValueError, match=hint):
        build_single_outcome_model(cluster=formula)


# ---- Extreme values and clusters that are difficult to detect


@pytest.mark.parametrize("transform_time", [lambda t: t + 2019, lambda t: 1.6e9 + 3e7 * t])
def test_fit_is_invariant_to_time_scale_and_outcome_shift(panel_fit, transform_time):
    fit = fit_model(DATA.assign(time=transform_time(DATA["time"]), level=DATA["level"] + 1e9))
    assert count_misclassified(fit, get_confident_assignments(panel_fit)) == 0
    assert_same_curve(fit, panel_fit, "level", transform_time(GRID), lambda level: level - 1e9)
    assert_same_curve(fit, panel_fit, "count", transform_time(GRID))


def test_fit_recovers_parameters_from_large_counts():
    data, labels = panel.simulate_data(beta_count=[[16, 0], [15, 0.4]])
    fit = fit_model(data)
    assert fit.converged
    assert count_misclassified(fit, labels) == 0
    np.testing.assert_allclose(
        fit.posterior["beta_count"].mean(["chain", "draw"])[:, 1], [0, 0.4], atol=1e-3
    )


def test_fit_is_finite_with_zero_counts_and_complete_separation():
    data, labels = panel.simulate_data(beta_count=[[1, 0], [-30, 0]], beta_flag=[[-30], [30]])
    fit = fit_model(data)
    assert count_misclassified(fit, labels) == 0
    assert np.isfinite(fit.summary()).all(axis=None)


@pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning")
@pytest.mark.extended
def test_every_chain_finds_clusters_that_differ_only_in_intercept():
    data, _ = panel.simulate_data(weights=[1, 0])
    data["level"] += 8 * (data["id"] % 2)
    fit = fit_model(data, chains=40, warmup=0, draws=1)
    # Both true clusters have 100 subjects. A sweep can move a few into a transient component.
    two_largest = np.sort(fit.raw["occupancy"].transpose(..., "component"))[..., -2:]
    assert two_largest.max() <= 100  # no merged clusters
    assert two_largest.min() >= 90  # no split cluster


def test_fit_recovers_cluster_of_six_subjects():
    groups = np.repeat([0, 1, 2], [100, 94, 6])
    data, _ = panel.simulate_data(weights=[1, 0])
    fit = fit_model(data.assign(level=data["level"] + 8 * groups[data["id"]]))
    assert fit.n_clusters == 3
    assert count_misclassified(fit, pd.Series(groups)) == 0


def test_fit_recovers_clusters_that_differ_only_in_one_slope():
    shared_parameters = {"beta_count": [[1, 0]] * 2, "beta_flag": [[0]] * 2, "weights": [0.5, 0.5]}
    fit = fit_model(panel.simulate_data(beta_level=[[0, 1, 0], [0, -1, 0]], **shared_parameters)[0])
    assert fit.converged
    slopes = fit.posterior["beta_level"].sel(level_term="time")
    assert (slopes.prod("cluster") < 0).all()


@pytest.mark.extended
def test_label_of_ambiguous_subject_with_many_rows_mixes():
    rng = np.random.default_rng(0)
    half = 1 + rng.normal(size=(300, 1)) + 0.5 * rng.normal(size=(300, 4))
    middle = 0.5 * rng.normal(size=25)
    data = pd.DataFrame(  # exactly symmetric, so the true probability is 1/2
        {
            "id": np.append(np.arange(600).repeat(4), [600] * 50),
            "level": np.concatenate([half.ravel(), -half.ravel(), middle, -middle]),
        }
    )
    model = cg.Model({"level": cg.Outcome("gaussian")}, subject="id", clusters=2, varying=())
    with warnings.catch_warnings(action="ignore"):
        fit = fit_model(data, model, keep="labels", draws=2000)
    is_first_cluster = fit.posterior["labels"].sel(subject=600) == 1
    np.testing.assert_allclose(is_first_cluster.mean("draw"), 0.5, atol=0.15)
    assert is_first_cluster.sizes["chain"] == 4
