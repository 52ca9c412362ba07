"""Look up subject ids, and detect those that differ only in spelling."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from clustglmm_jax.design.frames import SubjectIndex, describe_rows, format_values, index_subjects
from clustglmm_jax.design.text import find_missing_markers, normalize_text

# What `str` appends to an integer-valued float or to a date at midnight.
_TYPE_SUFFIX = re.compile(r"(?<=\d)(\.0| 00:00:00)$")


def read_subjects(data: pd.DataFrame, column: Hashable) -> SubjectIndex:
    """Index the subjects of a frame from the user, and check the spelling of their ids.

    `index_subjects` alone is for rows that have passed this check or come from a saved fit.
    """
    subjects = index_subjects(data, column)
    ids = subjects.ids
    if ids.dtype.kind in "biufmM":
        return subjects
    values = ids.tolist()
    markers = find_missing_markers(values)
    if markers and any(len(str(value)) != 2 for value in values):  # "NA" is a country code
        rows = describe_rows(data, subjects.codes == values.index(markers[0]))
        raise ValueError(
            f"The subject id {column!r} is {markers[0]!r} in {rows}, which looks like a missing "
            "value. Fill in the ids or drop those rows. If it is a real id, rename it."
        )
    if pair := _find_spelling_variants([], values):
        column_code = f"data[{column!r}]"
        merge_code = f"{column_code}.astype(str).str.strip().str.lower()"
        if pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").notna().all():
            merge_code = f"pd.to_numeric({column_code})"
        elif len({str(value).strip().lower() for value in pair}) > 1:
            merge_code = f"{column_code}.astype(object).replace({pair[1]!r}, {pair[0]!r})"
        raise ValueError(
            f"The subject ids in {column!r} include {format_values(pair[:1])} and "
            f"{format_values(pair[1:])}, which differ only in case, spaces or type. "
            "If they are one subject, give them one "
            f"spelling, for example with {merge_code}. Otherwise number the subjects with "
            f"{column_code}.factorize()[0]."
        )
    return subjects


def match_ids(known: pd.Index, requested: pd.Index) -> Int[np.ndarray, " requested"]:
    """Return each requested id's index in `known`, or -1 for a new subject.

    An id that differs from a known one only in case, spaces or type is an error.
    """
    indices = known.astype(object).get_indexer(requested.astype(object))
    unknown_ids = requested[indices < 0].tolist()
    if unknown_ids and (pair := _find_spelling_variants(known.tolist(), unknown_ids)):
        raise ValueError(
            f"The subject id {requested.name!r} is {format_values(pair[1:])} here but "
            f"{format_values(pair[:1])} among the known subjects, which differs only in case, "
            "spaces or type. Give both one spelling and dtype, or give a different subject a "
            "clearly different id."
        )
    return indices


def locate_ids(known_ids: pd.Index, ids: Any) -> Int[np.ndarray, " chosen"]:
    """Return the index in `known_ids` of one id or several; raise ValueError for an unknown one."""
    requested = list(ids) if pd.api.types.is_list_like(ids) else [ids]
    index = pd.Index(requested, dtype=object, tupleize_cols=False)
    indices = known_ids.get_indexer(index)
    if not requested or (indices < 0).any():
        raise ValueError(
            f"There is no subject {format_values(index[indices < 0]) or 'in an empty list'}. "
            f"The ids are {format_values(known_ids[:7])}."
        )
    return indices


def _find_spelling_variants(accepted: list, candidates: list) -> tuple | None:
    """Return an id and the first of `candidates` that is another spelling of it."""
    values = accepted + candidates
    keys: list = [_TYPE_SUFFIX.sub("", normalize_text(value)) for value in values]
    key_lists = [keys]
    is_text = [isinstance(value, str) for value in values]
    if any(is_text) and not all(is_text):
        # A parser that reads "007" as a number gives 7. As text, "007" and "7" are distinct.
        numeric_keys = {key for key, is_string in zip(keys, is_text, strict=True) if not is_string}
        key_lists.append(
            [key.lstrip("0") if key.lstrip("0") in numeric_keys else key for key in keys]
        )
    for keys in key_lists:
        first_indices: dict[str, int] = {}
        for index, key in enumerate(keys):
            first_index = first_indices.setdefault(key, index)
            if first_index != index and index >= len(accepted):
                return values[first_index], values[index]
    return None
