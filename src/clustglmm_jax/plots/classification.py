"""Figures of the subjects' cluster probabilities."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax.design.frames import convert_to_pandas, index_subjects
from clustglmm_jax.design.ids import locate_ids
from clustglmm_jax.design.times import TimeAxis
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, escape_mathtext, flag_figure
from clustglmm_jax.plots.columns import Column
from clustglmm_jax.plots.validation import validate_fit, validate_threshold
from clustglmm_jax.posterior.classification import Classification

_MAX_BAR_COUNT = 2000
_DEFAULT_SUBJECT_COUNT = 4


@flag_figure
def certainty(
    fit: Fit | Classification, *, threshold: float = 0.7, ax: AxesArgument = None
) -> Figure:
    """Draw each subject's probabilities as a thin bar, sorted by cluster and certainty.

    The assigned cluster is at the bottom of each bar, so its height is the certainty. Subjects
    with no observed outcome are left out.

    Parameters
    ----------
    fit
        A fit, for the sampled probabilities, or the result of `Fit.classify`.
    threshold
        The probability at which to draw a line. Its label counts the subjects below it.
    """
    if not isinstance(fit, Classification):
        validate_fit(fit)
    threshold, table = validate_threshold(threshold), fit.assignments.reset_index(drop=True)
    table = table[table["observed"]].sort_values(["cluster", "certainty"], ascending=[True, False])
    subject_probabilities = fit.probabilities.to_numpy()[table.index]
    figure, (panel,) = create_panels(1, ax, size=(6.4, 2.8))
    cluster_count, clusters = subject_probabilities.shape[1], table["cluster"].to_numpy() - 1
    for cluster in np.unique(clusters):
        member_indices = np.flatnonzero(clusters == cluster)
        shown_indices = member_indices[
            select_evenly_spaced_indices(len(member_indices), _MAX_BAR_COUNT)
        ]
        order = np.roll(np.arange(cluster_count), -cluster)
        heights = subject_probabilities[np.append(shown_indices, shown_indices[-1])][:, order].T
        edges = np.linspace(member_indices[0], member_indices[-1] + 1, len(shown_indices) + 1)
        colors = list(map(marks.get_color, order))
        panel.stackplot(edges, heights, colors=colors, step="post", alpha=0.85, linewidth=0)
        panel.axvline(member_indices[-1] + 1, color="white", linewidth=1.5)
    line = panel.axhline(threshold, color="black", linewidth=0.8, linestyle="--")
    uncertain_count = (table["certainty"] < threshold).sum()
    marks.add_cluster_legend(panel, cluster_count, (line, f"{uncertain_count} below {threshold:g}"))
    panel.set(xmargin=0, ylim=(0, 1), xlabel="subjects, by cluster", ylabel="probability")
    return figure


@flag_figure
def probabilities(
    classification: Classification, ids: Iterable[Any] | None = None, *, ax: AxesArgument = None
) -> Figure:
    """Draw the posterior distribution function of each probability, one panel for each subject.

    Parameters
    ----------
    classification
        The result of `Fit.classify`, without ``dynamic=True``.
    ids
        By default the four least certain subjects.
    """
    if not isinstance(classification, Classification) or classification.dynamic:
        raise ValueError("This plot takes the result of fit.classify(), without dynamic=True.")
    table = classification.assignments
    least_certain_ids = (
        table["certainty"].where(table["observed"], 2).nsmallest(_DEFAULT_SUBJECT_COUNT).index
    )
    subject_indices = locate_ids(table.index, least_certain_ids if ids is None else ids)
    figure, axes = create_panels(len(subject_indices), ax, size=(2.6, 2.5), sharey=True)
    for panel, subject_index in zip(axes, subject_indices, strict=True):
        for cluster, draws in enumerate(classification.draws.to_numpy()[:, subject_index].T):
            panel.ecdf(draws, color=marks.get_color(cluster))
        title = escape_mathtext(f"{table.index.name} {table.index[subject_index]}")
        panel.set(xlim=(-0.03, 1.03), xlabel="probability")
        panel.set_title(title, fontsize="medium")
    axes[0].set_ylabel("share of draws")
    marks.add_cluster_legend(axes[-1], classification.draws.sizes["cluster"])
    return figure


@flag_figure
def dynamic_probabilities(
    fit: Fit,
    data: pd.DataFrame | None = None,
    time: str | None = None,
    *,
    ids: Iterable[Any] | None = None,
    level: float = 0.95,
    ax: AxesArgument = None,
) -> Figure:
    """Draw how subjects' cluster probabilities change with each visit, one panel for each.

    Parameters
    ----------
    data, time
        As in `Fit.classify`. Without `time` the axis counts the visits.
    ids
        By default the first four subjects.
    """
    validate_fit(fit)
    data = fit.data if data is None else convert_to_pandas(data)
    subjects = index_subjects(data, fit.design.subject)
    subject_indices = locate_ids(
        subjects.ids, subjects.ids[:_DEFAULT_SUBJECT_COUNT] if ids is None else ids
    )
    curves = []
    for subject_index in subject_indices:
        rows = data[subjects.codes == subject_index]
        table = fit.classify(rows, dynamic=True, time=time).intervals(level)
        visits = table.index.get_level_values(1)[:: fit.n_clusters].to_numpy()
        x_column = Column("visit", visits, None)
        if time is not None:
            x_column = Column.from_times(time, TimeAxis.from_column(rows, time, role="time"))
        order = np.argsort(visits)
        curves.append(
            (x_column, x_column.values[order], table.to_numpy().reshape(len(rows), -1, 3)[order])
        )

    figure, axes = create_panels(len(subject_indices), ax, size=(3, 2.6), sharey=True)
    for panel, subject_index, (x_column, x, values) in zip(
        axes, subject_indices, curves, strict=True
    ):
        for cluster, (estimate, lower, upper) in enumerate(values.transpose(1, 2, 0)):
            color = marks.get_color(cluster)
            panel.fill_between(x, lower, upper, color=color, alpha=0.25, linewidth=0)
            panel.plot(x, estimate, "o-", color=color, markersize=3)
        panel.set_ylim(-0.03, 1.03)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=time is None))
        x_column.format_x_axis(panel)
        title = escape_mathtext(f"{subjects.ids.name} {subjects.ids[subject_index]}")
        panel.set_title(title, fontsize="medium")
    axes[0].set_ylabel("probability")
    marks.add_cluster_legend(axes[-1], fit.n_clusters)
    return figure
