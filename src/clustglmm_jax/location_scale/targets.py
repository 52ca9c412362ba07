"""Read the rows to be predicted, and match them with known or new subjects."""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax.design.frames import (
    check_frame,
    convert_to_pandas,
    read_finite_column,
)
from clustglmm_jax.design.ids import match_ids, read_subjects
from clustglmm_jax.location_scale.observations import LocationScaleDesign, Observations


class PredictionRows(NamedTuple):
    """Rows to be predicted, and their subjects.

    Attributes
    ----------
    row_labels
        The index of the frame.
    row_subjects
        Each row's subject in ``observations``.
    known_indices
        Each of those subjects' index among the known ones, or -1 for a new one.
    """

    row_labels: pd.Index
    X: Float[np.ndarray, "rows terms"]
    columns: dict[str, Float[np.ndarray, " rows"]]
    row_subjects: Int[np.ndarray, " rows"]
    observations: Observations
    known_indices: Int[np.ndarray, " subjects"]


def read_targets(
    design: LocationScaleDesign,
    ids: pd.Index,
    known: Observations,
    data: pd.DataFrame,
    *,
    needs_ids: bool,
) -> PredictionRows:
    """Read ``data``. New subjects with the same covariates are one subject, who has no rows."""
    check_frame(data := convert_to_pandas(data))
    if needs_ids or design.subject in data.columns or design.subject in data.index.names:
        subjects = read_subjects(data, design.subject)
        is_used = subjects.codes >= 0
        matches = match_ids(ids, subjects.ids)[subjects.codes[is_used]]
    else:
        is_used = data.notna().any(axis=1).to_numpy() | data.isna().all(axis=None)
        matches = np.full(is_used.sum(), -1)
    data, is_new = data[is_used], matches < 0

    row_subjects = np.empty(len(data), dtype=int)
    known_indices, row_subjects[~is_new] = np.unique(matches[~is_new], return_inverse=True)
    observations = known.select_subjects(known_indices)
    if is_new.any():
        covariates = [
            read_finite_column(data[is_new], name, role="subject covariate")
            for name in design.covariates
        ]
        profiles = np.column_stack([*covariates, np.zeros(is_new.sum())])
        profiles, profile_indices = np.unique(profiles, axis=0, return_inverse=True)
        row_subjects[is_new] = len(known_indices) + profile_indices
        known_indices = np.append(known_indices, np.full(len(profiles), -1))
        observations = observations._replace(
            row_counts=np.append(observations.row_counts, np.zeros(len(profiles), dtype=int)),
            covariates={
                name: np.append(observations.covariates[name], values)
                for name, values in zip(design.covariates, profiles.T, strict=False)
            },
        )
    return PredictionRows(
        data.index.to_flat_index(),
        *design.read_rows(data),
        row_subjects,
        observations,
        known_indices,
    )


def merge_given_subjects(
    ids: pd.Index, fitted: Observations, given_ids: pd.Index, given: Observations
) -> tuple[pd.Index, Observations, Int[np.ndarray, " kept"]]:
    """Append `given` to the fitted subjects that it does not replace; also return their indices."""
    kept_indices = np.setdiff1d(np.arange(len(ids)), match_ids(ids, given_ids))
    merged = jax.tree.map(
        lambda *arrays: np.concatenate(arrays), fitted.select_subjects(kept_indices), given
    )
    return ids[kept_indices].astype(object).append(given_ids.astype(object)), merged, kept_indices
