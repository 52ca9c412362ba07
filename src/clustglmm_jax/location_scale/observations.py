"""Convert a DataFrame to validated arrays, with each subject's rows contiguous."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax.design.formulas.aliasing import (
    build_estimable_matrix,
    drop_aliased_columns,
    warn_of_aliased_columns,
)
from clustglmm_jax.design.formulas.parser import split_formula
from clustglmm_jax.design.formulas.terms import Terms, learn_terms
from clustglmm_jax.design.frames import (
    convert_to_pandas,
    format_values,
    read_finite_column,
    read_numeric_column,
)
from clustglmm_jax.design.ids import read_subjects
from clustglmm_jax.design.replication import check_random_intercept
from clustglmm_jax.design.responses import encode_response, validate_response
from clustglmm_jax.location_scale.extension import ExtensionTrace, ModelExtension

MAX_TERMS = 12
"""The maximum number of coefficients. Time and memory grow as its fourth power."""


class Observations(NamedTuple):
    """The rows with an observed outcome, sorted by subject.

    Attributes
    ----------
    row_counts
        Each subject's number of rows, which may be 0.
    columns, covariates
        What an extension reads, by row and by subject.
    """

    row_counts: Int[np.ndarray, " subjects"]
    y: Float[np.ndarray, " rows"]
    X: Float[np.ndarray, "rows terms"]
    columns: dict[str, Float[np.ndarray, " rows"]]
    covariates: dict[str, Float[np.ndarray, " subjects"]]

    def select_subjects(self, subject_indices: Int[np.ndarray, " chosen"]) -> "Observations":
        """Keep the subjects at these indices."""
        row_counts = self.row_counts[subject_indices]
        shifts = np.cumsum(self.row_counts)[subject_indices] - np.cumsum(row_counts)
        rows = np.arange(row_counts.sum()) + np.repeat(shifts, row_counts)
        return Observations(
            row_counts,
            self.y[rows],
            self.X[rows],
            {name: column[rows] for name, column in self.columns.items()},
            {name: column[subject_indices] for name, column in self.covariates.items()},
        )


@dataclass(frozen=True)
class LocationScaleDesign:
    """Which columns the model reads and how it codes them, learned once from the fitted data."""

    outcome: str
    subject: Any
    terms: Terms
    added_terms: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return self.terms.names + self.added_terms

    def list_terms(self) -> list[tuple[str, Terms]]:
        """List the formula's terms with the name of its outcome."""
        return [(self.outcome, self.terms)]

    def read_observations(self, data: pd.DataFrame) -> tuple[pd.Index, Observations]:
        """Read the subjects' ids and observations from any frame."""
        data = convert_to_pandas(data)
        return self._group_rows(data, *_read_outcome(data, self.outcome, self.subject))

    def read_rows(self, data: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Read the formula's design and the extension's columns."""
        columns = {name: read_finite_column(data, name, role="covariate") for name in self.columns}
        return build_estimable_matrix([self.terms], data), columns

    def to_dict(self) -> dict[str, Any]:
        """Describe the design in JSON-safe values."""
        return {**vars(self), "terms": self.terms.to_dict()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        name_lists = [tuple(stored[key]) for key in ("added_terms", "columns", "covariates")]
        return cls(
            stored["outcome"], stored["subject"], Terms.from_dict(stored["terms"]), *name_lists
        )

    def _group_rows(
        self,
        data: pd.DataFrame,
        ids: pd.Index,
        codes: np.ndarray,
        y: np.ndarray,
        observed_rows: Any,
    ) -> tuple[pd.Index, Observations]:
        X, columns = self.read_rows(data.iloc[observed_rows])
        covariates = {
            name: _read_subject_covariate(data, name, ids, codes) for name in self.covariates
        }
        codes, y = codes[observed_rows], y[observed_rows]
        is_sorted = (codes[1:] >= codes[:-1]).all()
        order = slice(None) if is_sorted else np.argsort(codes, kind="stable")
        # Copies, so that a later change to the caller's frame cannot reach the fit.
        columns = {name: column[order].copy() for name, column in columns.items()}
        row_counts = np.bincount(codes, minlength=len(ids))
        return ids, Observations(row_counts, y[order].copy(), X[order], columns, covariates)


def learn_design(
    formula: str, subject: Any, extension: ModelExtension | None, data: pd.DataFrame
) -> tuple[LocationScaleDesign, pd.Index, Observations, str]:
    """Return the design that `data` determines, its ids and rows, and the extension's digest."""
    outcome, right_side = split_formula(formula)
    data = convert_to_pandas(data)
    ids, codes, y, observed_rows = _read_outcome(data, outcome, subject)
    validate_response(y, outcome, "real")
    rows = data.iloc[observed_rows]
    (terms,) = drop_aliased_columns([learn_terms(right_side, rows, data)], rows)
    trace = ExtensionTrace() if extension is None else extension.trace_functions(len(terms.names))
    design = LocationScaleDesign(
        outcome, subject, terms, trace.added_terms, trace.columns, trace.covariates
    )
    if not design.names:
        raise ValueError(f"The formula {formula!r} has no terms. Write '1' for an intercept alone.")
    if len(design.names) > MAX_TERMS:
        raise ValueError(
            f"The model has {len(design.names)} terms ({format_values(design.names)}), and at most "
            f"{MAX_TERMS} are allowed, since each varies by subject. Drop terms or merge levels."
        )
    if repeated := set(terms.names) & set(design.added_terms):
        raise ValueError(
            f"The formula already has the term {format_values(repeated)}. Rename it in terms=."
        )
    ids, observations = design._group_rows(data, ids, codes, y, observed_rows)
    if np.count_nonzero(observations.row_counts) < 2:
        raise ValueError(
            f"Only one subject in {subject!r} has an observed outcome. The model describes how "
            "subjects differ, so it needs at least two."
        )
    hint = "fit Model with Outcome('gaussian', random='0') instead"
    check_random_intercept(
        outcome, terms, rows, y[observed_rows], codes[observed_rows], residual="σ", hint=hint
    )
    warn_of_aliased_columns(outcome, [terms])
    return design, ids, observations, trace.digest


def _read_outcome(
    data: pd.DataFrame, outcome: str, subject: Any
) -> tuple[pd.Index, np.ndarray, np.ndarray, Any]:
    """Read ids, codes and outcome, and select the observed rows: all of them without a copy."""
    subjects = read_subjects(data, subject)
    y = encode_response(data, outcome, "real", None)
    is_missing = np.isnan(y)
    return subjects.ids, subjects.codes, y, ~is_missing if is_missing.any() else slice(None)


def _read_subject_covariate(
    data: pd.DataFrame, name: str, ids: pd.Index, codes: np.ndarray
) -> Float[np.ndarray, " subjects"]:
    values = pd.Series(read_numeric_column(data, name, role="subject covariate")[codes >= 0])
    extremes = values.groupby(codes[codes >= 0]).agg(["min", "max"])
    low, high = extremes.to_numpy().T
    if (is_invalid := ~np.isfinite(low) | (low != high)).any():
        index = np.argmax(is_invalid)
        raise ValueError(
            f"The subject covariate {name!r} must have one finite value for each subject, but "
            f"runs from {low[index]} to {high[index]} for subject {format_values([ids[index]])} "
            f"({is_invalid.sum()} such subjects). Give each subject one value, such as the first."
        )
    return low
