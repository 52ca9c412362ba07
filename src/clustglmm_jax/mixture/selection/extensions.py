"""The extensions that a fit may add to the user's outcomes, to absorb continuous variation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.formulas.parser import list_formula_columns, list_terms, quote_name
from clustglmm_jax.design.formulas.terms import learn_terms
from clustglmm_jax.design.outcome import DEFAULT_RANDOM, Outcome
from clustglmm_jax.design.rank import check_rank
from clustglmm_jax.design.regression import Regression

# Per outcome, including the intercept. Categorical outcomes cannot identify more than two.
_MAX_NUMERIC_COLUMNS, _MAX_CATEGORY_COLUMNS = 4, 2
_MAX_EFFECT_COUNT = 32  # of all outcomes together
_MIN_VARYING_FRACTION = 0.1  # of the subjects, within which a covariate must vary


class OutcomeExtension(NamedTuple):
    """The additions to one outcome's model."""

    slopes: tuple[str, ...] = ()  # terms of its cluster formula that get random effects
    subject_variance: bool = False
    overdispersion: bool = False

    def apply(self, outcome: Outcome) -> Outcome:
        """Return `outcome` with these additions, and defaults for other unspecified options."""
        return replace(
            outcome,
            family="negative_binomial" if self.overdispersion else outcome.family,
            random=outcome.random or " + ".join(self.slopes) or DEFAULT_RANDOM,
            subject_variance=self.subject_variance or bool(outcome.subject_variance),
        )

    def describe(self) -> list[str]:
        descriptions = {
            f"random={' + '.join(self.slopes)!r}": self.slopes,
            "subject_variance=True": self.subject_variance,
            "overdispersion (family 'negative_binomial')": self.overdispersion,
        }
        return [text for text, is_added in descriptions.items() if is_added]


def list_possible_extensions(
    dataset: PreparedDataset, outcomes: dict[str, Outcome]
) -> list[OutcomeExtension]:
    """Return the largest extension of each of the user's `outcomes` that the data can identify."""
    design, extensions = dataset.design, []
    remaining_effect_count = max(_MAX_EFFECT_COUNT - len(design.effect_names), 0)
    for index, regression in enumerate(design.regressions):
        outcome = outcomes[regression.name]
        rows, _, codes = dataset.select_observed_rows(regression)
        # A quarter of the subjects must have a residual degree of freedom left.
        row_count = int(np.quantile(np.unique(codes, return_counts=True)[1], 0.75))
        copy_count = regression.term_size if outcome.random_by_level else 1
        max_columns = min(
            _MAX_CATEGORY_COLUMNS if regression.levels else _MAX_NUMERIC_COLUMNS,
            row_count - 1,
            1 + remaining_effect_count // (len(outcomes) - index) // copy_count,
        )
        slopes = () if outcome.random else _list_slopes(regression, rows, codes, max_columns)
        remaining_effect_count -= (count_columns(slopes, rows) - 1) * copy_count
        is_variance_unspecified = outcome.family == "gaussian" and outcome.subject_variance is None
        extensions.append(
            OutcomeExtension(
                slopes,
                is_variance_unspecified and row_count > 1,
                outcome.family == "poisson" and row_count > 1,
            )
        )
    return extensions


def is_extension_of(fitted: Outcome, specified: Outcome) -> bool:
    """Whether a fit could have chosen `fitted` for the user's `specified`."""
    extension = OutcomeExtension(
        (fitted.random or DEFAULT_RANDOM,),
        bool(fitted.subject_variance)
        and specified.subject_variance is None
        and specified.family == "gaussian",
        (specified.family, fitted.family) == ("poisson", "negative_binomial"),
    )
    return extension.apply(specified) == fitted


def count_columns(slopes: Sequence[str], rows: pd.DataFrame) -> int:
    """Return the number of columns of a random design with an intercept and `slopes`."""
    return len(learn_terms(" + ".join(["1", *slopes]), rows).names)


def _list_slopes(
    regression: Regression, rows: pd.DataFrame, subject_codes: np.ndarray, max_columns: int
) -> tuple[str, ...]:
    """Return the cluster terms that vary within subjects, in order, up to `max_columns`.

    Where a term such as a spline has too many columns, its covariates replace it.
    """

    def is_varying_within_subjects(column: str) -> bool:
        return (rows[column].groupby(subject_codes).nunique() > 1).mean() >= _MIN_VARYING_FRACTION

    def is_usable(slopes: tuple[str, ...]) -> bool:
        try:
            terms = learn_terms(" + ".join(slopes), rows)
            check_rank(terms.build_matrix(rows), terms.names)
        except ValueError:  # collinear terms, or a covariate that is no term by itself
            return False
        return count_columns(slopes[:-1], rows) < len(terms.names) <= max_columns

    slopes: tuple[str, ...] = ()
    for term in list_terms(regression.outcome.cluster):
        columns = list_formula_columns(term)
        if all(map(is_varying_within_subjects, columns)):
            candidates = ((*slopes, x) for x in (term, *map(quote_name, columns)))
            slopes = next(filter(is_usable, candidates), slopes)
    return slopes
