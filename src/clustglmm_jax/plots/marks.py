"""Drawing primitives for figures of longitudinal data: colors, legends, lines and bars."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, escape_mathtext
from clustglmm_jax.plots.columns import Column, Values

GRAY = "0.6"
_MAX_LEGEND_ROW_COUNT = 11
_OUTSIDE_LEGEND_OPTIONS: dict[str, Any] = {
    "loc": "center left",
    "bbox_to_anchor": (1, 0.5),
    "frameon": False,
}


def get_color(group: int) -> str:
    """Return the color that every figure uses for the zero-based cluster or group."""
    return f"C{group}"


def darken_color(color: str) -> tuple[float, ...]:
    """Darken `color`, for a curve that is drawn over lines of that color."""
    return tuple(0.8 * channel for channel in to_rgb(color))


def get_level_colors(level_count: int, *, is_ordered: bool) -> np.ndarray:
    if is_ordered or level_count > 8:
        colormap = mpl.colormaps["Purples" if is_ordered else "turbo"]
        return colormap(np.linspace(0.15, 0.8, level_count))
    return mpl.colormaps["Set2"](np.arange(level_count))


def create_outcome_panels(
    strip_counts: Sequence[int], ax: AxesArgument
) -> tuple[Figure, list[Axes]]:
    """Create one panel per outcome, widened by its number of strips (0 for none)."""
    widths = [max(3.6, 2 + 1.1 * count) for count in strip_counts]
    if not 0 < len(widths) <= 3:
        return create_panels(len(widths), ax, size=(max(widths, default=0), 3), columns=3)
    return create_panels(len(widths), ax, size=(float(np.mean(widths)), 3.2), width_ratios=widths)


def create_strips(
    panel: Axes, titles: Sequence[str], x: Column, y: Column, *, is_ordered: bool
) -> tuple[list[Axes], np.ndarray]:
    """Split `panel` into inset axes for stacked shares. Return them and the level colors."""
    panel.set_axis_off()
    strip_count, axes = len(titles), list[Axes]()
    width = 1 / (1.1 * strip_count - 0.1)
    for index, title in enumerate(titles):
        strip = panel.inset_axes(
            (1.1 * width * index, 0, width, 1), sharex=axes[0] if index else None
        )
        strip.set(ylim=(0, 1), xmargin=0)
        strip.set_title(escape_mathtext(title), fontsize="medium", color=get_color(index))
        strip.tick_params(labelleft=not index)
        strip.locator_params("x", nbins=max(6 // strip_count, 3))
        x.format_x_axis(strip)
        axes.append(strip)
    axes[0].set_ylabel(escape_mathtext(f"{y.name} (share)"))
    levels = y.levels or ()
    colors = get_level_colors(len(levels), is_ordered=is_ordered)
    row_count = min(len(levels), _MAX_LEGEND_ROW_COUNT)
    # Ordered levels use a sequential colormap, so a subset of the entries is enough.
    entry_count = row_count if is_ordered else len(levels)
    shown_indices = np.linspace(len(levels) - 1, 0, entry_count).round().astype(int)
    handles = [Patch(color=color) for color in colors[shown_indices]]
    labels = [levels[index] for index in shown_indices]
    column_count = -(-entry_count // row_count)
    add_legend(panel, handles, labels, **_OUTSIDE_LEGEND_OPTIONS, ncols=column_count)
    return axes, colors


def add_legend(panel: Axes, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    options = {"title_fontsize": "small", "edgecolor": "none", "handlelength": 1, **options}
    legend = panel.legend(handles, ["label"] * len(labels), fontsize="small", **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(
            escape_mathtext(label)
        )  # afterwards, as a leading underscore would hide the entry


def add_cluster_legend(panel: Axes, cluster_count: int, *extra_entries: tuple[Any, str]) -> None:
    """Add a legend of the cluster colors and `extra_entries` to the right of `panel`."""
    entries = [
        *((create_line_handle(get_color(k)), f"Cluster {k + 1}") for k in range(cluster_count)),
        *extra_entries,
    ]
    add_legend(panel, *zip(*entries, strict=True), **_OUTSIDE_LEGEND_OPTIONS, handlelength=1.6)


def create_line_handle(color: str) -> Line2D:
    return Line2D([], [], color=color, linewidth=2)


def draw_subject_lines(
    panel: Axes,
    x: Values,
    y: Values,
    subject_codes: Int[np.ndarray, " row"],
    colors: Any,
    max_subject_count: int,
) -> None:
    """Draw a line per subject, for up to `max_subject_count`. `colors` has one entry per row."""
    ids = np.unique(subject_codes)
    if not (max_subject_count and len(ids)):
        return
    shown_ids = ids[select_evenly_spaced_indices(len(ids), max_subject_count)]
    rows = np.flatnonzero(np.isin(subject_codes, shown_ids))
    rows = rows[np.lexsort([x[rows], subject_codes[rows]])]
    paths = np.split(rows, np.flatnonzero(np.diff(subject_codes[rows])) + 1)
    alpha = float(np.clip(3 / np.sqrt(len(paths)), 0.1, 0.6))
    lines = [np.c_[x[path], y[path]] for path in paths]
    first_rows = np.array([path[0] for path in paths])
    panel.add_collection(
        LineCollection(lines, colors=colors[first_rows], linewidths=0.6, alpha=alpha)
    )
    is_single_point = np.array([not np.ptp(line, axis=0).any() for line in lines])
    if is_single_point.any():
        point_rows = first_rows[is_single_point]
        panel.scatter(
            x[point_rows], y[point_rows], 6, colors[point_rows], alpha=alpha, linewidths=0
        )
    panel.autoscale_view()


def compute_binned_shares(
    x: Values, y: Values, edges: np.ndarray, level_count: int
) -> tuple[
    Bool[np.ndarray, " bin"], Float[np.ndarray, " filled"], Float[np.ndarray, "level filled"]
]:
    """Return the mask of non-empty bins, their mean `x`, and the share of each level in them."""
    counts = np.histogram2d(y, x, [np.arange(level_count + 1), edges])[0]
    is_nonempty, sizes = counts.any(0), counts.sum(0)
    centers = np.histogram(x, edges, weights=x)[0][is_nonempty] / sizes[is_nonempty]
    return is_nonempty, centers, counts[:, is_nonempty] / sizes[is_nonempty]


def draw_stacked_bars(
    panel: Axes, left: np.ndarray, right: np.ndarray, shares: np.ndarray, colors: np.ndarray
) -> None:
    style: dict[str, Any] = {"align": "edge", "edgecolor": "white", "linewidth": 0.5}
    for share, top, color in zip(shares, shares.cumsum(0), colors, strict=True):
        panel.bar(left, share, right - left, top - share, color=color, **style)


def compute_dodge_offset(group: int, group_count: int) -> float:
    """Return the horizontal offset of a group's mark from the tick of a level."""
    return 0.8 * ((group + 0.5) / group_count - 0.5)
