"""Generated formulas and frames raise only where an independent check finds a defect.

The checks use formulaic's model matrix, NumPy and pandas, and nothing from this package.
"""

import contextlib
import re
import warnings
from collections import Counter
from numbers import Real

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.designs import prepare_dataset

pytestmark = pytest.mark.extended

ROW_COUNT = 12
DATA = pd.DataFrame(
    {
        "id": [1, 2, 3] * 4,
        "y": [0, 1, 1, 0, 1, 1, 1, 0, 0, 1, 0, 1],
        "x": np.arange(1, 13) / 4,
        "w": np.cos(range(ROW_COUNT)),
        "g": [*"aabbabbaabab"],
    }
)
FAMILIES = ["gaussian", "poisson", "negative_binomial", "bernoulli", "ordinal", "categorical"]
TOKENS = [
    *DATA,
    *"012+-*:/^|~(),`{}[]. ",
    *("**", "I(", "C(", "log(", "np.sqrt(", "bs(", "poly(", "scale(", "df=", "'a'"),
]
NUMERIC_TERMS = ["x", "w", "log(x)", "scale(w)", "I(x^2)", "I(1/x)", "I(g == 'a')"]
TERMS = [*NUMERIC_TERMS, "g", "C(x)", "x:g", "g*w", "bs(x, df=4)", "poly(x, 2)", "0"]
CELL_STRATEGIES = [
    st.integers(-1, 3),
    st.floats(),
    st.floats(-3, 3) | st.none(),
    st.booleans() | st.none(),
    st.sampled_from(["a", "b", "A", "", " ", "1", "1,5", None]),
    st.sampled_from(
        [1, "a", 2.5, None, pd.NA, pd.Timestamp("2020"), b"x", (1, 2), [1], 1j, 10**30]
    ),
]
# formulaic accepts these, but the package does not: an empty formula, "|", "~", ".", a power
# outside a call, and a number as a term or multiplier.
UNSUPPORTED_SYNTAX = re.compile(r"^\s*$|[|~.]|\*\*|[2-9]|\d\d|\d\s*[:*/]|[:*/]\s*\d")
CALL = re.compile(r"[\w.]+\([^()]*\)")


@st.composite
def generate_inputs(draw):
    """Draw a family, its formulas and a frame. Some have random tokens, or random columns."""
    kind = draw(st.sampled_from(["terms", "terms", "terms", "tokens", "columns"]))
    formulas = st.lists(st.sampled_from(TERMS), min_size=1, max_size=3).map(" + ".join)
    offsets = st.sampled_from(NUMERIC_TERMS)
    if kind == "tokens":
        formulas = offsets = st.lists(st.sampled_from(TOKENS), max_size=7).map("".join)
    names = st.sampled_from(["fixed", "cluster", "random", "offset"])
    options = {
        name: draw(offsets if name == "offset" else formulas)
        for name in draw(st.lists(names, min_size=1, max_size=2, unique=True))
    }
    data = DATA
    if kind == "columns":
        columns = st.one_of(
            st.lists(cell, min_size=ROW_COUNT, max_size=ROW_COUNT) for cell in CELL_STRATEGIES
        )
        changes = draw(st.dictionaries(st.sampled_from(list(DATA)), columns, max_size=2))
        data = data.assign(**changes)
        if dtype := draw(st.sampled_from([None, "category", "string"])):
            with contextlib.suppress(TypeError, ValueError):
                data = data.astype(dict.fromkeys(changes, dtype))
    return draw(st.sampled_from(FAMILIES)), options, data


def is_number_column(column):
    """Whether the observed values are finite numbers of at most the documented magnitude."""
    return all(isinstance(x, Real | np.bool_) and abs(x) <= 1e100 for x in column.dropna().tolist())


def is_label_column(column):
    """Whether the observed values are words, no two of which differ only in case."""
    values = column.dropna().tolist()
    are_words = all(isinstance(x, str) and x.isalpha() for x in values)
    return are_words and len(set(values)) == len({x.lower() for x in values})


def is_valid_response(family, y):
    if not is_number_column(y):
        max_level_count = {"bernoulli": 2, "categorical": ROW_COUNT}.get(family, 0)
        return is_label_column(y) and 2 <= y.nunique() <= max_level_count
    values = np.unique(y.dropna().astype(float))
    if family in ("poisson", "negative_binomial"):
        return len(values) > 0 and (values >= 0).all() and (values % 1 == 0).all()
    if family == "bernoulli":
        return len(values) == 2 or set(values) in ({0}, {1})
    return len(values) > 1


def build_reference_matrix(formulas, rows):
    """Return formulaic's matrix of the union of the terms in `formulas`, or None if undefined."""
    try:
        with warnings.catch_warnings(action="ignore"):
            terms = dict.fromkeys(term for text in formulas for term in formulaic.Formula(text))
            formula = formulaic.Formula(list(terms), _ordering="none")
            matrix = formula.get_model_matrix(rows, na_action="raise").to_numpy(float)
    except Exception:  # formulaic passes on any error from evaluating a term
        return None
    return matrix if (abs(matrix) <= 1e100).all() else None


def has_full_column_rank(matrix):
    scales = abs(matrix).max(0, initial=1e-300)
    return not matrix.size or np.linalg.matrix_rank(matrix / scales, tol=1e-12) == len(scales)


def find_defect(family, options, data):
    """Return the reason why an error is expected, or None if the input is valid."""
    ids = data["id"]
    if ids.isna().any() or not (
        is_label_column(ids) or (is_number_column(ids) and ids.astype(float).abs().max() < 2**53)
    ):
        return "invalid id"
    if not is_valid_response(family, data["y"]):
        return "invalid response"
    rows = data[data["y"].notna()]
    if family == "gaussian" and rows.groupby("id", observed=True)["y"].nunique().max() == 1:
        return "no variation within subjects"
    if family in ("bernoulli", "ordinal", "categorical") and ids.is_unique:
        return "one row per subject"

    options = {name: text.replace("^", "**") for name, text in options.items()}
    for name in set(re.findall(r"\w+", " ".join(options.values()))) & set(data):
        column = rows[name]
        is_valid = is_number_column(column) or is_label_column(column)
        if not is_valid or column.isna().any() or column.nunique() == 1:
            return "invalid or constant covariate"
    rows = rows.infer_objects()
    if (offset := options.pop("offset", None)) is not None:
        matrix = build_reference_matrix([f"0 + I({offset})"], rows)
        if (
            matrix is None
            or matrix.shape[1] != 1
            or not all(
                is_number_column(rows[name]) for name in set(re.findall(r"\w+", offset)) & set(data)
            )
        ):
            return "offset is not numeric"
        if family != "gaussian" and matrix.max() > 40:
            return "offset is too large for a logarithm"
    if any(UNSUPPORTED_SYNTAX.search(CALL.sub("x", text)) for text in options.values()):
        return "unsupported syntax"

    cluster, fixed, random = (options.get(name, "1") for name in ("cluster", "fixed", "random"))
    intercept = ["1"] * (family == "ordinal")
    for formulas in ([*intercept, cluster, fixed], [random]):
        if (matrix := build_reference_matrix(formulas, rows)) is None:
            return "undefined matrix"
        if not has_full_column_rank(matrix):
            return "rank-deficient matrix"
    return None


@pytest.mark.filterwarnings("ignore:The design of 'y' is rank deficient")
def test_input_gives_finite_arrays_unless_it_has_a_defect():
    counts = Counter()

    @settings(max_examples=600, derandomize=True, deadline=None, database=None)
    @given(generate_inputs())
    def check_input(inputs):
        family, options, data = inputs
        try:
            dataset = prepare_dataset(data, family, **options)
        except ValueError:
            if (defect := find_defect(family, options, data)) is None:
                raise
            counts[defect] += 1
        else:
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(dataset.layout.data.stacks))
            counts["accepted"] += 1

    check_input()
    assert counts["accepted"] > counts.total() / 2, counts
