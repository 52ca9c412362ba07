"""The result of `fit_many`, and one table of all its members."""

import warnings
from collections.abc import Hashable, Iterable
from typing import Any

import pandas as pd

from clustglmm_jax.design.frames import format_values

_SUMMARY_COLUMNS = ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]


class Fits(dict):
    """Fits by key. `errors` has the exception of each data set that could not be fitted."""

    def __init__(self, results: Iterable[tuple[Hashable, Any]] = ()) -> None:
        self.errors: dict[Hashable, Exception] = {}
        for key, result in results:
            (self.errors if isinstance(result, Exception) else self)[key] = result

    def summary(self, **options: Any) -> pd.DataFrame:
        """Stack the members' summaries with these `options`, by `dataset` and `parameter`."""
        if options.pop("reference", None) is not None:
            raise ValueError("reference= numbers clusters, and these fits have none.")
        warn_of_unequal_codings(self.values())
        return self.stack_tables(
            member.summary(**options).assign(converged=member.converged) for member in self.values()
        )

    def stack_tables(self, tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
        """Join one table for each member, whose index has the parameters."""
        frames = []
        for key, table in zip(self, tables, strict=True):
            frames.append(table.rename_axis(index="parameter", columns=None).reset_index())
            frames[-1].insert(0, "dataset", [key] * len(table))
        if not frames:
            return pd.DataFrame(columns=["dataset", "parameter", *_SUMMARY_COLUMNS, "converged"])
        return pd.concat(frames, ignore_index=True)


def warn_of_unequal_codings(fits: Iterable[Any]) -> None:
    """Warn if knots, centers or baselines, which are learned from each data set, differ."""
    codings: dict[tuple[str, str], set[str]] = {}
    for fit in fits:
        for name, terms in fit.design.list_terms():
            for factor in terms.factors:
                coding = factor.state, (factor.levels or [])[:1]
                codings.setdefault((name, factor.label), set()).add(repr(coding))
    if labels := dict.fromkeys(
        label for (_, label), variants in codings.items() if len(variants) > 1
    ):
        warnings.warn(
            f"The coefficients of {format_values(labels)} are not comparable between these fits, "
            "because each learned its own knots, center or baseline. Fix those in the formula, as "
            "in I((age - 70) / 10), bs(age, knots=[70], lower_bound=60, upper_bound=90) or "
            "C(arm, Treatment('placebo')), or compare predictions.",
            stacklevel=3,
        )
