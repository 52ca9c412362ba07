"""Posterior predictive checks, by cluster and over time.

Each replicate keeps one posterior draw's labels and the fitted visits, and gives every subject new
random effects. Data and replicate are then grouped by those same labels. Grouping the data by
their most probable cluster instead would overstate the separation of the clusters.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax.design.frames import get_column, is_numeric_column, raise_if_missing
from clustglmm_jax.design.levels import encode_levels, list_observed_levels
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.design.times import TimeAxis, is_time_column
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.rows import OutcomeRows, draw_new_subjects

Values = Float[np.ndarray, " row"]
Indices = Int[np.ndarray, " row"]

MAX_BIN_COUNT = 100
_MIN_ROW_COUNT = 5


def compute_predictive_check(
    rng: np.random.Generator,
    identified: IdentifiedPosterior,
    outcome: str,
    time: str | None,
    *,
    bin_count: int,
    draw_count: int,
    tails: tuple[float, float],
) -> pd.DataFrame:
    """Return the table of `Fit.check`."""
    dataset, cluster_count = identified.dataset, identified.selection.cluster_count
    design = dataset.design
    regression = design.get_regression(outcome)
    frame, values, subject_codes = dataset.select_observed_rows(regression)
    subject_indices = dataset.layout.index_observed_subjects(subject_codes)
    rows = OutcomeRows.from_frame(design, outcome, frame)
    bin_indices, times = _bin_times(frame, time, bin_count)
    trials, cell_count = np.where(rows.trials > 0, rows.trials, np.nan), cluster_count * len(times)

    draw_indices = np.transpose(identified.subjects.get_snapshot_indices(identified.run.labels))
    cell_sizes, statistic_pairs = [], []
    for draw_index in draw_indices[select_evenly_spaced_indices(len(draw_indices), draw_count)]:
        batch_index = tuple(draw_index[:, None])
        draw, labels = (
            identified.draws.select_draws(batch_index),
            identified.subjects.get_labels(batch_index),
        )
        latent = draw_new_subjects(rng, design, draw, labels).select_rows(subject_indices)
        cells = latent.clusters[0].astype(int) * len(times) + bin_indices
        responses = values, rows.sample(rng, draw, latent)[0]
        statistics = [
            _compute_cell_statistics(regression, y / trials, cells, cell_count) for y in responses
        ]
        statistic_pairs.append([list(by_name.values()) for by_name in statistics])
        cell_sizes.append(np.bincount(cells, minlength=cell_count))

    index = pd.MultiIndex.from_product(
        [statistics[0], range(1, cluster_count + 1), range(len(times))],
        names=["statistic", "cluster", "time"],
    )
    observed, replicated = (
        pd.DataFrame(x.reshape(len(x), -1), columns=index)
        for x in np.swapaxes(statistic_pairs, 0, 1)
    )
    # Both statistics depend on the sampled labels, so the interval comes from their difference.
    differences = replicated - observed
    bounds = observed.mean() + differences.quantile(list(tails))
    bounds = bounds.clip(replicated.min(), replicated.max(), axis=1)
    columns = {
        "rows": np.tile(np.mean(cell_sizes, axis=0), len(statistics[0])),
        "observed": observed.mean(),
        "expected": replicated.median() if regression.family.has_log_link else replicated.mean(),
        "lower": bounds.iloc[0],
        "upper": bounds.iloc[1],
        "p_value": (np.sign(differences).mean() + 1) / 2,
    }
    table = pd.DataFrame(columns).reset_index()
    table["time"] = times[table["time"]]
    is_zero_share = table["statistic"] == "share of 0"
    # Large counts have no zeros in the data or in the replicates.
    has_no_zeros = (table.loc[is_zero_share, ["observed", "upper"]] == 0).all(axis=None)
    is_uninformative = is_zero_share & has_no_zeros
    table = table[~is_uninformative & (table["rows"] >= _MIN_ROW_COUNT)].reset_index(drop=True)
    if table.empty:
        raise ValueError(
            f"No cluster has {_MIN_ROW_COUNT} values of {outcome!r} in one time bin. "
            "Lower bins=, or leave out time."
        )
    return table.drop(columns=["time"] * (time is None))


def _bin_times(frame: pd.DataFrame, time: str | None, bin_count: int) -> tuple[Indices, pd.Index]:
    """Return the time bin of each row, and the mean time or level of each bin."""
    if time is None:
        return np.zeros(len(frame), int), pd.Index([0])
    if not isinstance(time, str):
        raise ValueError(f"time takes the name of a column, not a {type(time).__name__}.")
    column = get_column(frame, time, role="time")
    if isinstance(column.dtype, pd.CategoricalDtype) or not (
        is_time_column(column) or is_numeric_column(column, role="time")
    ):
        levels = list_observed_levels(
            column, role="time", max_count=MAX_BIN_COUNT, hint="Make it a number."
        )
        codes = encode_levels(column, levels, role="time")
        raise_if_missing(frame, codes < 0, time, role="time")
        return codes, pd.CategoricalIndex(levels, levels, ordered=True)
    axis = TimeAxis.from_finite_column(frame, time)
    values = axis.values
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) > bin_count:  # equal times share a bin
        mid_ranks = (np.cumsum(counts) - counts / 2) / len(values)
        codes = np.unique((mid_ranks * bin_count).astype(int), return_inverse=True)[1][codes]
    return codes, axis.to_index(pd.Series(values).groupby(codes).mean().to_numpy())


def _compute_cell_statistics(
    regression: Regression, y: Values, cells: Indices, cell_count: int
) -> dict[str, np.ndarray]:
    """Return each statistic by cell, or NaN for an empty cell. NaN values of `y` are skipped."""
    cells, y = cells[~np.isnan(y)], y[~np.isnan(y)]
    sizes = np.bincount(cells, minlength=cell_count)

    def average_by_cell(x: np.ndarray) -> np.ndarray:
        return np.bincount(cells, x, cell_count) / np.where(sizes, sizes, np.nan)

    if regression.levels:
        levels = list(enumerate(regression.levels))[regression.support == "binary" :]
        return {f"share of {level}": average_by_cell(y == code) for code, level in levels}
    means = average_by_cell(y)
    statistics = {"mean": means, "sd": np.sqrt(average_by_cell((y - means[cells]) ** 2))}
    if regression.support == "count":
        statistics["share of 0"] = average_by_cell(y == 0)
    return statistics
