"""The columns of a fitted frame that are saved: those that the model reads or the caller lists."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import pandas as pd

from clustglmm_jax.design.design import Design
from clustglmm_jax.design.formulas.parser import list_formula_columns
from clustglmm_jax.design.frames import get_column
from clustglmm_jax.design.levels import Level, normalize_level

_HINT_KEY = "missing_column_hint"  # of `DataFrame.attrs`; `get_column` appends it to its error
_HINT = (
    "This fit was loaded from a file, which holds only the columns that the model reads and those "
    "listed in save(path, columns=[...]). List the column when saving the original fit, or pass "
    "data= where the method takes it."
)


def list_model_columns(design: Design) -> list[Hashable]:
    """List the columns that `design` reads, or that fitting its model again would."""
    names: list[Hashable] = [design.subject]
    for regression in design.regressions:
        formulas = filter(
            None, (regression.outcome.cluster, regression.outcome.fixed, regression.outcome.random)
        )
        names += [
            regression.name,
            *regression.variables,
            *(x for text in formulas for x in list_formula_columns(text)),
        ]
    return names


def select_columns(frame: pd.DataFrame, names: Collection[Hashable]) -> pd.DataFrame:
    """Keep the columns in `names`, in the order of `frame`."""
    return frame.loc[:, [name in names for name in frame.columns.get_level_values(0)]]


def select_saved_data(
    frame: pd.DataFrame, design: Design, columns: Any, *, keep_index: bool
) -> pd.DataFrame:
    """Reduce `frame` to the model's columns and `columns`, without labels that no row uses."""
    is_single = isinstance(columns, str) or not isinstance(columns, Iterable)
    extra_columns = [] if columns is None else [columns] if is_single else list(columns)
    for name in extra_columns:
        if not isinstance(name, Hashable):
            raise ValueError(f"columns must be a column name or a list of them, not {columns!r}.")
        if name not in frame.columns and name in frame.index.names:
            raise ValueError(f"columns lists {name!r}, which is in the index. Pass index=True.")
        if name not in frame.columns:
            get_column(frame, name, role="listed column")  # raises, with the closest name

    saved = select_columns(frame, {*list_model_columns(design), *extra_columns}).copy()
    levels = {regression.name: regression.levels or () for regression in design.regressions}
    for name, column in saved.select_dtypes("category").items():
        # An unobserved step of an ordered scale is part of the scale.
        if not (name in extra_columns and column.cat.ordered and name != design.subject):
            saved[name] = drop_unused_categories(column.array, levels.get(name, ()))
    if not keep_index and not _is_index_redundant(saved):
        # Counting from the end keeps `.loc` from taking a position for an omitted numeric label.
        start = -len(saved) if saved.index.dtype.kind in "iuf" else 0
        return saved.set_axis(pd.RangeIndex(start, start + len(saved)))
    index_levels = [drop_unused_categories(level) for level in _split_index(saved.index)]
    return saved.set_axis(index_levels if len(index_levels) > 1 else index_levels[0])


def drop_unused_categories(values: Any, levels: Collection[Level] = ()) -> Any:
    """Drop the categories that neither occur nor are in `levels`, such as excluded subjects."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return values
    is_kept = values.categories.isin(values.unique())
    return values.set_categories(
        values.categories[
            is_kept | [normalize_level(label) in levels for label in values.categories]
        ]
    )


def has_omitted_columns(frame: pd.DataFrame, saved: pd.DataFrame) -> bool:
    """Whether `saved` lacks columns of `frame`, or `frame` lacks some since an earlier save."""
    return saved.shape != frame.shape or _HINT_KEY in frame.attrs


def mark_omitted_columns(frame: pd.DataFrame) -> None:
    frame.attrs[_HINT_KEY] = _HINT


def _is_index_redundant(saved: pd.DataFrame) -> bool:
    """Whether each index level is an unnamed row number or a copy of a saved column."""
    return all(
        level.dtype.kind in "iu"
        if level.name is None
        else level.name in saved.columns and level.tolist() == saved[level.name].tolist()
        for level in _split_index(saved.index)
    )


def _split_index(index: pd.Index) -> list[pd.Index]:
    return [index.get_level_values(level) for level in range(index.nlevels)]
