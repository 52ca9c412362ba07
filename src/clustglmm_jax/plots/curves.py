"""Each cluster's fitted curves, over the data of its subjects."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from clustglmm_jax._validation import validate_choice, validate_choices, validate_integer
from clustglmm_jax.design.frames import index_subjects
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.mixture.fit import Fit
from clustglmm_jax.plots import marks
from clustglmm_jax.plots.canvas import AxesArgument, escape_mathtext, flag_figure
from clustglmm_jax.plots.columns import Column
from clustglmm_jax.plots.validation import validate_fit, validate_threshold
from clustglmm_jax.posterior.curves import compute_curve_draws
from clustglmm_jax.posterior.dependence import Dependence
from clustglmm_jax.posterior.diagnostics import compute_interval_tails
from clustglmm_jax.posterior.prediction import KINDS, Predictor, compute_estimate

_GRID_POINT_COUNT = 50
_STACKED_SUPPORTS = ("ordered", "nominal")


class _Curve(NamedTuple):
    cluster: int
    row_mask: Bool[np.ndarray, " row"]  # the observations of the cluster's subjects
    x: Float[np.ndarray, " point"]
    draws: Float[np.ndarray, "level draw point"]


@flag_figure
def trajectories(
    fit: Fit,
    outcome: str | Iterable[str] | None = None,
    x: str | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    kind: Literal["mean", "typical", "link", "observation"] = "mean",
    level: float = 0.95,
    threshold: float = 0.7,
    subjects: int = 200,
    bins: int = 8,
    draws: int = 400,
    ax: AxesArgument = None,
) -> Figure:
    """Draw each cluster's curve with its band, one panel for each outcome.

    A curve spans the observations of the cluster's subjects. Under it, numbers are a line for
    each subject, and a binary outcome is its share in `bins` bins. Other categories are stacked
    shares for each cluster, with the observed boundaries as points.

    Parameters
    ----------
    outcome, x
        By default every outcome, against the first covariate that changes within subjects.
    at
        Values for other covariates. Those that were computed from `x` follow it, and curves
        average over the rest, as they are in the cluster.
    kind, level, draws
        See `Fit.predict`. With ``"link"`` the data are not drawn.
    threshold
        Subjects whose certainty is below this are gray.
    subjects
        The maximum number of subjects to draw.
    """
    validate_fit(fit)
    design, data, tails = fit.design, fit.data, compute_interval_tails(level)
    names = validate_choices("outcome", design.names if outcome is None else outcome, design.names)
    regressions = [design.get_regression(name) for name in names]
    fit.identified.raise_if_linked("trajectories", names, uses_weights=False)
    x_column = _read_x_column(fit, data, x)
    kind = validate_choice("kind", kind, KINDS)
    predictor = Predictor(
        np.random.default_rng(0), design, fit.identified.subsample_draws(draws), kind
    )
    max_subject_count = validate_integer("subjects", subjects, 0)
    edges = x_column.compute_bin_edges(validate_integer("bins", bins, 1))
    subject_codes = index_subjects(data, design.subject).codes
    assignments = fit.assignments.iloc[subject_codes]
    clusters = assignments["cluster"].to_numpy() - 1
    is_certain = assignments["certainty"].to_numpy() >= validate_threshold(threshold)
    palette = np.array([*map(marks.get_color, range(fit.n_clusters)), marks.GRAY])
    row_colors = palette[np.where(is_certain, clusters, -1)]
    profiles = _fix_covariates(fit, data, x_column.name, at)

    def compute_curves(regression: Regression, is_observed: np.ndarray) -> list[_Curve]:
        if regression.support in _STACKED_SUPPORTS and kind in ("link", "observation"):
            raise ValueError(
                f"{regression.name!r} is drawn as shares, so kind must be 'mean' or 'typical'. "
                "Choose other outcomes with outcome=."
            )
        curves, x = [], pd.Series(x_column.values[is_observed], name=x_column.name)
        dependence = Dependence.from_covariates(
            data.loc[is_observed, regression.variables],
            x,
            subject_codes[is_observed],
            at or (),
            has_empty_cells=bool(regression.aliased_names),
        )
        for cluster in np.unique(clusters[is_observed]):
            row_mask = is_observed & (clusters == cluster)
            members = profiles.loc[row_mask, regression.variables]
            positions = x_column.values[row_mask]
            grid = _select_grid_rows(positions)
            values = compute_curve_draws(
                predictor, regression.name, cluster, members, positions, grid, dependence
            )
            curves.append(_Curve(cluster, row_mask, positions[grid], values))
        return curves

    y_columns = [_read_response(regression, data) for regression in regressions]
    curves_by_outcome = [
        compute_curves(regression, y.is_observed & x_column.is_observed)
        for regression, y in zip(regressions, y_columns, strict=True)
    ]
    is_stacked = [regression.support in _STACKED_SUPPORTS for regression in regressions]
    figure, axes = marks.create_outcome_panels([fit.n_clusters * flag for flag in is_stacked], ax)
    for panel, regression, y, outcome_curves in zip(
        axes, regressions, y_columns, curves_by_outcome, strict=True
    ):
        if regression.support in _STACKED_SUPPORTS:
            titles = [f"Cluster {cluster + 1}" for cluster in range(fit.n_clusters)]
            strips, colors = marks.create_strips(
                panel, titles, x_column, y, is_ordered=regression.support == "ordered"
            )
            for curve in outcome_curves:
                _draw_stacked_shares(strips[curve.cluster], x_column, curve, colors, tails)
                _draw_observed_boundaries(strips[curve.cluster], x_column, y, curve, edges)
            continue
        for curve in outcome_curves:
            estimate = compute_estimate(regression, kind, curve.draws[0])
            _draw_curve(panel, x_column, curve, estimate, fit.n_clusters, tails)
            if y.levels and kind != "link":
                _draw_observed_proportions(panel, x_column, y, curve, edges)
        if not y.levels and kind != "link":
            mask = y.is_observed & x_column.is_observed
            xs, values, codes = x_column.values[mask], y.values[mask], subject_codes[mask]
            if x_column.levels:  # several visits may share a level
                values = pd.Series(values).groupby([codes, xs]).transform("mean").to_numpy()
            marks.draw_subject_lines(panel, xs, values, codes, row_colors[mask], max_subject_count)
        x_column.format_x_axis(panel)
        panel.set_ylabel(escape_mathtext(_format_y_label(regression, kind)))

    if not all(is_stacked):
        members = fit.assignments.query("observed")["cluster"]
        sizes = np.bincount(members - 1, minlength=fit.n_clusters)
        labels = [f"Cluster {cluster + 1} (n = {size})" for cluster, size in enumerate(sizes)]
        has_lines = max_subject_count and kind != "link" and not all(y.levels for y in y_columns)
        if has_lines and not is_certain.all():
            labels.append(f"certainty < {threshold:g}")
        handles = [marks.create_line_handle(color) for color in palette[: len(labels)]]
        marks.add_legend(axes[is_stacked.index(False)], handles, labels)
    return figure


def _read_x_column(fit: Fit, data: pd.DataFrame, x: str | None) -> Column:
    """Read the column `x` as the model does, or else the first that changes within subjects."""
    regressions = fit.design.regressions
    by_subject = data.groupby(index_subjects(data, fit.design.subject).codes)
    terms = [getattr(r, kind) for kind in ("cluster", "random", "fixed") for r in regressions]
    factors = [factor for formula_terms in terms for factor in formula_terms.factors]
    inputs = {name: levels for factor in factors for name, levels in factor.inputs.items()}
    x = x or next((name for name in inputs if by_subject[name].nunique().max() > 1), None)
    if x is None:
        raise ValueError("No covariate changes within subjects. Name the horizontal axis with x=.")
    column = Column.read(data, x, "horizontal axis", as_levels=bool(inputs.get(x)))
    if not column.is_observed.any():
        raise ValueError(f"{x!r} is missing in every row. Name another column with x=.")
    return column


def _fix_covariates(
    fit: Fit, data: pd.DataFrame, x: str, at: Mapping[str, Any] | None
) -> pd.DataFrame:
    """Return `data` with the covariates in `at` set to their given values."""
    others = sorted(
        {name for regression in fit.design.regressions for name in regression.variables} - {x}
    )
    if not isinstance(at, Mapping | None) or any(np.ndim(v) for v in (at or {}).values()):
        raise ValueError(f"at must be a dict with one value for each of some of {others}.")
    validate_choices("Each key of at", list(at or {}), others)
    return data.assign(**at or {})


def _read_response(regression: Regression, data: pd.DataFrame) -> Column:
    values = np.array(regression.read_response(data))
    is_observed = ~np.isnan(values)
    values[is_observed] /= regression.read_trial_counts(data[is_observed]).clip(1)
    return Column(regression.name, values, regression.levels)


def _format_y_label(regression: Regression, kind: str) -> str:
    if kind == "link":
        return f"{regression.name} (linear predictor)"
    if regression.levels:
        return f"P({regression.name} = {regression.levels[1]})"
    return f"{regression.name} (share of trials)" if regression.outcome.trials else regression.name


def _select_grid_rows(x: Float[np.ndarray, " row"]) -> np.ndarray:
    """Return indices of evenly spaced `x`. Observed values are within the knots and levels."""
    values, first_indices = np.unique(x, return_index=True)
    if len(values) > _GRID_POINT_COUNT:
        grid = np.linspace(values[0], values[-1], _GRID_POINT_COUNT)
        first_indices = first_indices[np.unique(values.searchsorted(grid))]
    return first_indices


def _draw_curve(
    panel: Axes,
    x: Column,
    curve: _Curve,
    estimate: Float[np.ndarray, " point"],
    cluster_count: int,
    tails: tuple[float, float],
) -> None:
    lower, upper = np.quantile(curve.draws[0], tails, axis=0)
    color = marks.get_color(curve.cluster)
    if x.levels or len(curve.x) == 1:
        offset = marks.compute_dodge_offset(curve.cluster, cluster_count) / 4
        positions = curve.x + offset * bool(x.levels)
        panel.vlines(positions, lower, upper, color, linewidth=2, zorder=4)
        panel.plot(positions, estimate, "o", color=color, markeredgecolor="white", zorder=5)
        return
    panel.fill_between(curve.x, lower, upper, color=color, alpha=0.3, linewidth=0, zorder=3)
    panel.plot(curve.x, estimate, color=marks.darken_color(color), linewidth=1.6, zorder=4)


def _draw_observed_proportions(
    panel: Axes, x: Column, y: Column, curve: _Curve, edges: np.ndarray
) -> None:
    mask, color = curve.row_mask, marks.get_color(curve.cluster)
    _, centers, shares = marks.compute_binned_shares(x.values[mask], y.values[mask], edges, 2)
    panel.scatter(centers, shares[1], 12, "white", edgecolors=color, zorder=5)
    panel.set_ylim(-0.03, 1.03)


def _draw_stacked_shares(
    strip: Axes, x: Column, curve: _Curve, colors: np.ndarray, tails: tuple[float, float]
) -> None:
    shares, bands = curve.draws.mean(1), np.quantile(curve.draws.cumsum(0)[:-1], tails, axis=1)
    is_discrete = x.levels or len(curve.x) == 1
    if is_discrete:
        marks.draw_stacked_bars(strip, curve.x - 0.45, curve.x + 0.45, shares, colors)
    else:
        strip.stackplot(curve.x, shares, colors=colors)
    alpha = min(0.18, 1 / len(shares))  # the bands of many levels overlap
    for lower, upper in zip(*bands, strict=True):
        if is_discrete:
            strip.vlines(curve.x, lower, upper, "black", linewidth=1)
        else:
            strip.fill_between(curve.x, lower, upper, color="black", alpha=alpha, linewidth=0)


def _draw_observed_boundaries(
    strip: Axes, x: Column, y: Column, curve: _Curve, edges: np.ndarray
) -> None:
    row_mask, level_count = curve.row_mask, len(y.levels or ())
    _, centers, shares = marks.compute_binned_shares(
        x.values[row_mask], y.values[row_mask], edges, level_count
    )
    style: dict[str, Any] = {"markersize": 3, "markerfacecolor": "white", "markeredgewidth": 0.7}
    strip.plot(centers, shares.cumsum(0)[:-1].T, "o", color="black", clip_on=False, **style)
