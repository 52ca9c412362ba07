"""Figure setup for all plots: panel grids, the convergence flag and text escaping."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clustglmm_jax.posterior.flags import NOT_CONVERGED, Arguments

AxesArgument: TypeAlias = Axes | Iterable[Axes] | None
"""The ``ax=`` of a plot: one Axes for each of its panels, or None for a new figure."""

_MAX_PANEL_COUNT = 48


def create_panels(
    panel_count: int,
    ax: AxesArgument,
    *,
    size: tuple[float, float] = (3.2, 2.6),
    columns: int = 4,
    **subplot_options: Any,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `panel_count` panels: those of `ax`, or a new grid.

    Parameters
    ----------
    size, columns, **subplot_options
        For a new grid: one panel's size in inches, the maximum number of columns, and options of
        ``plt.subplots`` such as ``sharex``.
    """
    if ax is not None:
        axes = list(np.ravel(np.array(ax, dtype=object)))
        if len(axes) != panel_count or not all(isinstance(panel, Axes) for panel in axes):
            raise ValueError(
                f"This plot has {panel_count} panels, so ax must be {panel_count} matplotlib Axes. "
                f"Pass those of plt.subplots(1, {panel_count}), choose fewer panels, or omit ax."
            )
        return axes[0].figure.figure, axes
    if not 0 < panel_count <= _MAX_PANEL_COUNT:
        raise ValueError(
            f"This plot would have {panel_count} panels. Choose from 1 to {_MAX_PANEL_COUNT}."
        )
    row_count = math.ceil(panel_count / columns)
    column_count = math.ceil(panel_count / row_count)
    figure_size = size[0] * column_count, size[1] * row_count
    figure, grid = plt.subplots(
        row_count,
        column_count,
        figsize=figure_size,
        layout="constrained",
        squeeze=False,
        **subplot_options,
    )
    for index in range(panel_count, grid.size):
        grid.flat[index].remove()
        grid.flat[index - column_count].tick_params(labelbottom=True)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def flag_figure(plot: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Label the figure of a plot whose fit or classification has not converged."""

    @functools.wraps(plot)
    def draw_and_flag(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        figure = plot(*args, **kwargs)
        if not all(
            getattr(x, "converged", True)
            for x in (*args[:1], kwargs.get("fit"), kwargs.get("classification"))
        ):
            box = {"facecolor": "white", "edgecolor": "C3", "pad": 2}
            figure.text(0.99, 0.98, NOT_CONVERGED, color="C3", ha="right", va="top", bbox=box)
        return figure

    return draw_and_flag


def escape_mathtext(label: Any) -> str:
    """Escape a user's name or value, in which matplotlib would read ``$...$`` as mathtext."""
    return str(label).replace("$", r"\$")
