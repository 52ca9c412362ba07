"""A column of numbers, dates or durations as a time axis."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from clustglmm_jax.design.frames import get_column, raise_if_missing, read_numeric_column

_DAY = pd.Timedelta(days=1)


@dataclass(frozen=True)
class TimeAxis:
    """Times as numbers: those given, or the days since `origin`. NaN is missing.

    The origin of dates is the Unix epoch, in their time zone. That of durations is a zero duration.
    """

    values: Float[np.ndarray, " row"]
    origin: pd.Timestamp | pd.Timedelta | None

    @classmethod
    def from_column(cls, data: pd.DataFrame, name: str, *, role: str) -> Self:
        column = get_column(data, name, role=role)
        if not is_time_column(column):
            return cls(read_numeric_column(data, name, role=role), None)
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        if _infer_dtype(column).startswith("timedelta"):
            times, origin = pd.to_timedelta(column.astype(object)), pd.Timedelta(0)
        else:
            times = pd.DatetimeIndex(column)
            origin = pd.Timestamp(0, unit="s", tz=times.tz)
        return cls(np.asarray((times - origin) / _DAY, float), origin)

    @classmethod
    def from_finite_column(cls, data: pd.DataFrame, name: str) -> Self:
        """Read the time column `name`, and raise if a value is missing."""
        axis = cls.from_column(data, name, role="time")
        raise_if_missing(data, ~np.isfinite(axis.values), name, role="time")
        return axis

    def to_index(self, values: Float[np.ndarray, " point"]) -> pd.Index:
        """Convert positions on this axis back to the type of the original column."""
        if self.origin is None:
            return pd.Index(values)
        return self.origin + pd.to_timedelta(values, "D").round("ms")


def is_time_column(column: pd.Series) -> bool:
    """Whether a column holds dates, periods or durations."""
    return _infer_dtype(column).startswith(("date", "timedelta", "period"))


def _infer_dtype(column: pd.Series) -> str:
    return pd.api.types.infer_dtype(column, skipna=True)
