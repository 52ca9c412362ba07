"""The result of `Model.fit_many`."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from clustglmm_jax.batch.fits import Fits, warn_of_unequal_codings
from clustglmm_jax.mixture import alignment
from clustglmm_jax.mixture.fit import Fit


class MixtureFits(Fits):
    """Fits of a mixture by key."""

    def summary(self, reference: alignment.Reference | None = None, **options: Any) -> pd.DataFrame:
        """Stack the members' summaries, with their clusters numbered consistently.

        Parameters
        ----------
        reference
            A fit, or parameters as `Model.simulate` takes them. Members with as many clusters are
            numbered to match it, and other members to match the first with their number.
        options
            Those of the members' `summary`.

        Returns
        -------
        DataFrame
            A row for each `dataset` and `parameter`, with the columns of a member's summary,
            `converged` and `n_clusters`. With a `reference`, the column of that name has its
            value or posterior mean, or NaN where it has no parameter of that shape.
        """
        table = self.stack_tables(self._summarize_members(reference, options))
        warn_of_unequal_codings([*self.values(), *[reference] * isinstance(reference, Fit)])
        return table

    def _summarize_members(
        self, reference: alignment.Reference | None, options: dict[str, Any]
    ) -> Iterator[pd.DataFrame]:
        targets = {} if reference is None else {alignment.count_clusters(reference): reference}
        for fit in self.values():
            target = targets.setdefault(fit.n_clusters, fit)
            values = alignment.convert_reference(fit, target)
            fit = alignment.align_clusters(fit, values)
            table = fit.summary(**options).assign(
                converged=fit.converged, n_clusters=fit.n_clusters
            )
            if reference is not None:
                is_comparable = target is reference
                table["reference"] = (
                    alignment.tabulate_reference(fit, values) if is_comparable else math.nan
                )
            yield table
