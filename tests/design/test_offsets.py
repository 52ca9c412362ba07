"""Offsets as columns and expressions, and exposures that lack their logarithm."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from clustglmm_jax.design.formulas.terms import Terms
from tests.support.designs import PANEL, prepare_dataset

pytestmark = pytest.mark.quick


def simulate_counts(exposure, mean=5):
    """Counts are proportional to `exposure`, with a random intercept of SD 0.5."""
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(0, 0.5, 24))[PANEL["id"]] * mean / np.mean(exposure)
    return PANEL.assign(days=exposure, y=rng.poisson(rates * exposure))


def build_regression(data, offset, family="poisson"):
    return prepare_dataset(data, family, offset=offset).design.regressions[0]


UNIFORM = np.random.default_rng(1).random(len(PANEL))
DATA = simulate_counts(np.round(30 + 335 * UNIFORM))


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize(
    "exposure",
    [DATA["days"], np.full(120, 365), np.ceil(12 * UNIFORM), 1 + UNIFORM // 0.5 * 3, 10 * UNIFORM],
    ids=["days", "constant", "months", "two values", "years"],
)
def test_exposure_without_log_raises_and_both_corrections_work(family, exposure):
    data = simulate_counts(exposure).rename(columns={"days": "time at risk"})
    with pytest.raises(ValueError, match=r"offset 'time at risk'.*without its logarithm") as error:
        build_regression(data, "time at risk", family)
    with_log, literal = re.findall(r"offset='(.*?)'", str(error.value))
    for offset, expected in [(with_log, np.log(exposure)), (literal, exposure)]:
        np.testing.assert_allclose(
            build_regression(data, offset, family).build_offset(data), expected
        )


@pytest.mark.parametrize(
    "offset",
    [np.full(120, 12.0), 8 + 10 * UNIFORM, 10 + UNIFORM // 0.4, UNIFORM, UNIFORM - 9, 25 + UNIFORM],
)
@pytest.mark.parametrize("mean", [0.2, 500])
def test_logarithm_of_an_exposure_is_accepted(offset, mean):
    data = simulate_counts(np.exp(offset), mean).assign(size=offset)
    np.testing.assert_array_equal(build_regression(data, "size").build_offset(data), offset)


def test_log_offset_unrelated_to_counts_is_accepted():
    data = DATA.assign(size=8 + 6 * UNIFORM[::-1], y=np.tile([3, 5, 4], 40))
    np.testing.assert_array_equal(build_regression(data, "size").build_offset(data), data["size"])


def test_exposure_in_new_data_raises_but_a_gaussian_offset_may_be_large():
    regression = build_regression(DATA.assign(size=np.log(DATA["days"])), "size")
    with pytest.raises(ValueError, match=r"'size' exceeds 40 in 1 row.*365"):
        regression.build_predictors(pd.DataFrame({"size": [5.9, 365]}))
    np.testing.assert_array_equal(
        build_regression(DATA, "days", "gaussian").build_offset(DATA), DATA["days"]
    )


def test_expression_is_arithmetic_and_is_restored_from_json():
    regression = build_regression(DATA, "log(days / 7) - log(t + 1)")
    assert regression.variables == ["days", "t"]
    np.testing.assert_allclose(
        regression.build_offset(pd.DataFrame({"days": [14], "t": [3]})), np.log([0.5])
    )
    assert Terms.from_dict(json.loads(json.dumps(regression.fixed.to_dict()))) == regression.fixed


@pytest.mark.parametrize("name", ["log(days)", "log days", "days-t", "`it's`", "log.days", "TRUE"])
def test_column_takes_precedence_over_an_expression(name):
    data = DATA.assign(**{name: UNIFORM - 1})
    regression = build_regression(data, name)
    assert regression.variables == [name]
    np.testing.assert_array_equal(regression.build_offset(data), UNIFORM - 1)
    with pytest.raises(ValueError, match="is not a column"):
        regression.build_offset(DATA)


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        ("log(day)", "offset 'day' is not a column.*Did you mean 'days'"),
        ("log days", "neither a column of the data nor a valid expression"),
        ("ln(days)", "not allowed"),
        ("log(t)", r"log\(t\) is undefined or infinite in 24 rows"),
        ("C(t)", "one number for each row"),
    ],
)
def test_invalid_offset_raises(offset, message):
    with pytest.raises(ValueError, match=message):
        build_regression(DATA, offset)


def test_offset_term_in_a_formula_names_the_option():
    with pytest.raises(ValueError, match=r'pass offset="log\(days / 7\)" to Outcome'):
        cg.Outcome("poisson", fixed="t + offset(log(days / 7))")
    with pytest.raises(ValueError, match="subtract it from the outcome"):
        cg.LocationScale("y ~ t + offset(days)", subject="id")
