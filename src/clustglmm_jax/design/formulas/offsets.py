"""The offset of an outcome: a column or an expression, on the scale of the linear predictor."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logsumexp, xlogy

from clustglmm_jax.design.formulas.expressions import parse_expression
from clustglmm_jax.design.formulas.factors import Factor, learn_factor
from clustglmm_jax.design.formulas.parser import quote_name
from clustglmm_jax.design.frames import describe_rows, read_finite_column

_MAX_LOG_OFFSET = 40  # exp(40) is 2e17
_MIN_DEVIANCE_RATIO, _MIN_DEVIANCE_DIFFERENCE = 2, 25
_LOGARITHM_NAME_PATTERN = re.compile(r"(?<![a-z])(log|ln)", re.IGNORECASE)


def learn_offset(text: str, rows: pd.DataFrame) -> Factor:
    """Resolve `text` to a column of `rows` if there is one of that name, else to an expression."""
    source = f"Q({text!r})" if text in rows.columns else text
    try:
        names = parse_expression(source).variables
    except ValueError as error:
        raise ValueError(
            f"offset={text!r} is neither a column of the data nor a valid expression. {error}"
        ) from error
    for name in names:
        read_finite_column(rows, name, role="offset")
    # A Categorical of numbers counts as numeric in an offset.
    factor, values = learn_factor(text, source, rows[list(names)].astype(float), None)
    if len(values.columns) != 1:
        raise ValueError(f"offset={text!r} must give one number for each row, as 'log(days)' does.")
    return factor


def compute_offset(
    factor: Factor, rows: pd.DataFrame, *, is_log_scale: bool
) -> Float[np.ndarray, " row"]:
    """Evaluate the offset. If `is_log_scale`, raise on values too large for a logarithm."""
    for name in factor.inputs:
        read_finite_column(rows, name, role="offset")
    (offset,) = factor.evaluate(rows).columns.values()
    if (
        is_log_scale
        and not _is_declared_link_scale(factor)
        and (is_large := offset > _MAX_LOG_OFFSET).any()
    ):
        raise _build_exposure_error(
            factor,
            f"exceeds {_MAX_LOG_OFFSET} in {describe_rows(rows, is_large)}, up to {offset.max():g}",
        )
    return offset


def check_offset_against_counts(
    factor: Factor, offset: Float[np.ndarray, " row"], counts: Float[np.ndarray, " row"]
) -> None:
    """Raise if the offset is a small exposure without its log, such as 1 to 12 months.

    The test is whether `counts` are proportional to `offset` rather than to exp(offset), by the
    deviance of a Poisson model with one rate. Logarithms are rarely all integers, so an integer
    offset needs less evidence.
    """
    if (
        _is_declared_link_scale(factor)
        or _LOGARITHM_NAME_PATTERN.search(factor.label)
        or offset.min() < 0
    ):
        return
    offset, counts = offset[offset > 0], counts[offset > 0]
    if not counts.any() or np.ptp(offset) == 0:
        return
    deviance, log_deviance, null_deviance = (
        _compute_deviance(counts, x) for x in (offset, np.log(offset), np.zeros(len(offset)))
    )
    is_strong_evidence = (
        deviance > _MIN_DEVIANCE_RATIO * log_deviance and log_deviance < null_deviance
    )
    if deviance > log_deviance + _MIN_DEVIANCE_DIFFERENCE and (
        is_strong_evidence or not (offset % 1).any()
    ):
        raise _build_exposure_error(
            factor,
            f"runs from {offset.min():g} to {offset.max():g}, and the counts are closer to "
            "proportional to it than to its exponential",
        )


def _is_declared_link_scale(factor: Factor) -> bool:
    """Whether the user wrote ``I(...)``, which declares the offset to be on the link scale."""
    return factor.source.startswith("I(")


def _compute_deviance(counts: np.ndarray, offset: np.ndarray) -> float:
    log_means = offset - logsumexp(offset) + np.log(counts.sum())
    return 2 * float(np.sum(xlogy(counts, counts) - counts * log_means))


def _build_exposure_error(factor: Factor, evidence: str) -> ValueError:
    expression = factor.label if factor.source == factor.label else quote_name(factor.label)
    return ValueError(
        f"The offset {factor.label!r} {evidence}, so it looks like an exposure without its "
        f"logarithm. Write offset={f'log({expression})'!r}. If it is on the scale of the linear "
        f"predictor already, write offset={f'I({expression})'!r}."
    )
