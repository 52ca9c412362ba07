"""Figures of a location-scale fit: its hyperparameters, and its subjects."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from clustglmm_jax._validation import validate_choices
from clustglmm_jax.design.frames import convert_to_pandas, index_subjects, read_numeric_column
from clustglmm_jax.design.ids import locate_ids
from clustglmm_jax.design.times import TimeAxis
from clustglmm_jax.location_scale import LocationScaleFit
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, escape_mathtext, flag_figure
from clustglmm_jax.plots.columns import Column
from clustglmm_jax.posterior.diagnostics import compute_interval_tails
from clustglmm_jax.posterior.labeled import format_scalar_label

_MAX_LABELED_SUBJECTS = 40
_DEFAULT_CURVE_COUNT = 12


@flag_figure
def hyperparameters(
    fit: LocationScaleFit,
    names: str | Iterable[str] | None = None,
    *,
    level: float = 0.95,
    ax: AxesArgument = None,
) -> Figure:
    """Draw a histogram of each hyperparameter, with its interval and its value at the mode.

    Parameters
    ----------
    names
        Variables of ``fit.posterior``; by default all. Each entry has a panel, and ``omega`` has
        one for each entry of its upper triangle.
    """
    _validate_fit(fit)
    tails, entries = compute_interval_tails(level), {}
    for name in fit.mode if names is None else validate_choices("names", names, fit.mode):
        variable = fit.posterior[name]
        indexes = [variable.get_index(dim) for dim in variable.dims[2:]]
        for entry_index in np.ndindex(variable.shape[2:]):
            if name != "omega" or entry_index[0] <= entry_index[1]:
                keys = [index[k] for index, k in zip(indexes, entry_index, strict=True)]
                draws = variable.to_numpy()[..., *entry_index].ravel()
                entries[format_scalar_label(name, keys)] = draws, fit.mode[name][entry_index]

    figure, axes = create_panels(len(entries), ax)
    for panel, (label, (draws, mode)) in zip(axes, entries.items(), strict=True):
        # A long tail would otherwise put nearly all draws in one bin.
        low, high = np.quantile(draws, [min(0.002, tails[0]), max(0.998, tails[1])])
        is_log_scale = draws.min() > 0 and high > 100 * low
        edges = (np.geomspace if is_log_scale else np.linspace)(low, high, 36)
        panel.hist(draws, edges.tolist(), color="C0", alpha=0.5)
        panel.axvline(mode, color="black", linewidth=1, label="mode")
        interval = np.quantile(draws, tails)
        panel.plot(interval, [0, 0], linewidth=5, clip_on=False, label=f"{100 * level:g}% interval")
        panel.set(xlabel=escape_mathtext(label), yticks=[], ymargin=0.2)
        if is_log_scale:
            panel.set_xscale("log")
        else:
            panel.locator_params("x", nbins=4)
    axes[0].legend(fontsize="small", loc="upper center", ncols=2, framealpha=1, edgecolor="none")
    return figure


@flag_figure
def subjects(
    fit: LocationScaleFit,
    ids: Iterable[Any] | None = None,
    *,
    terms: str | Iterable[str] | None = None,
    level: float = 0.95,
    ax: AxesArgument = None,
) -> Figure:
    """Draw subjects' coefficients and σ with their intervals, sorted within each panel.

    Parameters
    ----------
    ids
        The subjects; by default all. Up to 40 are named on the axis.
    terms
        The panels, as `LocationScaleFit.subjects` names them; by default all.
    """
    _validate_fit(fit)
    table = fit.subjects(ids, level=level)
    all_terms = list(table.index.unique(1))
    terms = all_terms if terms is None else validate_choices("terms", terms, all_terms)
    subject_count = len(table) // len(all_terms)
    is_labeled = subject_count <= _MAX_LABELED_SUBJECTS
    figure, axes = create_panels(
        len(terms), ax, size=(3.2, max(3, 0.17 * subject_count) if is_labeled else 4)
    )
    for panel, term in zip(axes, terms, strict=True):
        rows, ranks = table.xs(term, level=1).sort_values("mean"), np.arange(1, subject_count + 1)
        panel.hlines(ranks, rows["lower"], rows["upper"], linewidth=1.5 if is_labeled else 0.3)
        panel.plot(rows["mean"], ranks, ".", color="black", markersize=6 if is_labeled else 1.5)
        panel.set_xlabel(escape_mathtext(term))
        panel.locator_params("x", nbins=4)
        if is_labeled:
            panel.set_yticks(ranks, list(map(escape_mathtext, rows.index)), fontsize="small")
    axes[0].set_ylabel(escape_mathtext(fit.ids.name) + ("" if is_labeled else " (rank)"))
    return figure


@flag_figure
def subject_curves(
    fit: LocationScaleFit,
    data: pd.DataFrame,
    x: str,
    ids: Iterable[Any] | None = None,
    *,
    level: float = 0.95,
    ax: AxesArgument = None,
) -> Figure:
    """Draw each subject's observations and fitted curve, with a band for it and for new values.

    Parameters
    ----------
    data
        The rows at which to draw the curves. Their outcomes, if it has them, are the points.
    x
        The column on the horizontal axis: numbers, dates or durations.
    ids
        The subjects, one panel each; by default the first 12 of ``data``.
    """
    _validate_fit(fit)
    data = convert_to_pandas(data)
    data_subjects, outcome = index_subjects(data, fit.design.subject), fit.design.outcome
    curves = []
    for index in locate_ids(
        data_subjects.ids, data_subjects.ids[:_DEFAULT_CURVE_COUNT] if ids is None else ids
    ):
        rows = data[data_subjects.codes == index]
        rows = rows.iloc[np.argsort(TimeAxis.from_column(rows, x, role="horizontal axis").values)]
        bands = [fit.predict(rows, kind=kind, level=level) for kind in ("observation", "mean")]
        curves.append((data_subjects.ids[index], rows, *bands))

    figure, axes = create_panels(len(curves), ax, size=(2.8, 2.3), sharex=True, sharey=True)
    for panel, (subject, rows, observation_band, mean_band) in zip(axes, curves, strict=True):
        axis = Column.from_times(x, TimeAxis.from_column(rows, x, role="horizontal axis"))
        x_values = axis.values
        for band, label, alpha in (
            (observation_band, "new observation", 0.15),
            (mean_band, "mean", 0.35),
        ):
            limits = band["lower"], band["upper"]
            panel.fill_between(x_values, *limits, color="C0", alpha=alpha, linewidth=0, label=label)
        panel.plot(x_values, mean_band["estimate"], color="C0")
        if outcome in rows:
            panel.plot(
                x_values, read_numeric_column(rows, outcome, role="outcome"), ".", color="black"
            )
        panel.set_title(escape_mathtext(f"{fit.ids.name} {subject}"), fontsize="medium")
        axis.format_x_axis(panel)
        panel.tick_params(labelbottom=True)
    axes[0].set_ylabel(escape_mathtext(outcome))
    axes[0].legend(fontsize="small", frameon=False)
    return figure


def _validate_fit(fit: Any) -> None:
    if not isinstance(fit, LocationScaleFit):
        raise ValueError(f"This plot needs a fit of LocationScale, not a {type(fit).__name__}.")
