"""One factor of a formula (``age``, ``sex``, ``bs(age, df=4)``) and its learned state."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from jaxtyping import Float, Int

from clustglmm_jax.design.formulas.expressions import (
    BasisExpansion,
    CategoricalValue,
    Expression,
    parse_expression,
)
from clustglmm_jax.design.formulas.parser import quote_name
from clustglmm_jax.design.formulas.r_syntax import suggest_r_correction
from clustglmm_jax.design.frames import (
    TEXT_SAMPLE_SIZE,
    describe_rows,
    format_values,
    get_column,
    is_numeric_column,
    raise_if_missing,
    raise_if_time_text,
    read_finite_column,
    read_numeric_column,
)
from clustglmm_jax.design.levels import (
    Level,
    encode_levels,
    list_observed_levels,
    normalize_level,
    raise_if_missing_marker,
    raise_if_number_or_time_text,
)
from clustglmm_jax.design.limits import MAX_MAGNITUDE

_MAX_COVARIATE_LEVELS = 100
_MAX_EXPLICIT_FACTOR_LEVELS = 1000  # for a covariate inside C()

_ROLE = "covariate"


@dataclass(frozen=True, eq=False)
class EvaluatedFactor:
    """A factor evaluated on a frame: numeric columns, or level codes with their contrasts."""

    label: str
    columns: dict[str, Float[np.ndarray, " rows"]]
    spans_intercept: bool
    codes: Int[np.ndarray, " rows"] | None = None
    levels: tuple[Level, ...] = ()
    contrasts: Any = None

    def build_columns(self, is_reduced: bool) -> dict[str, np.ndarray]:
        """Return the columns by name, without one if `is_reduced`.

        The columns of a categorical factor have one entry per level; index them with `codes`.
        """
        if self.codes is None:
            return dict(list(self.columns.items())[is_reduced:])
        if is_reduced and len(self.levels) == 1:
            raise ValueError(
                f"The covariate {self.label!r} is constant (always {format_values(self.levels)}), "
                "so its effect cannot be estimated. Remove it, or list all its levels with "
                "C(column, levels=[...])."
            )
        levels = list(self.levels)
        template = self.contrasts.get_factor_format(levels, reduced_rank=is_reduced)
        try:
            coding_matrix = self.contrasts.get_coding_matrix(levels, reduced_rank=is_reduced)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The contrasts in {self.label} do not fit its levels, "
                f"{format_values(levels)}: {error}"
            ) from error
        return {
            template.format(name=self.label, field=field): column
            for field, column in zip(
                coding_matrix.columns, coding_matrix.to_numpy(dtype=float).T, strict=True
            )
        }


@dataclass(frozen=True)
class Factor:
    """A factor with its learned state, in JSON-safe fields.

    Attributes
    ----------
    label, source
        Its name in results, and its expression.
    inputs
        For each column read: None for numbers, else its ``levels`` and whether ``ordered``.
    state
        Knots, centers and scales.
    levels
        The levels of its value, or None if that is numeric.
    """

    label: str
    source: str
    inputs: dict[str, dict[str, Any] | None]
    state: dict[str, Any]
    levels: list[Level] | None

    def evaluate(self, data: pd.DataFrame) -> EvaluatedFactor:
        """Compute the factor on any rows, with the learned levels and knots."""
        return _encode_factor(
            self, _evaluate_source(self.source, self.inputs, self.state, data), data
        )


def learn_factor(
    label: str, source: str, data: pd.DataFrame, bounds_data: pd.DataFrame | None
) -> tuple[Factor, EvaluatedFactor]:
    """Learn a factor's levels and knots; also return its values on `data`."""
    expression = parse_expression(source)
    expression.check_precedence()
    inputs = {
        name: _learn_input(get_column(data, name, role=_ROLE), expression)
        for name in expression.variables
    }
    state: dict[str, Any] = {}
    value = _evaluate_source(source, inputs, state, data, bounds_data)
    levels = None
    if isinstance(value, CategoricalValue):
        declared = value.levels
        if declared is None:
            declared = _list_levels(
                pd.Series(value.values, name=label), _MAX_EXPLICIT_FACTOR_LEVELS
            )
        levels = list(dict.fromkeys(map(normalize_level, declared)))
        if expression.categorical_column is not None:
            # New data may hold declared levels that these rows lack.
            inputs[expression.categorical_column] = {"levels": levels, "ordered": False}
    factor = Factor(label, source, inputs, state, levels)
    return factor, _encode_factor(factor, value, data)


def check_magnitude(column: Float[np.ndarray, " rows"], label: str) -> None:
    """Raise if the sum of squares of `column`, from the term `label`, could overflow."""
    if (magnitude := abs(column).max(initial=0)) > MAX_MAGNITUDE:
        raise ValueError(
            f"The term {label} has a value of magnitude {magnitude:g}, and the limit is "
            f"{MAX_MAGNITUDE:g}. Correct that value, or change the unit."
        )


def _list_levels(column: pd.Series, max_count: int) -> list[Level]:
    hint = "If it holds numbers, convert it with pd.to_numeric; otherwise merge levels."
    return list(list_observed_levels(column, role=_ROLE, max_count=max_count, hint=hint))


def _learn_input(column: pd.Series, expression: Expression) -> dict[str, Any] | None:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    is_explicit_factor = column.name == expression.categorical_column
    name = quote_name(str(column.name))
    hint = f"If it is a factor, write C({name})."
    if is_categorical and not is_explicit_factor:
        raise_if_time_text(
            column.cat.categories[:TEXT_SAMPLE_SIZE], column.name, role=_ROLE, hint=hint
        )
    elif not is_explicit_factor:
        if is_numeric_column(column, role=_ROLE):
            return None
        raise_if_number_or_time_text(column, role=_ROLE, hint=hint)
    levels = _list_levels(
        column, _MAX_EXPLICIT_FACTOR_LEVELS if is_explicit_factor else _MAX_COVARIATE_LEVELS
    )
    if not (is_explicit_factor and expression.has_declared_levels):
        declaration = f"C({name}, levels=[{format_values(levels, max_count=12)}])"
        raise_if_missing_marker(column, levels, role=_ROLE, hint=f"write {declaration}")
    return {"levels": levels, "ordered": bool(is_categorical and column.cat.ordered)}


def _read_input(data: pd.DataFrame, name: str, input_spec: dict[str, Any] | None) -> Any:
    if input_spec is None:
        return read_finite_column(data, name, role=_ROLE)
    codes = encode_levels(get_column(data, name, role=_ROLE), input_spec["levels"], role=_ROLE)
    raise_if_missing(data, codes < 0, name, role=_ROLE)
    return pd.Categorical.from_codes(codes, input_spec["levels"], ordered=input_spec["ordered"])


def _read_valid_inputs(data: pd.DataFrame, inputs: dict[str, Any]) -> dict[str, Any]:
    """Read the inputs in the rows where each is a finite number or a learned level."""
    is_valid = np.ones(len(data), bool)
    for name, input_spec in inputs.items():
        if input_spec is None:
            is_valid &= np.isfinite(read_numeric_column(data, name, role=_ROLE))
        else:
            is_valid &= data[name].isin(input_spec["levels"]).to_numpy(bool)
    return {
        name: _read_input(data[is_valid], name, input_spec) for name, input_spec in inputs.items()
    }


def _evaluate_source(
    source: str,
    inputs: dict[str, Any],
    state: dict[str, Any],
    data: pd.DataFrame,
    bounds_data: pd.DataFrame | None = None,
) -> Any:
    """Evaluate an expression to a `CategoricalValue`, a `BasisExpansion` or one number per row."""
    columns = {name: _read_input(data, name, input_spec) for name, input_spec in inputs.items()}
    read_bounds_columns = (
        None if bounds_data is None else partial(_read_valid_inputs, bounds_data, inputs)
    )
    try:
        value = parse_expression(source).evaluate(columns, state, read_bounds_columns)
        if isinstance(value, pd.Categorical) or np.asarray(value).dtype.kind == "U":
            value = CategoricalValue(value)
        if isinstance(value, CategoricalValue):
            if np.shape(value.values) != (len(data),):
                raise ValueError("it does not give one label per row")
            levels = None if value.levels is None else list(value.levels)
            return CategoricalValue(value.values, _resolve_contrasts(value.contrasts), levels)
        if isinstance(value, BasisExpansion):
            return value
        return np.broadcast_to(np.asarray(value, dtype=np.float64), len(data))
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        reason = str(error).rstrip(".")
        message = f"Cannot compute {source} in the formula: {reason}."
        raise ValueError(f"{message} {suggest_r_correction(source)}".strip()) from error


def _resolve_contrasts(contrasts: Any) -> Contrasts:
    if contrasts is None:
        return TreatmentContrasts()
    if isinstance(contrasts, list):
        return CustomContrasts(np.atleast_2d(np.array(contrasts, dtype=float)))
    if not isinstance(contrasts, Contrasts):
        raise TypeError("the second argument of C must be contrasts, such as Treatment('a') or Sum")
    return contrasts


def _encode_factor(factor: Factor, value: Any, data: pd.DataFrame) -> EvaluatedFactor:
    label = factor.label
    if isinstance(value, CategoricalValue):
        levels = tuple(factor.levels or ())
        codes = encode_levels(pd.Series(value.values, data.index, name=label), levels, role=_ROLE)
        raise_if_missing(data, codes < 0, label, role=_ROLE)
        spans_intercept = value.contrasts.get_spans_intercept(levels, reduced_rank=False)
        return EvaluatedFactor(label, {}, spans_intercept, codes, levels, value.contrasts)

    if isinstance(value, BasisExpansion):
        columns = {f"{label}[{field}]": column for field, column in value.columns.items()}
    else:
        columns = {label: value}
    for column in columns.values():
        if not (is_finite := np.isfinite(column)).all():
            raise ValueError(
                f"The term {label} is undefined or infinite in {describe_rows(data, ~is_finite)}. "
                f"Check {format_values(factor.inputs)} there, or change the transformation."
            )
        check_magnitude(column, label)
    return EvaluatedFactor(
        label, columns, isinstance(value, BasisExpansion) and value.spans_intercept
    )
