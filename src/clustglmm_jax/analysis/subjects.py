"""Subject-level columns, from a long or a subject-level table."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from clustglmm_jax.design.frames import check_frame, convert_to_pandas, format_values, get_column
from clustglmm_jax.design.ids import match_ids, read_subjects


def build_subject_table(
    data: pd.DataFrame, ids: pd.Index, columns: Iterable[Hashable], *, role: str
) -> pd.DataFrame:
    """Return one row for each of `ids`. ``ids.name`` is the id column or index of `data`.

    A value may appear in only some of a subject's rows. It is missing if it appears in none.
    """
    check_frame(data := convert_to_pandas(data))
    if ids.name in data.index.names and ids.name not in data.columns:
        data = data.reset_index(ids.name)
    subjects = read_subjects(data, ids.name)
    if not subjects.ids.isin(ids).any():
        raise ValueError(
            f"The ids in {ids.name!r}, such as {format_values(subjects.ids, max_count=3)}, "
            f"match none of the fitted ones, such as {format_values(ids, max_count=3)}. "
            "Give both the same type and spelling."
        )
    subject_indices = np.append(match_ids(ids, subjects.ids), -1)[subjects.codes]
    table = pd.DataFrame(index=pd.RangeIndex(len(ids)))
    for name in columns:
        column = get_column(data, name, role=role).set_axis(subject_indices)
        column = column[(subject_indices >= 0) & column.notna().to_numpy()]
        first_values = column[~column.index.duplicated()]
        is_different = column.to_numpy() != first_values.reindex(column.index).to_numpy()
        if is_different.any():
            varying_indices = column.index[is_different].unique()
            example_values = column.loc[varying_indices[0]].unique()
            raise ValueError(
                f"The {role} {name!r} varies within {len(varying_indices)} of the subjects: "
                f"{format_values(ids[varying_indices[:1]])} has "
                f"{format_values(example_values, max_count=3)}. "
                "It needs one value for each subject. Choose one, such as the first with "
                f"data=data.groupby({ids.name!r}).first()."
            )
        table[name] = first_values
    return table.set_axis(ids)


def describe_subjects(ids: pd.Index) -> str:
    """Format the number of `ids` and the first three, for a message."""
    return f"{len(ids)} subject{'s' * (len(ids) != 1)} ({format_values(ids, max_count=3)})"
