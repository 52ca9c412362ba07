"""Cluster probabilities of subjects, with the random effects integrated out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from clustglmm_jax._validation import check_memory
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import format_values, index_subjects
from clustglmm_jax.design.layout import Layout
from clustglmm_jax.design.times import TimeAxis
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.diagnostics import compute_interval_tails
from clustglmm_jax.posterior.flags import NOT_CONVERGED, flag_table
from clustglmm_jax.posterior.likelihood import build_new_data_layout
from clustglmm_jax.posterior.subjects import (
    build_assignment_table,
    build_probability_table,
    build_subject_coordinate,
)

_MAX_DYNAMIC_ROWS = 5_000_000


def compute_cluster_posteriors(
    layout: Layout, draws: Draws, rule: QuadratureRule, *, refine_all: bool = False
) -> tuple[Float[np.ndarray, "draw id cluster"], Float[np.ndarray, "draw id"]]:
    """Return each subject's cluster probabilities and log-likelihood under each draw."""
    draw_count, quadrature = len(draws.weights), layout.quadrature
    size_bytes = 8 * draws.weights.size * len(layout.ids)
    check_memory(size_bytes, f"{draw_count} draws of each subject's probabilities", "Lower draws=.")
    probabilities = draws.weights[:, None].repeat(len(layout.ids), 1)
    log_likelihood = np.zeros(probabilities.shape[:2])
    observed_indices = np.flatnonzero(layout.observed)
    for subject_slice in quadrature.split_subjects(draws):
        log_joint = quadrature.compute_log_joint(
            draws, rule, refine_all=refine_all, subject_slice=subject_slice
        ).mT
        log_marginal = logsumexp(log_joint, axis=2, keepdims=True)
        if not np.isfinite(log_marginal).all():
            is_finite = np.isfinite(log_marginal).all((0, 2))
            subject_id = format_values(layout.ids[observed_indices[subject_slice][~is_finite][:1]])
            raise ValueError(
                f"The log-likelihood of subject {subject_id} is not finite in any of the "
                f"{draws.weights.shape[1]} clusters. Check its outcome and covariate values for "
                "wrong units."
            )
        probabilities[:, observed_indices[subject_slice]] = np.exp(log_joint - log_marginal)
        log_likelihood[:, observed_indices[subject_slice]] = log_marginal[..., 0]
    return probabilities, log_likelihood


@dataclass(frozen=True, eq=False, repr=False)
class Classification:
    """Cluster probabilities with the random effects integrated out.

    The tables have a row for each subject or, if `dynamic`, for each row of the data.

    Attributes
    ----------
    probabilities, assignments
        Posterior means, and the most probable cluster with its probability.
    draws
        The probabilities under each posterior draw.
    deviance, subject_deviance
        ``−2 log p(y)`` under each draw, in total and for each subject.
    converged
        Whether the fit has converged.
    """

    _probability_draws: Float[np.ndarray, "draw row cluster"]
    _log_likelihood: Float[np.ndarray, "draw id"]
    _index: pd.Index
    _ids: pd.Index
    _is_observed: Bool[np.ndarray, " row"]
    converged: bool = True

    @property
    def dynamic(self) -> bool:
        return self._index is not self._ids

    @cached_property
    def probabilities(self) -> pd.DataFrame:
        return build_probability_table(self._probability_draws.mean(0), self._index)

    @cached_property
    @flag_table
    def assignments(self) -> pd.DataFrame:
        return build_assignment_table(self.probabilities, self._is_observed)

    @cached_property
    def draws(self) -> xr.DataArray:
        ids = build_subject_coordinate(self._index.get_level_values(0))
        axis = "visit" if self.dynamic else "subject"
        coords = {"subject": (axis, ids), "cluster": self.probabilities.columns.to_numpy()}
        return xr.DataArray(
            self._probability_draws, coords, ("draw", axis, "cluster"), "probabilities"
        )

    @cached_property
    def subject_deviance(self) -> xr.DataArray:
        coords = {"subject": build_subject_coordinate(self._ids)}
        return xr.DataArray(-2 * self._log_likelihood, coords, ("draw", "subject"), "deviance")

    @cached_property
    def deviance(self) -> xr.DataArray:
        return self.subject_deviance.sum("subject")

    @flag_table
    def intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate each probability with its equal-tailed interval, in one row for each cluster."""
        lower, upper = np.quantile(self._probability_draws, compute_interval_tails(level), axis=0)
        table = self.probabilities.stack().to_frame("estimate")
        return table.assign(lower=lower.ravel(), upper=upper.ravel())

    def __repr__(self) -> str:
        prefix = "" if self.converged else f"{NOT_CONVERGED}. "
        return (
            f"{prefix}Classification under {len(self._probability_draws)} draws; mean deviance "
            f"{float(self.deviance.mean()):.1f}\n{self.probabilities.round(3)}"
        )


def classify_subjects(
    layout: Layout, draws: Draws, rule: QuadratureRule, *, refine_all: bool
) -> Classification:
    probabilities, log_likelihood = compute_cluster_posteriors(
        layout, draws, rule, refine_all=refine_all
    )
    return Classification(probabilities, log_likelihood, layout.ids, layout.ids, layout.observed)


def classify_visits(
    design: Design,
    data: pd.DataFrame,
    time: str | None,
    draws: Draws,
    rule: QuadratureRule,
    *,
    refine_all: bool,
) -> Classification:
    """Classify every subject after each visit, by treating each history as a subject."""
    build_new_data_layout(design, data)  # so that errors count and name the user's rows
    subjects = index_subjects(data, design.subject)
    data, codes = data[subjects.codes >= 0], subjects.codes[subjects.codes >= 0]
    times = np.zeros(len(data))
    if time is not None:
        times = TimeAxis.from_finite_column(data, time).values
    order = np.lexsort([times, codes])
    lengths = pd.Series(codes[order]).groupby(codes[order]).cumcount().to_numpy() + 1
    if lengths.sum() > _MAX_DYNAMIC_ROWS:
        raise ValueError(
            f"The histories up to each visit have {lengths.sum():,} rows in all, and the limit is "
            f"{_MAX_DYNAMIC_ROWS:,}. Pass fewer subjects or visits, or leave out dynamic=True."
        )
    history_indices = np.repeat(np.arange(len(order)), lengths)
    lag = np.arange(len(history_indices)) - (np.cumsum(lengths) - lengths)[history_indices]
    histories = data.iloc[order[history_indices - lag]].assign(
        **{design.subject: order[history_indices]}
    )
    layout = build_new_data_layout(design, histories)._replace(ids=subjects.ids[codes])
    probabilities, log_likelihood = compute_cluster_posteriors(
        layout, draws, rule, refine_all=refine_all
    )

    visit_numbers = lengths[np.argsort(order)]
    names = [design.subject, "visit_number" if design.subject == "visit" else "visit"]
    index = pd.MultiIndex.from_arrays([subjects.ids[codes], visit_numbers], names=names)
    last_rows = order[np.cumsum(np.bincount(codes)) - 1]
    return Classification(
        probabilities, log_likelihood[:, last_rows], index, subjects.ids, layout.observed
    )
