"""The figure of a fit's choice of the number of clusters."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, create_panels, flag_figure
from clustglmm_jax.plots.validation import validate_fit

_LABELS_BY_COLUMN = {
    "criterion": "criterion (lower is better)",
    "log_evidence": "log evidence",
    "entropy": "entropy",
}


@flag_figure
def selection(fit: Fit, *, ax: AxesArgument = None) -> Figure:
    """Draw the criterion, the log evidence and the entropy of `Fit.selection`, in three panels."""
    validate_fit(fit)
    table = fit.selection
    if "eligible" not in table:
        raise ValueError(
            "This fit's model gave clusters= or max_clusters=, so no number was chosen. Leave both "
            "out, or compare fits with cg.compare."
        )
    styles: dict[str, tuple[pd.Series, dict[str, Any]]] = {
        "not eligible": (~table["eligible"], {"color": "0.4", "markerfacecolor": "white"}),
        "eligible": (table["eligible"], {"color": "0.2"}),
        "chosen": (table["chosen"], {"color": "C3", "markersize": 9}),
    }
    figure, axes = create_panels(len(_LABELS_BY_COLUMN), ax)
    for panel, (column, label) in zip(axes, _LABELS_BY_COLUMN.items(), strict=True):
        panel.plot(table[column], color="0.7", linewidth=1)
        handles: list[Line2D] = []
        for is_marked, style in styles.values():
            handles += panel.plot(table.loc[is_marked, column], "o", clip_on=False, **style)
        panel.set(xticks=table.index, xlabel="number of clusters", ylabel=label)
    axes[-1].set_ylim(0, 1)
    marks.add_legend(axes[-1], handles[::-1], list(styles)[::-1], loc="lower right")
    return figure
