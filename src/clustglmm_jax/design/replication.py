"""The variation within subjects that separates a random intercept from the residual."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax.design.formulas.terms import Terms

_RELATIVE_TOLERANCE = 1e-9


def check_random_intercept(
    name: str,
    random_terms: Terms,
    rows: pd.DataFrame,
    values: Float[np.ndarray, " row"],
    subject_codes: Int[np.ndarray, " row"],
    *,
    residual: str,
    hint: str,
) -> None:
    """Raise if the outcome has one value per subject and `random_terms` span an intercept.

    `residual` names the residual's scale, and `hint` the model to fit to one row per subject.
    """
    last_values = np.zeros(subject_codes.max() + 1)
    last_values[subject_codes] = values
    if abs(values - last_values[subject_codes]).max() > _RELATIVE_TOLERANCE * np.ptp(values):
        return
    if "Intercept" not in random_terms.names:
        matrix = random_terms.build_matrix(rows)
        if not np.allclose(matrix @ np.linalg.lstsq(matrix, np.ones(len(rows)))[0], 1):
            return
    if (max_row_count := np.bincount(subject_codes).max()) > 1:
        raise ValueError(
            f"The outcome {name!r} is constant within every subject, over up to {max_row_count} "
            f"rows (for example {values[0]:g}), so {residual} and the random intercept are not "
            "identifiable. If it was measured once, keep it in one row of each subject, set the "
            f"duplicates to NaN, and {hint}."
        )
    raise ValueError(
        f"The outcome {name!r} has one row for every subject, so {residual} and the random "
        "intercept are not identifiable. Check that subject= names the column of ids, and reshape "
        f"wide data with pd.wide_to_long. If it was measured once, {hint}."
    )
