"""Bootstrap samples of subjects, as `fit_many` takes them."""

import numpy as np
import pandas as pd

from clustglmm_jax._validation import check_memory, validate_integer
from clustglmm_jax.design.frames import convert_to_pandas
from clustglmm_jax.design.ids import read_subjects


def resample_subjects(
    data: pd.DataFrame, count: int, *, subject: str, seed: int = 0
) -> dict[int, pd.DataFrame]:
    """Draw `count` data sets of whole subjects, with replacement.

    Each has as many subjects as `data`. They are numbered from 1 in the column `subject`, so that
    two copies of one subject count as two. The rows keep their index labels.
    """
    data, count = convert_to_pandas(data), validate_integer("count", count, 1)
    codes = read_subjects(data, subject).codes
    check_memory(count * int(data.memory_usage().sum()), f"{count} data sets", "Lower count.")
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    row_counts = np.bincount(codes[order])
    rows_by_subject = np.split(order, np.cumsum(row_counts)[:-1])

    def draw_sample() -> pd.DataFrame:
        selected = rng.integers(len(row_counts), size=len(row_counts))
        sample = data.iloc[np.concatenate([rows_by_subject[code] for code in selected])].copy()
        sample[subject] = np.arange(1, len(selected) + 1).repeat(row_counts[selected])
        return sample

    return {index: draw_sample() for index in range(count)}
