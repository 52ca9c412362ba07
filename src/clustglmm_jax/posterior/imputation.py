"""The posterior predictive of the outcome values that are missing from the fitted data."""

import warnings

import numpy as np
import pandas as pd
from jaxtyping import Bool

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.frames import describe_rows, index_subjects
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.posterior.prediction import (
    PredictionSummarizer,
    Predictor,
    concatenate_tables,
    draw_subjects,
    get_subject_indices,
    tabulate_predictions,
)
from clustglmm_jax.posterior.rows import OutcomeRows


def impute_missing_outcomes(
    dataset: PreparedDataset,
    predictor: Predictor,
    summarizer: PredictionSummarizer,
    rule: QuadratureRule,
    clusters: list[int | None],
) -> pd.DataFrame:
    """Tabulate the predictive distribution of each missing value, for each of `clusters`."""
    design, data = dataset.design, dataset.frame
    codes = index_subjects(data, design.subject).codes
    row_masks = {}
    for regression in design.regressions:
        if (is_imputed := _find_imputable_rows(regression, data, codes >= 0)).any():
            row_masks[regression.name] = is_imputed
    if not row_masks:
        key_columns = [
            *["position"] * (not data.index.is_unique),
            "outcome",
            *["cluster"] * (clusters != [None]),
        ]
        value_columns = (
            range(len(predictor.draws.weights))
            if summarizer.as_draws
            else ("estimate", "lower", "upper")
        )
        empty = pd.DataFrame(
            columns=[*key_columns, *value_columns], index=pd.RangeIndex(0), dtype=float
        )
        return concatenate_tables([empty], data.index, as_draws=summarizer.as_draws)

    given = data[np.isin(codes, codes[np.any(list(row_masks.values()), axis=0)])]
    tables = []
    for cluster in clusters:
        # Outcomes share the subjects' draws, so each draw is one coherent completed data set.
        subjects = draw_subjects(predictor.rng, design, given, predictor.draws, rule, cluster)
        for name, is_imputed in row_masks.items():
            rows = data[is_imputed]
            known_subjects = subjects, get_subject_indices(subjects, rows, design.subject)
            table = tabulate_predictions(
                predictor,
                summarizer,
                OutcomeRows.from_frame(design, name, rows),
                cluster,
                known_subjects,
            )
            table.insert(0, "outcome", name)
            if not data.index.is_unique:  # so `row` is ambiguous
                table.insert(0, "position", np.flatnonzero(is_imputed))
            tables.append(table.set_axis(np.flatnonzero(is_imputed)))
    return concatenate_tables(tables, data.index, as_draws=summarizer.as_draws)


def _find_imputable_rows(
    regression: Regression, data: pd.DataFrame, has_subject: Bool[np.ndarray, " row"]
) -> np.ndarray:
    """Mark the rows where the outcome is missing and the fitted design can be computed."""
    is_missing = np.isnan(regression.read_response(data)) & has_subject
    is_imputable = is_missing & data[regression.variables].notna().all(axis=1).to_numpy()
    is_imputable[is_imputable] = _find_computable_rows(regression, data[is_imputable])
    if (is_skipped := is_missing & ~is_imputable).any():
        warnings.warn(
            f"{regression.name!r} is not imputed in {describe_rows(data, is_skipped)}: a covariate "
            "is missing there, has a level at which the outcome was never observed, or is out of "
            "its term's range.",
            stacklevel=5,
        )
    return is_imputable


def _find_computable_rows(regression: Regression, rows: pd.DataFrame) -> Bool[np.ndarray, " row"]:
    """Mark the rows whose predictors raise no error, by bisection."""
    try:
        regression.build_predictors(rows)
    except ValueError:
        if len(rows) <= 1:
            return np.zeros(len(rows), bool)
        halves = rows.iloc[: len(rows) // 2], rows.iloc[len(rows) // 2 :]
        return np.concatenate([_find_computable_rows(regression, half) for half in halves])
    return np.ones(len(rows), bool)
