"""Encode outcome columns as numbers for the likelihoods, and decode them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from clustglmm_jax.design.frames import (
    describe_rows,
    format_values,
    get_column,
    is_numeric_column,
    read_finite_column,
    read_numeric_column,
)
from clustglmm_jax.design.levels import (
    Level,
    check_distinct_levels,
    encode_levels,
    list_observed_levels,
    normalize_level,
    raise_if_missing_marker,
    raise_if_number_or_time_text,
)
from clustglmm_jax.design.limits import MAX_MAGNITUDE
from clustglmm_jax.design.text import drop_missing_markers
from clustglmm_jax.models.families import Support

MAX_OUTCOME_LEVELS = 50
"""The maximum number of levels of an ordinal or categorical outcome."""

_LEVEL_COUNT_HINT = "Check that it is the right column; merge levels, or use a numeric family."


def learn_levels(
    data: pd.DataFrame, name: str, support: Support, levels: Iterable[Any] | None = None
) -> tuple[Level, ...] | None:
    """Determine an outcome's levels, baseline first; numeric outcomes have none.

    They are ``levels`` if given, else a Categorical's categories, else the sorted values. Declared
    levels are kept even if they never occur. The column need not exist when ``levels`` is given
    or the outcome is binary (it is then 0/1), so that it can be simulated.
    """
    if support in ("real", "count"):
        if levels is not None:
            raise ValueError(f"The outcome {name!r} is numeric and has no levels. Drop levels=.")
        return None
    if levels is not None:
        outcome_levels = _validate_declared_levels(levels, name)
    elif support == "binary" and name not in data.columns:
        outcome_levels = (0, 1)
    else:
        outcome_levels = _infer_column_levels(get_column(data, name, role="outcome"), support)

    if support == "binary" and len(outcome_levels) > 2:
        raise ValueError(
            f"The binary outcome {name!r} has {len(outcome_levels)} values: "
            f"{format_values(outcome_levels)}. Recode it to two, with None where it is missing, "
            "or use the ordinal or categorical family."
        )
    if len(outcome_levels) < 2:
        observed = (
            f"only {format_values(outcome_levels)}" if outcome_levels else "no observed value"
        )
        raise ValueError(
            f"The outcome {name!r} needs at least two levels, but has {observed}. "
            "List them with levels=."
        )
    if len(outcome_levels) > MAX_OUTCOME_LEVELS:
        raise ValueError(
            f"The outcome {name!r} has {len(outcome_levels)} levels, and at most "
            f"{MAX_OUTCOME_LEVELS} are allowed. {_LEVEL_COUNT_HINT}"
        )
    return outcome_levels


def encode_response(
    data: pd.DataFrame,
    name: str,
    support: Support,
    levels: Sequence[Level] | None,
    trials: str | int | None = None,
) -> Float[np.ndarray, " rows"]:
    """Read an outcome as float64: NaN where missing, and codes 0..K-1 for categories.

    `trials` is that of a binomial outcome, and selects the correction in a message.
    """
    if levels is not None:
        codes = encode_levels(get_column(data, name, role="outcome"), levels, role="outcome")
        return np.where(codes < 0, np.nan, codes)

    values = read_numeric_column(data, name, role="outcome")
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(
            f"The outcome {name!r} is {values[is_infinite][0]} in "
            f"{describe_rows(data, is_infinite)}. Correct those values, or set them to NaN to "
            "treat them as missing."
        )
    if support == "count" and (is_invalid := (values < 0) | (values % 1 > 0)).any():
        hint = "for a rate, give the count and the log exposure as offset=."
        if trials is not None:
            trials_code = f"data[{trials!r}]" if isinstance(trials, str) else trials
            hint = (
                "a binomial outcome is the number of successes, so convert a proportion with "
                f"(data[{name!r}] * {trials_code}{' / 100' * bool(np.nanmax(values) > 1)}).round()."
            )
        raise ValueError(
            f"The count outcome {name!r} is negative or fractional in "
            f"{describe_rows(data, is_invalid)}, for example {values[is_invalid][0]}. Set codes "
            f"for missing values to NaN; {hint}"
        )
    return values


def read_trials(
    rows: pd.DataFrame, trials: str | int | None, successes: Float[np.ndarray, " rows"] | float = 0
) -> Float[np.ndarray, " rows"]:
    """Return each row's number of trials, which is 1 unless the outcome is binomial."""
    if trials is None:
        return np.ones(len(rows))
    if isinstance(trials, str):
        trial_counts = read_finite_column(rows, trials, role="trials column")
    else:
        trial_counts = np.full(len(rows), float(trials))
    if (is_invalid := (trial_counts < successes) | (trial_counts % 1 > 0)).any():
        raise ValueError(
            f"trials={trials!r} is fractional or less than the number of successes in "
            f"{describe_rows(rows, is_invalid)}, for example {trial_counts[is_invalid][0]:g}. "
            "It must count successes and failures together."
        )
    return trial_counts


def decode_response(
    codes: Float[np.ndarray, " rows"], support: Support, levels: Sequence[Level] | None
) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Convert encoded values back to the original labels or numbers; NaN stays missing.

    Text is returned as a Categorical, which keeps the order of the levels for a later fit.
    """
    codes = np.asarray(codes, dtype=np.float64)
    is_missing = np.isnan(codes)
    if levels is None:
        return codes if support == "real" or is_missing.any() else codes.astype(np.int64)
    labels = pd.Categorical.from_codes(
        np.where(is_missing, -1, codes).astype(np.int64), list(levels), ordered=support == "ordered"
    )
    return labels if any(isinstance(level, str) for level in levels) else np.asarray(labels)


def validate_response(values: Float[np.ndarray, " rows"], name: str, support: Support) -> None:
    """Raise if the encoded outcome is entirely missing, real and constant, or too large."""
    if np.isnan(values).all():
        raise ValueError(f"The outcome {name!r} has no observed value. Remove it from the model.")
    if support == "real" and np.nanmin(values) == np.nanmax(values):
        raise ValueError(
            f"The outcome {name!r} is constant (always {np.nanmin(values)}), so it has no "
            "variance to estimate. Remove it from the model."
        )
    if (magnitude := np.nanmax(abs(values))) > MAX_MAGNITUDE:
        raise ValueError(
            f"The outcome {name!r} has a value of magnitude {magnitude:g}, and the limit is "
            f"{MAX_MAGNITUDE:g}. Set codes for missing values to NaN, or change the unit."
        )


def _validate_declared_levels(levels: Iterable[Any], name: str) -> tuple[Level, ...]:
    if isinstance(levels, str | set | frozenset) or not isinstance(levels, Iterable):
        raise ValueError(f"The levels of {name!r} must be a list in order, not {levels!r}.")
    levels = list(levels)
    if pd.Series(levels, dtype=object).isna().any():
        raise ValueError(f"The levels of {name!r} include a missing value. Remove it.")
    declared = tuple(map(normalize_level, levels))
    check_distinct_levels(declared, name, role="outcome")
    return declared


def _raise_if_proportions(column: pd.Series) -> None:
    values = np.array(column.dropna().unique(), dtype=float)
    if len(values) > 2 and values.min() >= 0 and values.max() <= 1:
        raise ValueError(
            f"The binary outcome {column.name!r} has {len(values)} values from 0 to 1: "
            f"{format_values(np.sort(values))}. For proportions, use "
            "Outcome('binomial', trials=...) with the number of successes as the outcome. For "
            "grades, use the ordinal family."
        )


def _infer_column_levels(column: pd.Series, support: Support) -> tuple[Level, ...]:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if not is_categorical and not is_numeric_column(column, role="outcome"):
        raise_if_number_or_time_text(
            column, role="outcome", hint="If these are its labels, list them in levels=."
        )
    elif not is_categorical and support == "binary":
        _raise_if_proportions(column)
    outcome_levels = list_observed_levels(
        column, role="outcome", max_count=MAX_OUTCOME_LEVELS, hint=_LEVEL_COUNT_HINT
    )
    categories = list(column.cat.categories) if is_categorical else []
    raise_if_missing_marker(
        column, categories or outcome_levels, role="outcome", hint="list all the levels in levels="
    )
    if is_categorical and not (support == "binary" and len(outcome_levels) == 2):
        outcome_levels = _validate_declared_levels(
            drop_missing_markers(categories), str(column.name)
        )

    is_text = any(isinstance(level, str) for level in outcome_levels)
    if support == "ordered" and is_text and not (is_categorical and column.cat.ordered):
        raise ValueError(
            f"The ordinal outcome {column.name!r} is text with no order: "
            f"{format_values(outcome_levels)}. List the levels from lowest to highest with "
            "levels=, or make it an ordered Categorical."
        )
    if not is_text and not np.isfinite(np.array(outcome_levels, dtype=float)).all():
        raise ValueError(
            f"The outcome {column.name!r} has an infinite value among "
            f"{format_values(outcome_levels)}. Correct it, or set it to NaN to treat it as missing."
        )
    if support == "binary" and len(outcome_levels) < 2 and set(outcome_levels) <= {0, 1}:
        return (False, True) if outcome_levels and isinstance(outcome_levels[0], bool) else (0, 1)
    return outcome_levels
