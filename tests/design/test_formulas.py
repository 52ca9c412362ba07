"""Design matrices match formulaic's where those are correct, and invalid input raises."""

import json
import re

import formulaic
import numpy as np
import pandas as pd
import pytest

from clustglmm_jax.design.formulas.parser import check_formula, split_formula
from clustglmm_jax.design.formulas.terms import Terms, learn_cluster_and_fixed_terms, learn_terms
from clustglmm_jax.design.rank import check_rank

pytestmark = pytest.mark.quick


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.uniform(20, 80, 60),
            "sex": rng.choice(["f", "m"], 60),
            "arm": rng.choice(["a", "b", "c"], 60),
            "period": rng.integers(1, 4, 60),
            "flag": rng.random(60) > 0.5,
            "a b": rng.normal(size=60),
        }
    )


def build_design_matrix(formula, data):
    return learn_terms(formula, data).build_matrix(data)


@pytest.mark.parametrize(
    "formula",
    [
        *("1", "0", "age * sex * arm", "0 + arm:sex", "arm / age", "(age + sex + arm)**2"),
        *("C(period) + flag", "C(flag)", "C(age > 50)", "C(arm, levels=['c', 'a', 'b'])"),
        *("C(arm, Sum)", "C(arm, contr.treatment('b'))", "C(arm, Poly) * age"),
        *("bs(age, df=5) * sex", "bs(age, df=5, include_intercept=True)", "0 + cr(age, df=4)"),
        *("cr(age, df=4, constraints='center')", "poly(age, 3)", "poly(age, 2, raw=True)"),
        *("scale(age) + center(`a b`)", "`a b` + I(`a b`**2) + {age * 2}", "Q('a b')"),
        *("np.log(age) + exp(scale(age))", "I((age > 30) & (sex == 'm'))"),
    ],
)
def test_saved_terms_equal_formulaic_row_by_row(data, formula):
    expected = formulaic.model_matrix(formula, data)
    serialized = json.dumps(learn_terms(formula, data).to_dict(), allow_nan=False)
    terms = Terms.from_dict(json.loads(serialized))
    assert terms.names == tuple(expected.columns)
    for rows in (np.arange(60), [7], [9, 3, 3], []):
        np.testing.assert_allclose(
            terms.build_matrix(data.iloc[rows]), expected.to_numpy(float)[rows], atol=1e-12
        )


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_design_is_invariant_to_dtype_and_does_not_modify_the_frame(data, backend):
    formula = "age + sex + C(period) + flag + C(flag):age"
    converted = data.convert_dtypes(dtype_backend=backend)
    original = converted.copy()
    assert learn_terms(formula, converted) == learn_terms(formula, data)
    np.testing.assert_array_equal(
        build_design_matrix(formula, converted), build_design_matrix(formula, data)
    )
    pd.testing.assert_frame_equal(converted, original)


def test_arithmetic_uses_floats_and_caret_is_exponentiation():
    t = np.array([1, 2, 3, 1_700_000_000])
    matrix = build_design_matrix(
        "0 + I(t^2) + I(2*t^2 + 1) + I(t**3) + I((t > 1) + (t > 2))", pd.DataFrame({"t": t})
    )
    t = t.astype(float)
    np.testing.assert_allclose(matrix.T, [t**2, 2 * t**2 + 1, t**3, [0, 1, 2, 2]])


@pytest.mark.parametrize(
    "name", ["a.b", "é/$<", "µg", "it's", "class", "x^2", "a:b|c~", "log", "Treatment", "2", "C"]
)
def test_backticks_support_arbitrary_column_names(name):
    data = pd.DataFrame({name: [1.0, 2, 4]})
    terms = learn_terms(f"`{name}` + I(`{name}`^2) + C(`{name}`)", data)
    assert (terms.names[1], terms.variables) == (name, (name,))
    np.testing.assert_array_equal(
        terms.build_matrix(data)[:, 1:].T, [[1, 2, 4], [1, 4, 16], [0, 1, 0], [0, 0, 1]]
    )
    assert split_formula(f"`{name}` ~ x") == (name, "x")


def test_integer_factors_keep_their_names_and_coding(data):
    terms = learn_terms("C(period)", data.astype({"period": float}))
    assert terms.names == ("Intercept", "C(period)[T.2]", "C(period)[T.3]")
    np.testing.assert_array_equal(terms.build_matrix(pd.DataFrame({"period": [3]})), [[1, 0, 1]])
    terms = learn_terms("period", data.astype({"period": "category"}))
    np.testing.assert_array_equal(terms.build_matrix(pd.DataFrame({"period": [2]})), [[1, 1, 0]])


def test_unused_levels_are_dropped_and_order_is_kept(data):
    data["arm"] = pd.Categorical(data["arm"], ["z", "c", "b", "a"])
    assert learn_terms("arm", data).names == ("Intercept", "arm[T.b]", "arm[T.a]")


def test_natural_spline_with_intercept_has_full_rank(data):
    terms = learn_terms("cr(age, df=4)", data)
    assert len(terms.names) == np.linalg.matrix_rank(terms.build_matrix(data)) == 4


@pytest.mark.parametrize(
    ("cluster", "fixed", "cluster_names", "fixed_names"),
    [
        ("age", "age + sex", ("Intercept", "age"), ("sex[T.m]",)),
        ("0 + sex", "1", ("sex[f]", "sex[m]"), ()),
        ("0 + age", "sex", ("age",), ("Intercept", "sex[T.m]")),
        ("age", "sex * age", ("Intercept", "age"), ("sex[T.m]", "sex[T.m]:age")),
        ("0 + sex:age", "0 + age:sex + age", ("sex[f]:age", "sex[m]:age"), ()),
        ("0", "0", (), ()),
    ],
)
def test_cluster_and_fixed_terms_are_coded_jointly(
    data, cluster, fixed, cluster_names, fixed_names
):
    designs = learn_cluster_and_fixed_terms(cluster, fixed, data)
    assert (designs[0].names, designs[1].names) == (cluster_names, fixed_names)
    check_rank(
        np.hstack([terms.build_matrix(data) for terms in designs]), cluster_names + fixed_names
    )


def test_leading_tilde_is_removed():
    assert check_formula(" ~ age + I(age^2)") == "age + I(age**2)"


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        *[(text, r"I\(age\*\*2\)") for text in ("age^2", "age**2", "(age)^2", "(age - 1)^2")],
        ("log(age)^3", r"I\(log\(age\)\*\*3\)"),
        ("age + (1 | id)", "random="),
        ("y ~ age", "left-hand side"),
        *[(text, "Cannot read") for text in ("age +", "I(age", "a b", "age / 10", "I(1 +)", ")")],
        ("", "empty"),
        (".", "by name"),
        (None, "is text"),
        *[
            (text, "not allowed")
            for text in (
                *("I(__import__('os'))", "np.load('x')", "I(age.mean())", "lag(age)"),
                *("I(age[0])", "I([x for x in age])", "I(lambda: 1)", "I('a'.upper())"),
                *("np.log(age, age)", "np.log(age, out=age)", "scale(age, _state=1)"),
            )
        ],
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(ValueError, match=message):
        check_formula(formula)


def test_from_dict_validates_expressions(data):
    serialized = learn_terms("log(age)", data).to_dict()
    serialized["factors"][0]["source"] = "open('x')"
    with pytest.raises(ValueError, match="not allowed"):
        Terms.from_dict(serialized)


@pytest.mark.parametrize(
    ("formula", "values", "message"),
    [
        ("scale(x)", [1, np.nan, np.inf], "'x' is missing or infinite in 2 rows"),
        ("x", ["a", None, "b"], "'x' is missing or infinite in 1 row"),
        ("C(x)", [1, np.nan, 2], "missing"),
        ("log(x)", [1, 0, -1], r"log\(x\) is undefined or infinite in 2 rows"),
        ("x", ["1,5", "2,5", "3"], r"'1,5'.*C\(x\)"),
        ("x", ["1", ".", "n/a"], r"'\.', 'n/a'"),
        ("x", [f"{n} kg" for n in range(300)], "300 different values"),
        ("x", ["Yes", "yes ", "no"], "'Yes' and 'yes '"),
        ("x", pd.date_range("2020", periods=3), "Timedelta"),
        ("x", ["2020-01-01", "2020-02-01"], "pd.to_datetime"),
        ("x", ["Male", "Male.", "Female"], r"replace\('Male.', 'Male'\)"),
        ("x", ["a", "a"], r"constant \(always 'a'\)"),
        ("I(x * 2)", ["a", "b"], "labels"),
        ("I(x == '1')", [1, 2], "compares numbers with the text"),
        ("C(x, Treatment('z'))", ["a", "b"], "do not fit its levels"),
        ("log(z)", [1, 2], "'z' is not a column"),
        ("x", [1.3e308, 0], r"x has a value of magnitude 1.3e\+308"),
    ],
)
def test_invalid_covariate_raises(formula, values, message):
    with pytest.raises(ValueError, match=message):
        learn_terms(formula, pd.DataFrame({"x": values}))


@pytest.mark.parametrize(
    ("formula", "new_data", "message"),
    [
        ("bs(age, df=4)", {"age": [95]}, "95.0 is outside.*upper_bound="),
        ("arm", {"arm": ["z"]}, "'z'.*not among its levels 'a', 'b', 'c'"),
        ("arm", {"arm": [1]}, "not among its levels"),
        ("I(sex == 'm')", {"sex": [1]}, "not among its levels"),
        ("C(period)", {"period": [4]}, "is 4"),
        ("age", {"age": ["70"]}, "holds text"),
        ("age", {"age": [None]}, "missing"),
    ],
)
def test_invalid_new_data_raises(data, formula, new_data, message):
    with pytest.raises(ValueError, match=message):
        learn_terms(formula, data).build_matrix(pd.DataFrame(new_data))


@pytest.mark.parametrize("row_count", [40, 200_000])
def test_check_rank_distinguishes_collinear_from_ill_conditioned(row_count):
    u, v = np.random.default_rng(0).random((2, row_count))
    data = pd.DataFrame(
        {
            "year": 2018 + 3 * u,
            "born": 1950 + v,
            "second": 1.7e9 + 86400 * u,
            "dose": 0.1,
            "z": v**2,
        }
    ).assign(age=lambda d: d.year - d.born)

    def check_formula_rank(formula):
        terms = learn_terms(formula, data)
        check_rank(terms.build_matrix(data), terms.names)

    check_formula_rank("year + I(year**2) + I(year**3)")
    check_formula_rank("second + I(second**2)")
    with pytest.raises(ValueError, match="terms 'year', 'born', 'age' are collinear"):
        check_formula_rank("year + z + born + age")
    with pytest.raises(ValueError, match="'dose' is constant"):
        check_formula_rank("year + dose")


def test_bounds_data_changes_only_default_spline_bounds():
    rows = pd.DataFrame({"x": np.arange(2.0, 13), "arm": "a"})
    bounds_data = pd.DataFrame({"x": [1, 20, -1, np.inf, np.nan, 99], "arm": list("aaaaab")})

    def learn_knots(formula):
        *_, state = learn_terms(formula, rows, bounds_data).factors[0].state.values()
        return np.unique(state["knots"])

    np.testing.assert_allclose(learn_knots("bs(x, df=4)"), [-1, 7, 99])
    np.testing.assert_allclose(learn_knots("bs(x, df=4, upper_bound=15)"), [-1, 7, 15])
    np.testing.assert_allclose(learn_knots("bs(x, 4, None, 3, False, 0)"), [0, 7, 99])
    np.testing.assert_allclose(learn_knots("bs(x * (arm == 'a'), df=4)"), [-1, 7, 20])
    np.testing.assert_allclose(
        learn_knots("bs(scale(sqrt(x)**2), df=4)") * 11**0.5, [-6, 0, 92], atol=1e-9
    )
    narrow, wide = (
        learn_terms("bs(x, df=5)", rows, extra_rows).build_matrix(rows)
        for extra_rows in (None, bounds_data)
    )
    np.testing.assert_allclose(narrow @ np.linalg.lstsq(narrow, wide)[0], wide, atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "bracket"), [("[)", ")"), ("(age]", "]"), ("age)", ")"), ("log(age", "(")]
)
def test_unmatched_bracket_is_named(formula, bracket):
    with pytest.raises(ValueError, match=re.escape(f"{bracket!r} has no matching bracket")):
        check_formula(formula)


def test_interaction_that_overflows_raises():
    with pytest.raises(ValueError, match=r"a:b:c:d has a value of magnitude 1e\+180"):
        build_design_matrix("a:b:c:d", pd.DataFrame(dict.fromkeys("abcd", (1e90, 1))))


def test_quoted_brackets_need_no_match():
    terms = learn_terms("0 + I(`a)` == '(0, 1]')", data := pd.DataFrame({"a)": ["(0, 1]", "b"]}))
    assert terms.names == ("I(`a)` == '(0, 1]')",)
    np.testing.assert_array_equal(terms.build_matrix(data), [[1], [0]])


@pytest.mark.parametrize(
    ("r_formula", "formula"),
    [
        ("poly(age, 2, raw=TRUE)", "age + I(age**2)"),
        ("poly(T, 2, raw = T)", "T + I(T**2)"),
        ("scale(age, center=TRUE, scale=F)", "center(age)"),
        ("bs(age, knots=c(40, 60))", "bs(age, knots=[40, 60])"),
        (
            "ifelse(flag == TRUE, pmin(age, 50), pmax(age, 60))",
            "where(flag, clip(age, 0, 50), clip(age, 60, 99))",
        ),
    ],
)
def test_r_aliases_give_the_same_columns(data, r_formula, formula):
    data["T"] = data["age"] / 10
    np.testing.assert_allclose(
        build_design_matrix(r_formula, data), build_design_matrix(formula, data)
    )


@pytest.mark.parametrize(
    ("r_formula", "correction"),
    [
        ("age + factor(period)", "C(period)"),
        ("as.factor(period)", "C(period)"),
        ("relevel(arm, ref='b')", "C(arm, Treatment('b'))"),
        ("splines::ns(log(age), df=3)", "cr(log(age), df=4)"),
        ("s(age)", "cr(age, df=4)"),
        ("log(age, base=2)", "I(log(age) / log(2))"),
        ("as.numeric(flag)", "I(flag)"),
        ("I(arm %in% c('a', 'b'))", "I(arm in ['a', 'b'])"),
    ],
)
def test_r_function_raises_with_a_correction_that_works(data, r_formula, correction):
    with pytest.raises(ValueError, match=f"R syntax.*{re.escape(correction)}"):
        learn_terms(r_formula, data)
    assert np.linalg.matrix_rank(build_design_matrix(correction, data)) > 1


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(age > 30 & period < 3)", "each comparison in parentheses"),
        ("I(period == 1 | flag)", "each comparison in parentheses"),
        ("I(age > 30 && flag)", "Write && as &"),
        ("I(!flag)", "Write ! as ~"),
        ("cbind(a, n - a) ~ age", r"successes a .*trials=.*a \+ \(n - a\)"),
        ("bs(age, df=5, intercept=TRUE)", "include_intercept="),
        ("bs(age, df=5, Boundary.knots=c(0, 99))", "lower_bound="),
        ("splines::bs(age, df=4)", "Remove the prefix splines::"),
    ],
)
def test_r_operator_or_option_raises_with_a_correction(data, formula, message):
    with pytest.raises(ValueError, match=message):
        learn_terms(formula, data)
