"""Figures of raw longitudinal data, before any fit."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from clustglmm_jax._validation import validate_choices, validate_integer
from clustglmm_jax.design.frames import (
    check_frame,
    convert_to_pandas,
    get_column,
    index_subjects,
    is_numeric_column,
)
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, escape_mathtext
from clustglmm_jax.plots.columns import Column, Values

_MIN_SPAN = 0.5  # the fraction of the rows in each window of the smoother
_MIN_SIDE_FRACTION = 0.2  # of the rows on each side, which must lie well inside the window


def observed(
    data: pd.DataFrame,
    outcome: str | Iterable[str],
    x: str,
    *,
    subject: str | None = None,
    group: str | None = None,
    categorical: str | Iterable[str] = (),
    smoother: bool = True,
    bins: int = 8,
    subjects: int = 200,
    ax: AxesArgument = None,
) -> Figure:
    """Draw outcomes against `x`, one panel each, with no model.

    Numbers are a line for each subject or, if `x` is a factor, box plots. Categories are stacked
    shares, side by side for the groups. Rows that lack the outcome or `x` are left out.

    Parameters
    ----------
    subject
        The column of ids. Without it each row is a point.
    group
        A column whose values get a color each. Rows where it is missing are gray.
    categorical
        Outcomes whose numbers encode categories. Text, Categoricals and columns with just two
        values always do.
    smoother
        Add a local linear regression (Cleveland, 1979) for each group.
    bins, subjects
        The number of bins for shares, and the maximum number of subjects to draw. Smoothers use
        all subjects.
    """
    check_frame(data := convert_to_pandas(data))
    names = validate_choices("outcome", outcome, list(data.columns))
    categorical = validate_choices("categorical", categorical, names)
    bins = validate_integer("bins", bins, 1)
    max_subject_count = validate_integer("subjects", subjects, 0)
    x_column = Column.read(data, x, "horizontal axis")
    categorical = [*categorical, *(name for name in names if _is_binary(data, name))]
    y_columns = [
        Column.read(data, name, "outcome", as_levels=name in categorical) for name in names
    ]
    groups = Column("", np.zeros(len(data)), ("",))
    if group is not None:
        groups = Column.read(data, group, "group", as_levels=True, max_level_count=10)
    subject_codes = np.arange(len(data)) if subject is None else index_subjects(data, subject).codes
    labels = groups.levels or ()
    for y in (*y_columns, groups):
        if not (y.is_observed & x_column.is_observed).any():
            raise ValueError(f"No row has both {y.name!r} and {x!r}, so there is nothing to draw.")

    figure, axes = marks.create_outcome_panels(
        [len(labels) * bool(y.levels) for y in y_columns], ax
    )
    palette = np.array([*map(marks.get_color, range(len(labels))), marks.GRAY])
    row_colors = palette[np.nan_to_num(groups.values, nan=-1).astype(int)]
    for panel, y in zip(axes, y_columns, strict=True):
        is_observed = y.is_observed & x_column.is_observed
        group_masks = [
            is_observed & (groups.values == group_index) for group_index in range(len(labels))
        ]
        if y.levels:
            titles = [f"{groups.name} {label}".strip() for label in labels]
            is_ordered = y.name in categorical or getattr(data[y.name].dtype, "ordered", False)
            masks_by_title = dict(zip(titles, group_masks, strict=True))
            _draw_shares(panel, x_column, y, masks_by_title, bins, is_ordered)
            continue
        panel.set_ylabel(escape_mathtext(y.name))
        if x_column.levels:
            _draw_boxes(panel, x_column, y, group_masks)
        else:
            xs, values = x_column.values, y.values
            line_count = max_subject_count * (20 if subject is None else 1)
            codes, colors = subject_codes[is_observed], row_colors[is_observed]
            marks.draw_subject_lines(
                panel, xs[is_observed], values[is_observed], codes, colors, line_count
            )
            for group_index, mask in enumerate(group_masks):
                if smoother and mask.any():
                    outline = [withStroke(linewidth=4, foreground="white")]
                    curve = fit_loess(xs[mask], values[mask])
                    panel.plot(
                        *curve, color=palette[group_index], linewidth=2, path_effects=outline
                    )
        x_column.format_x_axis(panel)

    numeric_panels = [panel for panel, y in zip(axes, y_columns, strict=True) if not y.levels]
    if group is not None and numeric_panels:
        handles = [marks.create_line_handle(color) for color in palette[:-1]]
        marks.add_legend(numeric_panels[0], handles, labels, title=escape_mathtext(group))
    return figure


def fit_loess(x: Values, y: Values) -> tuple[np.ndarray, np.ndarray]:
    """Fit a line around each point of a grid, with tricube weights on the nearest rows."""
    distinct, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    if len(distinct) <= 5:
        return distinct, np.bincount(inverse, y) / counts

    def fit_local_line(point: float) -> float:
        distance = abs(x - point)
        # Between groups of visits, a line through the nearer group alone would be extrapolated.
        side_distances = [
            np.quantile(distance[side], _MIN_SIDE_FRACTION)
            for side in (x < point, x > point)
            if side.any()
        ]
        bandwidth = max(1.01 * np.quantile(distance, _MIN_SPAN), 1.5 * max(side_distances))
        sqrt_weights = np.clip(1 - (distance / bandwidth) ** 3, 0, None) ** 1.5
        columns = np.c_[sqrt_weights, sqrt_weights * (x - point) / bandwidth]
        return np.linalg.lstsq(columns, sqrt_weights * y)[0][0]

    grid = np.linspace(distinct[0], distinct[-1], 50)
    return grid, np.array([fit_local_line(point) for point in grid])


def _is_binary(data: pd.DataFrame, name: str) -> bool:
    column = get_column(data, name, role="outcome")
    return is_numeric_column(column, role="outcome") and column.nunique() == 2


def _draw_shares(
    panel: Axes,
    x: Column,
    y: Column,
    group_masks: dict[str, np.ndarray],
    bin_count: int,
    is_ordered: bool,
) -> None:
    edges = x.compute_bin_edges(bin_count)
    strips, colors = marks.create_strips(panel, list(group_masks), x, y, is_ordered=is_ordered)
    for strip, mask in zip(strips, group_masks.values(), strict=True):
        is_nonempty, _, shares = marks.compute_binned_shares(
            x.values[mask], y.values[mask], edges, len(colors)
        )
        marks.draw_stacked_bars(
            strip, edges[:-1][is_nonempty], edges[1:][is_nonempty], shares, colors
        )


def _draw_boxes(panel: Axes, x: Column, y: Column, group_masks: list[np.ndarray]) -> None:
    for group_index, mask in enumerate(group_masks):
        positions, color = np.unique(x.values[mask]), marks.get_color(group_index)
        if len(positions):
            panel.boxplot(
                [y.values[mask & (x.values == position)] for position in positions],
                positions=positions + marks.compute_dodge_offset(group_index, len(group_masks)),
                widths=0.65 / len(group_masks),
                manage_ticks=False,
                patch_artist=True,
                boxprops={"facecolor": to_rgba(color, 0.35), "edgecolor": color},
                medianprops={"color": color, "linewidth": 2},
                whiskerprops={"color": color},
                showcaps=False,
                flierprops={"marker": ".", "markersize": 2, "markeredgecolor": color},
            )
