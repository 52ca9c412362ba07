"""A data column as coordinates on a plot axis."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num

from clustglmm_jax.design.frames import get_column, is_numeric_column
from clustglmm_jax.design.levels import (
    Level,
    encode_levels,
    list_observed_levels,
    raise_if_number_or_time_text,
)
from clustglmm_jax.design.times import TimeAxis, is_time_column
from clustglmm_jax.plots.canvas import escape_mathtext

Values = Float[np.ndarray, " row"]


@dataclass(frozen=True)
class Column:
    """A column as positions along an axis: numbers, or 0, 1, ... for levels. NaN is missing."""

    name: str
    values: Values
    levels: tuple[Level, ...] | None
    origin: pd.Timestamp | pd.Timedelta | None = None  # of dates or durations, which are in days

    @classmethod
    def read(
        cls,
        data: pd.DataFrame,
        name: str,
        role: str,
        *,
        as_levels: bool = False,
        max_level_count: int = 100,
    ) -> Self:
        column = get_column(data, name, role=role)
        if not (as_levels or isinstance(column.dtype, pd.CategoricalDtype)):
            if (role != "outcome" and is_time_column(column)) or is_numeric_column(
                column, role=role
            ):
                return cls.from_times(name, TimeAxis.from_column(data, name, role=role))
            raise_if_number_or_time_text(
                column, role=role, hint="If it holds labels, make it a Categorical."
            )
        levels = list_observed_levels(
            column, role=role, max_count=max_level_count, hint="Merge some for the plot."
        )
        codes = encode_levels(column, levels, role=role)
        return cls(name, np.where(codes < 0, np.nan, codes), levels)

    @classmethod
    def from_times(cls, name: str, axis: TimeAxis) -> Self:
        values = np.where(np.isfinite(axis.values), axis.values, np.nan)
        if isinstance(axis.origin, pd.Timestamp):
            values += date2num(axis.origin)
        return cls(name, values, None, axis.origin)

    @property
    def is_observed(self) -> Bool[np.ndarray, " row"]:
        return ~np.isnan(self.values)

    def format_x_axis(self, panel: Axes) -> None:
        panel.set_xlabel(
            escape_mathtext(self.name) + " (days)" * isinstance(self.origin, pd.Timedelta)
        )
        if isinstance(self.origin, pd.Timestamp):
            locator = AutoDateLocator(self.origin.tz, minticks=2, maxticks=6)
            panel.xaxis.set_major_locator(locator)
            panel.xaxis.set_major_formatter(ConciseDateFormatter(locator, self.origin.tz))
        elif self.levels is None:
            panel.locator_params("x", steps=[1, 2, 5, 10])
        else:
            panel.set_xticks(range(len(self.levels)), list(map(escape_mathtext, self.levels)))
            panel.set_xlim(-0.6, len(self.levels) - 0.4)

    def compute_bin_edges(self, bin_count: int) -> Float[np.ndarray, " edge"]:
        """Return edges of equal bins, or of one bin per distinct value up to 1.5 × `bin_count`."""
        distinct = np.unique(self.values[self.is_observed])
        if self.levels is not None or len(distinct) == 1:
            return np.append(distinct - 0.5, distinct[-1] + 0.5)
        if len(distinct) > 1.5 * bin_count:
            return np.linspace(distinct[0], distinct[-1], bin_count + 1)
        midpoints = (distinct[1:] + distinct[:-1]) / 2
        return np.r_[2 * distinct[0] - midpoints[0], midpoints, 2 * distinct[-1] - midpoints[-1]]
