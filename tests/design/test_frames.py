"""Reading and validation of subject ids, numeric columns and outcome values."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest

from clustglmm_jax.design.frames import index_subjects, read_finite_column, read_numeric_column
from clustglmm_jax.design.responses import (
    decode_response,
    encode_response,
    learn_levels,
    validate_response,
)

pytestmark = pytest.mark.quick


def build_frame(values, dtype=None):
    return pd.DataFrame({"y": pd.Series(values, dtype=dtype)})


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (1, 2, None),
        ("007", "7", None),
        ("007", "7", "category"),
        ("a", "b", "string[pyarrow]"),
        (2**60, 2**60 + 1, "Int64"),
        (2**70, 2**70 + 1, object),
        (1, "1", object),
    ],
)
def test_ids_are_sorted_distinct_and_keep_their_dtype(first, second, dtype):
    data = build_frame([second, first, second, first], dtype).set_axis([5, 5, 0, 1])
    subjects = index_subjects(data, "y")
    assert subjects.ids.tolist() == [first, second]
    assert (subjects.ids.name, subjects.ids.dtype) == ("y", data["y"].dtype)
    assert subjects.codes.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("blank", [None, "", " "])
def test_missing_id_raises_unless_the_row_is_empty(blank):
    data = pd.DataFrame({"id": ["b", blank, "a"], "y": [1, np.nan, 2], "note": ["x", blank, "x"]})
    assert index_subjects(data, "id").codes.tolist() == [1, -1, 0]
    with pytest.raises(ValueError, match=r"'id' is missing in 1 row \(index 1\)"):
        index_subjects(data.assign(y=1), "id")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"y": [1]}, "DataFrame.*not dict"),
        (build_frame([]), "no rows"),
        (build_frame([np.nan]), "Every row"),
        (pd.DataFrame({"yy": [1]}), "Did you mean 'yy'"),
        (build_frame([1]).set_index("y"), "reset_index"),
        (pd.DataFrame([[1, 2]], columns=["y", "y"]), "more than one column named 'y'"),
        (build_frame([2.0**53, 1]), "round to one value"),
        (build_frame([[1], [2]]), "unhashable values"),
        (build_frame([1j, pd.Timestamp("2020"), 1]), "numbers or text"),
    ],
)
def test_invalid_frame_raises(data, message):
    with pytest.raises(ValueError, match=message):
        index_subjects(data, "y")


@pytest.mark.parametrize(
    "dtype", [float, "float32", "Int8", "Float64", "boolean", "int64[pyarrow]", object, "category"]
)
def test_numeric_dtypes_convert_to_read_only_float64(dtype):
    values = read_numeric_column(build_frame([1, None, 0], dtype), "y", role="outcome")
    np.testing.assert_array_equal(values, np.array([1, np.nan, 0]), strict=True)
    assert not values.flags.writeable


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,5", "2"], "'1,5'.*decimal="),
        ([1.5, "."], r"'\.'"),
        (["1", "n/a"], "'n/a'"),
        (["1", "2"], "pd.to_numeric"),
        (pd.Categorical(["1", "x"]), "'x'"),
        (pd.to_datetime(["2020-01-01"]), r"pd.Timestamp.*Timedelta\(days=1\)"),
        ([datetime.date(2020, 1, 1)], "dates"),
        (pd.to_timedelta([1], "D"), r"data\['y'\] / pd.Timedelta"),
        (pd.period_range("2020", periods=2, freq="M"), "dates"),
        ([1.0, np.nan, np.inf], r"offset 'y' is missing or infinite in 2 rows"),
    ],
)
def test_invalid_numeric_column_raises(values, message):
    with pytest.raises(ValueError, match=message):
        read_finite_column(build_frame(values), "y", role="offset")


GRADES = ["none", "mild", "severe"]


@pytest.mark.parametrize(
    ("values", "support", "declared", "levels", "codes"),
    [
        (["yes", None, "no"], "binary", None, ("no", "yes"), [1, np.nan, 0]),
        ([1.0, np.nan], "binary", None, (0, 1), [1, np.nan]),
        ([True, True], "binary", None, (False, True), [1, 1]),
        (pd.array([False, None]), "binary", None, (False, True), [0, np.nan]),
        ([2, 1], "binary", None, (1, 2), [1, 0]),
        (["yes"], "binary", ["yes", "no"], ("yes", "no"), [0]),
        ([10, 2, 2.5], "ordered", None, (2, 2.5, 10), [2, 0, 1]),
        (["severe", "none"], "ordered", GRADES, tuple(GRADES), [2, 0]),
        (pd.Categorical(["mild"], GRADES, ordered=True), "ordered", None, tuple(GRADES), [1]),
        (pd.Categorical(["mild"], GRADES), "nominal", None, tuple(GRADES), [1]),
        ([3, 1], "nominal", np.array([3, 2, 1]), (3, 2, 1), [0, 2]),
        ([3, 0], "count", None, None, [3, 0]),
        ([-0.5, np.nan], "real", None, None, [-0.5, np.nan]),
    ],
)
def test_response_encoding_round_trips(values, support, declared, levels, codes):
    data = build_frame(values)
    learned_levels = learn_levels(data, "y", support, declared)
    assert json.dumps(learned_levels) == json.dumps(levels)
    encoded = encode_response(data, "y", support, learned_levels)
    np.testing.assert_array_equal(encoded, np.array(codes, dtype=float), strict=True)
    decoded = build_frame(decode_response(encoded, support, learned_levels))
    assert decoded["y"].dropna().tolist() == data["y"].dropna().tolist()
    np.testing.assert_array_equal(encode_response(decoded, "y", support, learned_levels), encoded)


@pytest.mark.parametrize(
    ("values", "support", "declared", "message"),
    [
        (GRADES, "ordered", None, "levels=.*ordered Categorical"),
        (pd.Categorical(GRADES), "ordered", None, "no order"),
        ([0, 1, 9], "binary", None, "3 values: 0, 1, 9"),
        (["yes", "yes"], "binary", None, "only 'yes'.*levels="),
        (["Yes", "yes ", "no"], "nominal", None, "'Yes' and 'yes '"),
        (["1", "2", "."], "nominal", None, r"text, such as '\.'"),
        (["a", "b", ""], "nominal", None, "looks like a missing value"),
        (["a", "c"], "nominal", ["a", "b"], r"'c' in 1 row \(index 1\)"),
        (["a"], "nominal", ["a", "a"], "'a' and 'a'"),
        (["a"], "nominal", "ab", "list in order"),
        (range(5000), "nominal", None, "5000 different values.*at most 50"),
        ([1, np.inf], "ordered", None, "infinite"),
        ([1, -9], "count", None, "negative or fractional.*-9"),
        ([1, 0.5], "count", None, "0.5"),
        ([1, np.inf], "real", None, "inf in 1 row"),
        ([1, 2], "real", [1, 2], "Drop levels="),
    ],
)
def test_invalid_outcome_raises(values, support, declared, message):
    data = build_frame(values)
    with pytest.raises(ValueError, match=message):
        encode_response(data, "y", support, learn_levels(data, "y", support, declared))


def test_constant_real_or_entirely_missing_response_raises():
    validate_response(np.zeros(3), "y", "count")
    validate_response(np.array([1e9, 1e9 + 1e-3]), "y", "real")
    with pytest.raises(ValueError, match="'y' is constant"):
        validate_response(np.array([2, np.nan, 2]), "y", "real")
    with pytest.raises(ValueError, match="no observed value"):
        validate_response(np.full(2, np.nan), "y", "binary")


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("label", ["Total", "grand total:", " MEAN"])
def test_summary_row_raises(label, dtype):
    data = pd.DataFrame({"id": ["1", "1", "2", label]}, dtype=dtype)
    with pytest.raises(ValueError, match=r"1 row \(index 3\), which looks like a summary"):
        index_subjects(data, "id")
    assert label in index_subjects(pd.concat([data, data]), "id").ids


def test_missing_column_error_appends_the_hint_from_attrs():
    data = pd.DataFrame({"ID": [1]})
    data.attrs["missing_column_hint"] = "Save it."
    with pytest.raises(ValueError, match=r"Did you mean 'ID'\? Save it\.$"):
        index_subjects(data, "id")


def test_missing_column_error_suggests_case_insensitive_match():
    with pytest.raises(ValueError, match="Did you mean 'ID'"):
        index_subjects(pd.DataFrame({"ID": [1]}), "id")
