"""Convert any column to plain numbers and a JSON-safe encoding, and back, without pickle."""

import datetime
import json
import uuid
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from clustglmm_jax._validation import validate_choice

_ARROW_CONSTRUCTORS = ("binary", "dictionary", *(f"decimal{bits}" for bits in (32, 64, 128, 256)))
# Tag: the type, its serializer and its deserializer. Subclasses come before their parents.
_JSON_CODECS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "na": (type(pd.NA), str, lambda _: pd.NA),
    "nat": (type(pd.NaT), str, lambda _: pd.NaT),
    "timestamp": (datetime.datetime | np.datetime64, str, pd.Timestamp),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta | np.timedelta64, str, pd.Timedelta),
    "period": (pd.Period, lambda v: [str(v), v.freqstr], lambda v: pd.Period(*v)),
    "decimal": (Decimal, str, Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "tuple": (tuple, lambda v: [to_json(x) for x in v], lambda v: tuple(map(from_json, v))),
    "interval": (
        pd.Interval,
        lambda v: [to_json(v.left), to_json(v.right), v.closed],
        lambda v: pd.Interval(*map(from_json, v)),
    ),
}


def to_json(value: Any) -> Any:
    """Make one label JSON-safe. An object of a type unknown here is kept as its text."""
    for tag, (value_type, serialize, _) in _JSON_CODECS.items():
        if isinstance(value, value_type):
            return [tag, serialize(value)]
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float | None) else str(value)


def from_json(value: Any) -> Any:
    """Invert `to_json`."""
    return _JSON_CODECS[value[0]][2](value[1]) if isinstance(value, list) else value


def encode_array(values: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Split a NumPy array or a pandas array, Series or Index into numbers and an encoding."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        categories, encoding = encode_array(dtype.categories)
        return pd.Categorical(values).codes, {
            "categories": [categories.tolist(), encoding],
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.SparseDtype):
        numbers, encoding = encode_array(np.asarray(values))
        return numbers, {
            "dense": encoding,
            "sparse": [str(dtype.subtype), to_json(dtype.fill_value)],
        }
    if not isinstance(dtype, np.dtype):
        # Factorizing an Arrow dictionary returns its unused entries too.
        codes, unique_values = pd.factorize(
            values.astype(object) if _is_dictionary(dtype) else values
        )
        return codes, {
            "pandas": _encode_dtype(dtype),
            "values": [to_json(v) for v in unique_values],
        }

    values = np.asarray(values)
    if dtype.kind in "iuf":
        return values, {"numpy": dtype.str}
    if dtype.kind in "bmM":
        return values.view(f"i{dtype.itemsize}"), {"numpy": dtype.str}
    # Factorizing the JSON text keeps 1, 1.0 and True apart, and None apart from NaN.
    texts = np.array([json.dumps(to_json(value)) for value in values.flat], dtype=object)
    codes, unique_values = pd.factorize(texts)
    encoding = {"numpy": dtype.str, "values": [json.loads(text) for text in unique_values]}
    return codes.reshape(values.shape), encoding


def decode_array(numbers: Any, encoding: dict[str, Any]) -> Any:
    """Invert `encode_array`, giving a NumPy or pandas array."""
    if "categories" in encoding:
        categories = create_index(decode_array(*encoding["categories"]))
        return pd.Categorical.from_codes(numbers, categories, ordered=encoding["ordered"])
    if "dense" in encoding:
        dtype = pd.SparseDtype(*map(from_json, encoding["sparse"]))
        return pd.arrays.SparseArray(decode_array(numbers, encoding["dense"]), dtype=dtype)
    if "values" not in encoding:
        return np.asarray(numbers).astype(encoding["numpy"], copy=False)
    unique_values = np.fromiter(map(from_json, encoding["values"]), dtype=object)
    if "pandas" in encoding:
        dtype = _decode_dtype(encoding["pandas"])
        return pd.array(unique_values, dtype=dtype).take(numbers, allow_fill=True)
    values = unique_values.astype(encoding["numpy"])[np.ravel(numbers).astype(int)]
    return values.reshape(np.shape(numbers))


def is_equal(first: Any, second: Any) -> bool:
    """Compare dtypes and values. In a column of floats, NaN and NA both mean missing."""
    if first.dtype != second.dtype:
        return False
    dtype = object if _is_dictionary(first.dtype) else first.dtype
    dtype = float if first.dtype.kind == "f" else dtype
    first, second = (pd.Series(x, dtype=x.dtype).astype(dtype) for x in (first, second))
    return first.equals(second.set_axis(first.index))


def create_index(values: Any, name: Any = None) -> pd.Index:
    """Wrap decoded values without letting pandas guess another dtype."""
    return pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)


def _is_dictionary(dtype: Any) -> bool:
    return isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary")


def _encode_dtype(dtype: Any) -> str | list[Any]:
    """Name a pandas dtype. An Arrow type whose name pandas cannot parse is a constructor call."""
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return f"string[{dtype.storage}]"
    if not isinstance(dtype, pd.ArrowDtype):
        return str(dtype)
    arrow = dtype.pyarrow_dtype
    if dtype.name.startswith("decimal"):
        return [f"decimal{arrow.bit_width}", arrow.precision, arrow.scale]
    if _is_dictionary(dtype):
        return ["dictionary", str(arrow.index_type), str(arrow.value_type), arrow.ordered]
    if dtype.name.startswith("fixed_size_binary"):
        return ["binary", arrow.byte_width]
    return "utf8[pyarrow]" if dtype.name == "string[pyarrow]" else dtype.name


def _decode_dtype(encoded: str | list[Any]) -> Any:
    if isinstance(encoded, str):
        return encoded
    import pyarrow

    constructor, *arguments = encoded
    validate_choice("An Arrow type", constructor, _ARROW_CONSTRUCTORS)
    return pd.ArrowDtype(getattr(pyarrow, constructor)(*arguments))
