"""Detection of gross outliers in a Gaussian outcome, such as a missing-value code of 999."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.posterior.identified import IdentifiedPosterior

_MIN_GAP_RATIO = 4.0  # of the smallest outlier's residual to the largest other residual
_MAX_OUTLIER_FRACTION = 0.02  # of the rows
_MIN_ROW_COUNT = 20
_MAX_LISTED_COUNT = 5


def report_outliers(identified: IdentifiedPosterior) -> list[str]:
    """Return one message for each outcome that has outliers."""
    dataset, messages = identified.dataset, []
    for regression in (x for x in dataset.design.regressions if x.family.has_sigma):
        rows, values, codes = dataset.select_observed_rows(regression)
        responses = values - regression.build_offset(rows)
        outliers = find_outliers(responses, regression.build_columns(rows), codes)
        if len(outliers):
            descriptions = [
                f"{values[row]:g} for subject {format_values(dataset.layout.ids[codes[[row]]])} "
                f"in row {format_values(rows.index[[row]])}"
                for row in outliers[:_MAX_LISTED_COUNT]
            ]
            messages.append(
                f"{regression.name!r} has {len(outliers)} outlier{'s' * (len(outliers) > 1)}: "
                f"{'; '.join(descriptions)}{'; ...' * (len(outliers) > _MAX_LISTED_COUNT)}. "
                "The fit uses every value. Set an error, or a code for a missing value, to NaN "
                "and fit again."
            )
    return messages


def find_outliers(
    values: Float[np.ndarray, " row"],
    columns: Float[np.ndarray, "row column"],
    subject_codes: Int[np.ndarray, " row"],
) -> Int[np.ndarray, " outlier"]:
    """Return the indices of the residuals above a wide gap in size, largest first.

    Residuals are from a pooled regression and from the subject's median, since an outlier biases
    the fitted model toward itself. A heavy tail has no such gap.
    """
    if len(values) < _MIN_ROW_COUNT:
        return np.zeros(0, int)
    basis = np.linalg.qr(np.column_stack([np.ones(len(values)), columns]))[0]
    tails = [_MAX_OUTLIER_FRACTION, 1 - _MAX_OUTLIER_FRACTION]
    clipped = np.clip(values, *np.quantile(values, tails, method="nearest"))
    pooled = pd.Series(values - basis @ (basis.T @ clipped))
    groups = pooled.groupby(subject_codes)
    within = (pooled - groups.transform("median")).where(groups.transform("size") > 1, pooled)
    residuals = np.minimum(abs(within), abs(pooled)).to_numpy()
    order = np.argsort(-residuals)[: int(_MAX_OUTLIER_FRACTION * len(values)) + 2]
    # The lower bound keeps an ordinary change from being flagged if most subjects are constant.
    next_residuals = np.maximum(residuals[order[1:]], np.quantile(abs(pooled), 0.5) / 2)
    is_gap = residuals[order[:-1]] > _MIN_GAP_RATIO * next_residuals
    return order[: np.flatnonzero(is_gap).max(initial=-1) + 1]
