"""Draw outcomes from given parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clustglmm_jax.design.design import Design
from clustglmm_jax.design.ids import read_subjects
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.design.responses import decode_response
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.rows import OutcomeRows, draw_clusters, draw_new_subjects

_KINDS_WITH_LEVEL_AXIS = {"ordinal": ["cutpoints"], "categorical": ["beta", "fixed"]}


def simulate_outcomes(
    rng: np.random.Generator, design: Design, data: pd.DataFrame, draw: Draws
) -> tuple[pd.DataFrame, pd.Series]:
    subjects, draws = read_subjects(data, design.subject), draw.select_draws(None)
    has_subject = subjects.codes >= 0
    codes = subjects.codes[has_subject]
    clusters = draw_clusters(rng, draws.weights[:, None].repeat(len(subjects.ids), 1))
    latent = draw_new_subjects(rng, design, draws, clusters).select_rows(codes)
    result = data.copy()
    for regression in design.regressions:
        rows, values = (
            OutcomeRows.from_frame(design, regression.name, data[has_subject]),
            np.full(len(data), np.nan),
        )
        values[has_subject] = rows.sample(rng, draws, latent)[0]
        result[regression.name] = decode_response(values, regression.support, regression.levels)
    return result, pd.Series(clusters[0] + 1, subjects.ids, name="cluster")


def add_implied_levels(
    outcomes: Mapping[str, Outcome], data: pd.DataFrame, params: Mapping[str, Any]
) -> dict[str, Outcome]:
    """Number the categories from 0 where neither the outcome nor the data names them."""
    completed = dict(outcomes)
    for name, outcome in outcomes.items():
        if outcome.levels is None and (name not in data.columns or data[name].isna().all()):
            kinds = _KINDS_WITH_LEVEL_AXIS.get(outcome.family, [])
            shapes = [
                np.shape(params[key]) for kind in kinds if (key := f"{kind}_{name}") in params
            ]
            if shapes and shapes[0]:
                completed[name] = replace(outcome, levels=range(shapes[0][-1] + 1))
    return completed
