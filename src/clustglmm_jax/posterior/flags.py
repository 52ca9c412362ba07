"""Mark the tables of a fit that has not converged."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import pandas as pd

NOT_CONVERGED = "NOT CONVERGED"
Arguments = ParamSpec("Arguments")


def flag_table(
    method: Callable[Concatenate[Any, Arguments], pd.DataFrame],
) -> Callable[Concatenate[Any, Arguments], pd.DataFrame]:
    """Set ``attrs["converged"]`` on a fit's table, and add a heading if it is False.

    The heading is the name of the columns, which pandas prints in the corner, in text and HTML.
    Columns that have a name keep it.
    """

    @functools.wraps(method)
    def wrapper(fit: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> pd.DataFrame:
        table = method(fit, *args, **kwargs)
        table.attrs["converged"] = fit.converged
        if not fit.converged and table.columns.name is None:
            table.columns = table.columns.rename(NOT_CONVERGED)
        return table

    return wrapper
