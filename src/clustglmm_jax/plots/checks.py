"""Posterior predictive checks of a mixture, by cluster and over time."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clustglmm_jax._validation import validate_choices
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, escape_mathtext, flag_figure
from clustglmm_jax.plots.columns import Column
from clustglmm_jax.plots.validation import validate_fit


@flag_figure
def predictive_check(
    fit: Fit,
    outcome: str,
    time: str,
    *,
    statistics: str | Iterable[str] | None = None,
    bins: int = 8,
    level: float = 0.95,
    draws: int = 400,
    seed: int = 0,
    ax: AxesArgument = None,
) -> Figure:
    """Draw statistics of the data, as points, over the intervals of their replicates.

    There is a row of panels for each statistic and a column for each cluster. Points outside their
    band are crosses. See `Fit.check` for the other arguments.

    Parameters
    ----------
    statistics
        Some of those in `Fit.check`, such as ``"mean"``. By default all.
    """
    validate_fit(fit)
    if time is None:
        raise ValueError("time must name the column for the x-axis. Only fit.check() may omit it.")
    table = fit.check(outcome, time, bins=bins, level=level, draws=draws, seed=seed)
    names = list(table["statistic"].unique())
    names = names if statistics is None else list(validate_choices("statistics", statistics, names))
    cluster_count = fit.n_clusters
    x_column = replace(Column.read(table, "time", "time"), name=time)
    figure, axes = create_panels(
        len(names) * cluster_count,
        ax,
        size=(3.2, 2.3),
        columns=cluster_count,
        sharex=True,
        sharey="row",
    )
    grid = np.reshape(np.array(axes, object), (len(names), cluster_count))
    for (row, column), panel in np.ndenumerate(grid):
        is_selected = (table["statistic"] == names[row]) & (table["cluster"] == column + 1)
        cells = table.assign(time=x_column.values)[is_selected]
        _draw_check(panel, cells, marks.get_color(column), level, is_factor=bool(x_column.levels))
        x_column.format_x_axis(panel)
        if row == 0:
            panel.set_title(f"Cluster {column + 1}")
        if row < len(names) - 1:
            panel.set_xlabel("")
        if column == 0:
            panel.set_ylabel(escape_mathtext(f"{outcome}: {names[row]}"))
    if ax is None:
        legend_entries = axes[0].get_legend_handles_labels()
        figure.legend(*legend_entries, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_check(
    panel: Axes, cells: pd.DataFrame, get_color: str, level: float, *, is_factor: bool
) -> None:
    x, y, lower, upper = (cells[name] for name in ("time", "observed", "lower", "upper"))
    band_style: dict[str, Any] = {
        "color": get_color,
        "alpha": 0.25,
        "label": f"{100 * level:g}% of replicates",
    }
    if is_factor or len(x) == 1:
        panel.vlines(x, lower, upper, linewidth=12, **band_style)
        panel.plot(x, cells["expected"], "_", color=get_color, markersize=12)
    else:
        panel.fill_between(x, lower, upper, linewidth=0, **band_style)
        panel.plot(x, cells["expected"], color=get_color)
    is_inside = y.between(lower, upper)
    panel.plot(x[is_inside], y[is_inside], "o", color="black", markersize=4, label="data")
    panel.plot(x[~is_inside], y[~is_inside], "x", color="black", markeredgewidth=2)
