"""Read and validate the subject ids and the numeric columns of a long-format DataFrame."""

import difflib
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import time, timedelta
from typing import Any

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from clustglmm_jax.design.text import TimeKind, find_time_text

TEXT_SAMPLE_SIZE = 1000
"""The number of a column's distinct values that are examined to classify its text."""

_NUMERIC_INFERRED_TYPES = {
    "integer",
    "floating",
    "mixed-integer-float",
    "decimal",
    "boolean",
    "empty",
}
_TIME_INFERRED_TYPES = {
    "datetime64",
    "datetime",
    "date",
    "timedelta64",
    "timedelta",
    "time",
    "period",
}
_SUMMARY_LABEL_PATTERN = re.compile(
    r"\s*((grand |sub-?)?totals?|sum|mean|average)\s*:?\s*", re.IGNORECASE
)


@dataclass(frozen=True, eq=False)
class SubjectIndex:
    """The unique subject ids of a frame, and the subject of each row.

    Attributes
    ----------
    ids
        The ids as given, sorted so that the order of the rows has no effect.
    codes
        Each row's index in ``ids``, or -1 for an entirely empty row.
    """

    ids: pd.Index
    codes: Int[np.ndarray, " rows"]


def index_subjects(data: pd.DataFrame, column: Hashable) -> SubjectIndex:
    """Factorize the subject ids in `column`, and raise if a nonempty row has no id."""
    check_frame(data)
    values = get_column(data, column, role="subject id")
    try:
        codes, ids = pd.factorize(values, sort=True)
    except TypeError as error:
        raise ValueError(
            f"The subject ids in {column!r}, such as {values.iloc[0]!r}, cannot be sorted. "
            "Use numbers or text."
        ) from error
    if ids.dtype.kind == "f" and len(ids):
        magnitude = np.abs(ids.to_numpy()).max()
        if magnitude >= 2.0 ** (np.finfo(magnitude).nmant + 1):
            raise ValueError(
                f"The subject ids in {column!r} are floats as large as {magnitude:.0f}, where "
                "different ids round to one value. Read the column as text or as 'Int64'."
            )
    is_blank_id = _is_blank(ids.to_series())
    if is_blank_id.any():
        renumbered = np.where(is_blank_id, -1, np.cumsum(~is_blank_id) - 1)
        codes, ids = np.append(renumbered, -1)[codes], ids[~is_blank_id]

    is_missing_id = codes < 0
    if is_missing_id.any():
        blank_cells = [_is_blank(cells) for _, cells in data[is_missing_id].items()]
        is_missing_id[is_missing_id] = ~np.all(blank_cells, axis=0)
    if is_missing_id.any():
        raise ValueError(
            f"The subject id {column!r} is missing in {describe_rows(data, is_missing_id)}. "
            "Fill in the ids or drop those rows."
        )
    if ids.empty:
        raise ValueError("Every row of the data is empty. Pass a frame with one row per visit.")
    _raise_if_summary_row(data, column, ids, codes)
    return SubjectIndex(ids.rename(column), codes)


def _raise_if_summary_row(
    data: pd.DataFrame, column: Hashable, ids: pd.Index, codes: Int[np.ndarray, " rows"]
) -> None:
    """Raise on a spreadsheet's row of totals, which would be read as an outlying subject."""
    if ids.dtype.kind != "O" or len(ids) == 1:
        return
    for code in np.flatnonzero(np.bincount(codes[codes >= 0]) == 1):
        if _SUMMARY_LABEL_PATTERN.fullmatch(str(ids[code])):
            raise ValueError(
                f"The subject id {column!r} is {ids[code]!r} in "
                f"{describe_rows(data, codes == code)}, which looks like a summary of the other "
                "rows. Drop that row, or give the subject another id."
            )


def convert_to_pandas(data: Any) -> Any:
    """Convert a polars or Arrow table to a pandas DataFrame; return anything else unchanged."""
    if isinstance(data, pd.DataFrame):
        return data
    table = nw.from_native(data, eager_only=True, pass_through=True)
    return table.to_pandas() if isinstance(table, nw.DataFrame) else data


def check_frame(data: pd.DataFrame) -> None:
    """Raise unless `data` is a DataFrame with rows and distinct column names."""
    if not isinstance(data, pd.DataFrame):
        raise ValueError(
            "The data must be a pandas DataFrame, or an eager polars or Arrow table, with one row "
            f"per visit, not {type(data).__name__}."
        )
    if len(data) == 0:
        raise ValueError("The data has no rows. Pass a frame with one row per visit.")
    if isinstance(data.columns, pd.MultiIndex):
        raise ValueError(
            "The data has MultiIndex columns, such as "
            f"{format_values(data.columns, max_count=3)}. If the last level is the visit, "
            "put the ids in the index and reshape to one row per visit with "
            "data.stack(future_stack=True).reset_index(). Otherwise flatten the names with "
            "data.set_axis(['_'.join(map(str, name)).strip('_') for name in data], axis=1)."
        )
    if data.columns.has_duplicates:
        duplicates = data.columns[data.columns.duplicated()].unique()
        raise ValueError(
            f"The data has more than one column named {format_values(duplicates)}. "
            "Rename or drop the duplicates."
        )


def get_column(data: pd.DataFrame, name: Hashable, *, role: str) -> pd.Series:
    """Return the column `name`, or raise with a suggestion. `role` describes it in errors."""
    if name in data.columns:
        column = data[name]
        if column.dtype == object and not all(
            issubclass(kind, Hashable) for kind in set(map(type, column))
        ):
            raise ValueError(
                f"The {role} {name!r} has unhashable values, such as lists. Use numbers or text."
            )
        return column
    names_by_casefold = {str(other).casefold(): str(other) for other in data.columns}
    close_matches = difflib.get_close_matches(str(name).casefold(), names_by_casefold, n=1)
    if name in data.index.names:
        hint = "It is in the index: pass data.reset_index()."
    elif reshape_hint := suggest_reshape(data, name):
        hint = reshape_hint
    elif close_matches:
        hint = f"Did you mean {names_by_casefold[close_matches[0]]!r}?"
    else:
        hint = f"Its columns are {format_values(data.columns, max_count=12)}."
    if load_hint := data.attrs.get("missing_column_hint"):  # set by `load`
        hint += f" {load_hint}"
    raise ValueError(f"The {role} {name!r} is not a column of the data. {hint}")


def suggest_reshape(data: pd.DataFrame, name: Hashable) -> str:
    """Show how to reshape if `data` has one column of `name` for each visit; else return ""."""
    pattern = re.compile(rf"{re.escape(str(name))}([-_. ]|(?=[a-zA-Z]?\d)).+")
    matches = [match for column in data.columns if (match := pattern.fullmatch(str(column)))]
    if len(matches) < 2:
        return ""
    visit_columns = format_values((match[0] for match in matches), max_count=4)
    return (
        f"If {visit_columns} are its visits, the data is wide. "
        "Reshape it to one row per visit with pd.wide_to_long(data.assign(row=range(len(data))), "
        f"{name!r}, i='row', j='visit', sep={matches[0][1]!r}, suffix='.+').reset_index()."
    )


def read_numeric_column(
    data: pd.DataFrame, name: Hashable, *, role: str
) -> Float[np.ndarray, " rows"]:
    """Read a column as float64, with NaN where it is missing.

    The result may share memory with ``data``, so it is read-only.
    """
    column = get_column(data, name, role=role)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if not is_numeric_column(column, role=role):
        unique_values = column.dropna().unique()
        raise_if_time_text(unique_values[:TEXT_SAMPLE_SIZE], name, role=role)
        raise build_text_error(unique_values, name, role=role)
    if column.dtype == np.float64:
        values = column.to_numpy().view()
    else:
        is_present = column.notna().to_numpy()
        values = np.full(len(column), np.nan)
        values[is_present] = column[is_present].to_numpy(dtype=np.float64)
    values.flags.writeable = False
    return values


def read_finite_column(
    data: pd.DataFrame, name: Hashable, *, role: str
) -> Float[np.ndarray, " rows"]:
    """Read a column as float64, and raise on missing or infinite values."""
    values = read_numeric_column(data, name, role=role)
    raise_if_missing(data, ~np.isfinite(values), name, role=role)
    return values


def raise_if_missing(
    data: pd.DataFrame, is_missing: Bool[np.ndarray, " rows"], name: Hashable, *, role: str
) -> None:
    """Raise if any element of `is_missing` is true: rows are never dropped silently."""
    if is_missing.any():
        raise ValueError(
            f"The {role} {name!r} is missing or infinite in {describe_rows(data, is_missing)}. "
            "Fill in those values or drop those rows."
        )


def is_numeric_column(column: pd.Series, *, role: str) -> bool:
    """Whether `column` has numbers or booleans, not labels. Raise on dates and durations."""
    if column.dtype.kind in "biuf":
        return True
    kind = pd.api.types.infer_dtype(column, skipna=True)
    if column.isna().all():
        return True
    if kind in _TIME_INFERRED_TYPES or column.dtype.kind in "mM":
        example = column.dropna().iloc[0]
        raise _build_time_error(example, _get_time_kind(example), column.name, role=role)
    if kind in {"mixed", "mixed-integer"}:
        return all(isinstance(value, int | float | np.number) for value in column.dropna())
    return kind in _NUMERIC_INFERRED_TYPES


def build_text_error(
    values: Iterable[Any], name: Hashable, *, role: str, hint: str = ""
) -> ValueError:
    """Build the error for text in a numeric column, listing unparsable values if there are any."""
    unique_values = pd.Series(list(values), dtype=object)
    unparsable = unique_values[pd.to_numeric(unique_values.map(str), errors="coerce").isna()]
    examples = format_values(unparsable if len(unparsable) else unique_values, max_count=3)
    return ValueError(
        f"The {role} {name!r} holds text, such as {examples}, where numbers are needed. "
        "Convert it with pd.to_numeric, or read the file with the right decimal= and na_values=."
        + hint
    )


def raise_if_time_text(values: Iterable[Any], name: Hashable, *, role: str, hint: str = "") -> None:
    """Raise if the distinct `values` are dates or times as text. `hint` ends the message."""
    if result := find_time_text(values):
        kind, example = result
        raise _build_time_error(example, kind, name, role=role, hint=hint)


def _get_time_kind(value: Any) -> TimeKind:
    if isinstance(value, timedelta | np.timedelta64):
        return "duration"
    return "clock" if isinstance(value, time) else "date"


def _build_time_error(
    example: Any, kind: TimeKind, name: Hashable, *, role: str, hint: str = ""
) -> ValueError:
    """Build the error for a date, time of day or duration, with code that converts it."""
    duration, unit = f"data[{name!r}]", "days"
    if kind == "date":
        duration = f"(pd.to_datetime({duration}) - pd.Timestamp('2020-01-01'))"
        if isinstance(example, str):
            hint = f"Give pd.to_datetime a format=, so that day and month are not swapped. {hint}"
    elif kind == "clock":
        times = f"pd.to_datetime('2020-01-01 ' + {duration}.astype('string'), format='mixed')"
        duration, unit = f"({times} - pd.Timestamp('2020-01-01'))", "hours"
    elif isinstance(example, str):
        duration = f"pd.to_timedelta({duration}.astype(str))"
    return ValueError(
        f"The {role} {name!r} holds dates or time spans, such as {example}. Make it a number in "
        f"a unit you choose, for example {unit}: {duration} / pd.Timedelta({unit}=1). "
        f"{hint}".strip()
    )


def describe_rows(data: pd.DataFrame, row_mask: Bool[np.ndarray, " rows"]) -> str:
    """Format the number of rows in `row_mask` and the index of the first, for a message."""
    count, first = np.count_nonzero(row_mask), format_values([data.index[np.argmax(row_mask)]])
    return f"1 row (index {first})" if count == 1 else f"{count} rows (the first has index {first})"


def format_values(values: Iterable[Any], max_count: int = 6) -> str:
    """Format the first `max_count` values, for a message."""
    values = list(values)
    formatted = [repr(v.item() if isinstance(v, np.generic) else v) for v in values[:max_count]]
    return ", ".join(formatted + ["..."] * (len(values) > max_count))


def _is_blank(cells: pd.Series) -> Bool[np.ndarray, " rows"]:
    is_missing = cells.isna().to_numpy()
    if cells.dtype.kind in "biufmM":
        return is_missing
    return is_missing | np.array(
        [isinstance(c, str) and not c.strip() for c in cells.tolist()], bool
    )
