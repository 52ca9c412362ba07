"""The levels of a categorical covariate or outcome: learned once, then matched in any frame."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from clustglmm_jax.design.frames import (
    TEXT_SAMPLE_SIZE,
    build_text_error,
    describe_rows,
    format_values,
    raise_if_time_text,
)
from clustglmm_jax.design.text import (
    drop_missing_markers,
    find_missing_markers,
    is_number_text,
    normalize_text,
)

Level = str | int | float | bool


def normalize_level(value: Any) -> Level:
    """Convert a label to a JSON-safe value that does not depend on its dtype.

    Integer-valued floats become integers, since one NaN converts an integer column to floats.
    """
    if isinstance(value, np.bool_ | np.number | np.str_):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, Level) else str(value)


def list_observed_levels(
    column: pd.Series, *, role: str, max_count: int, hint: str
) -> tuple[Level, ...]:
    """List the levels that occur, in a Categorical's order or else sorted.

    More than ``max_count`` of them is an error that ends with ``hint``.
    """
    unique_values = _factorize_column(column, role)[1]
    if len(unique_values) > max_count:
        raise ValueError(
            f"The {role} {column.name!r} has {len(unique_values)} different values "
            f"({format_values(unique_values, max_count=3)}), and at most {max_count} levels are "
            f"allowed. {hint}"
        )
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = [normalize_level(value) for value in unique_values.sort_values()]
    else:
        levels = sorted(
            map(normalize_level, unique_values), key=lambda level: (isinstance(level, str), level)
        )
    check_distinct_levels(levels, column.name, role=role)
    return tuple(levels)


def check_distinct_levels(levels: Sequence[Level], name: Hashable, *, role: str) -> None:
    """Raise if two `levels` are equal after normalization."""
    levels_by_key: dict[str, Level] = {}
    for level in levels:
        key = re.sub(r"(?<=[^\W\d])\.$", "", normalize_text(level))
        if key in levels_by_key:
            raise ValueError(
                f"The {role} {name!r} has the levels {levels_by_key[key]!r} and {level!r}, which "
                "differ only in case, spaces, a final period or type. Merge them, for example "
                f"with .replace({level!r}, {levels_by_key[key]!r}), or give them clearly "
                "different names."
            )
        levels_by_key[key] = level


def raise_if_number_or_time_text(column: pd.Series, *, role: str, hint: str) -> None:
    """Raise on text that represents numbers or dates, so that it never becomes levels."""
    sample = _factorize_column(column, role)[1][:TEXT_SAMPLE_SIZE]
    raise_if_time_text(sample, column.name, role=role, hint=hint)
    is_number = [is_number_text(normalize_text(value)) for value in drop_missing_markers(sample)]
    if any(is_number) and 2 * sum(is_number) >= len(is_number):
        raise build_text_error(sample, column.name, role=role, hint=f" {hint}")


def raise_if_missing_marker(
    column: pd.Series, levels: Sequence[Level], *, role: str, hint: str
) -> None:
    """Raise if a marker such as "?" occurs in `column`. `hint` shows how to declare it."""
    markers = find_missing_markers(levels)
    if markers and (is_marker := column.isin(markers).to_numpy(bool)).any():
        column_code = f"data[{column.name!r}]"
        raise ValueError(
            f"The {role} {column.name!r} holds {format_values(markers)} in "
            f"{describe_rows(column, is_marker)}, which looks like a missing value. Make it one "
            f"with {column_code}.mask({column_code}.isin({markers})). If it is a level, rename it "
            f"or {hint}."
        )


def encode_levels(
    column: pd.Series, levels: Sequence[Level], *, role: str
) -> Int[np.ndarray, " rows"]:
    """Return each row's index in ``levels``, or -1 where missing; other values are errors."""
    codes, unique_values = _factorize_column(column, role)
    codes_by_level = {level: code for code, level in enumerate(levels)}
    level_indices = [codes_by_level.get(normalize_level(value)) for value in unique_values]
    if None in level_indices:
        unknown_index = level_indices.index(None)
        raise ValueError(
            f"The {role} {column.name!r} is {normalize_level(unique_values[unknown_index])!r} in "
            f"{describe_rows(column, codes == unknown_index)}, which is not among its levels "
            f"{format_values(levels, max_count=12)}. Recode or drop those rows."
        )
    return np.array([*level_indices, -1], dtype=np.int32)[codes]


def _factorize_column(column: pd.Series, role: str) -> tuple[Int[np.ndarray, " rows"], pd.Index]:
    try:
        return pd.factorize(column)
    except TypeError as error:
        raise ValueError(
            f"The {role} {column.name!r} holds values such as {column.iloc[0]!r}. "
            "Give each cell one number or one label."
        ) from error
