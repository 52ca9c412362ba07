"""The expressions inside a formula, such as ``I(age**2)`` or ``bs(age, df=4)``.

Formulas also arrive in saved files, so they are never passed to ``eval``. They are interpreted
here, and are restricted to the allow-lists below. Every function is elementwise or stores its
learned state, so a prediction never depends on the other rows.
"""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from clustglmm_jax.design.frames import format_values
from clustglmm_jax.design.limits import MAX_BASIS_SIZE

_UFUNCS = (
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power"),
    *("abs", "sign", "floor", "ceil", "minimum", "maximum"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh"),
)
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS},
    "where": lambda condition, if_true, if_false: np.where(condition, if_true, if_false),
    "clip": lambda x, low, high: np.clip(x, low, high),
    "round": lambda x, decimals=0: np.round(x, decimals),
    "isin": lambda x, values: np.isin(x, values),
}
_SCALING_TRANSFORMS = ("scale", "center", "standardize")
_STATEFUL_TRANSFORMS = {
    name: TRANSFORMS[name] for name in ("bs", "cr", "cs", "cc", "poly", *_SCALING_TRANSFORMS)
}
_CONTRASTS = {
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{
        f"contr.{name}": getattr(TRANSFORMS["contr"], name)
        for name in ("treatment", "sum", "helmert", "diff", "poly", "SAS")
    },
}
_CONSTANTS = {"np.pi": np.pi, "np.e": np.e, "np.inf": np.inf, "TRUE": True, "FALSE": False}
_BOOLEAN_OPTIONS = ("raw", "center", "scale", "include_intercept")
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: np.isin,
    ast.NotIn: lambda x, values: ~np.isin(x, values),
}
_TOKEN_PATTERN = re.compile(r"""`[^`]+`|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^\W\d]\w*|\^""")
_MASKED_NAME_PATTERN = re.compile(r"_column_([0-9a-f]+)_")


@dataclass(frozen=True, eq=False)
class CategoricalValue:
    """The value of ``C(values, contrasts, levels=...)``."""

    values: Any
    contrasts: Any = None
    levels: Any = None


@dataclass(frozen=True, eq=False)
class BasisExpansion:
    """The named columns of a spline or polynomial, which may sum to one."""

    columns: dict[Any, np.ndarray]
    spans_intercept: bool = False


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_NUMPY_FUNCTIONS,
    **{f"np.{name}": function for name, function in _NUMPY_FUNCTIONS.items()},
    **_STATEFUL_TRANSFORMS,
    **_CONTRASTS,
    "I": lambda x: x,
    "C": CategoricalValue,
    # R's names
    "c": lambda *values: list(values),
    "ifelse": _NUMPY_FUNCTIONS["where"],
    "pmin": np.minimum,
    "pmax": np.maximum,
}


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression that uses only allowed operations.

    Attributes
    ----------
    variables
        The data columns that it reads.
    categorical_column
        The column ``x`` if the expression is ``C(x, ...)``, which makes it categorical.
    """

    tree: ast.expr
    variables: tuple[str, ...]
    categorical_column: str | None

    @property
    def has_declared_levels(self) -> bool:
        """Whether the expression is ``C(x, ...)`` with its levels listed."""
        return (
            self.categorical_column is not None
            and isinstance(self.tree, ast.Call)
            and (len(self.tree.args) > 2 or any(x.arg == "levels" for x in self.tree.keywords))
        )

    def check_precedence(self) -> None:
        """Raise on ``a > 1 & b < 2``: two comparisons in R, but one chain in Python."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Compare) and any(
                isinstance(operand, ast.BinOp) and isinstance(operand.op, ast.BitAnd | ast.BitOr)
                for operand in (node.left, *node.comparators)
            ):
                raise ValueError(
                    f"In {unmask_formula(ast.unparse(node))!r}, & and | bind more tightly than a "
                    "comparison. Put each comparison in parentheses, as in I((a > 1) & (b < 2))."
                )

    def evaluate(
        self,
        columns: Mapping[str, Any],
        state: dict[str, Any],
        read_bounds_columns: Callable[[], Mapping[str, Any]] | None = None,
    ) -> Any:
        """Compute the value. Knots, centers and scales not yet in ``state`` are added to it.

        A B-spline's default bounds also include the values from ``read_bounds_columns()``.
        """

        def evaluate_node(node: ast.expr) -> Any:
            if (name := _get_column_name(node)) is not None:
                return columns[name]
            match node:
                case ast.Constant():
                    return node.value
                case ast.List() | ast.Tuple():
                    return [evaluate_node(item) for item in node.elts]
                case ast.UnaryOp():
                    return _ARITHMETIC[type(node.op)](
                        _convert_to_floats(evaluate_node(node.operand))
                    )
                case ast.BinOp():
                    operands = (
                        _convert_to_floats(evaluate_node(node.left)),
                        _convert_to_floats(evaluate_node(node.right)),
                    )
                    return _ARITHMETIC[type(node.op)](*operands)
                case ast.Compare():
                    items = [evaluate_node(item) for item in (node.left, *node.comparators)]
                    pairs = zip(node.ops, items, items[1:], strict=False)
                    return reduce(np.logical_and, (_apply_comparison(*pair) for pair in pairs))
                case ast.Call():
                    function = ast.unparse(node.func)
                    arguments = [evaluate_node(item) for item in node.args]
                    options = {str(item.arg): evaluate_node(item.value) for item in node.keywords}
                    if function in _STATEFUL_TRANSFORMS:
                        learned = state.setdefault(ast.unparse(node), {})
                        if read_bounds_columns and not learned and _is_bounded(function, options):
                            argument = replace(self, tree=node.args[0])
                            extra_values = argument.evaluate(read_bounds_columns(), state)
                            options = _compute_spline_bounds(arguments, extra_values) | options
                        return _apply_transform(function, arguments, options, learned)
                    if isinstance(_FUNCTIONS[function], np.ufunc):
                        arguments = [_convert_to_floats(item) for item in arguments]
                    return _FUNCTIONS[function](*arguments, **options)
            return _CONSTANTS[ast.unparse(node)]

        # The caller reports non-finite results, with their rows.
        with np.errstate(all="ignore"):
            return evaluate_node(self.tree)


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> Expression:
    """Parse one factor of a formula, and raise on any syntax outside the allow-lists."""
    try:
        tree = ast.parse(mask_formula(text).strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"Cannot read {text!r} in the formula: {error.msg}.") from error
    for node in ast.walk(tree):
        # R's T and F are common column names too, so they are constants only in these options.
        match node:
            case ast.keyword(value=ast.Name(id="T" | "F" as flag)) if node.arg in _BOOLEAN_OPTIONS:
                node.value = ast.Constant(flag == "T")

    def collect_variables(node: ast.expr) -> list[str]:
        if (name := _get_column_name(node)) is not None:
            return [name]
        children = _get_allowed_children(node)
        if children is None:
            raise ValueError(
                f"{unmask_formula(ast.unparse(node))!r} is not allowed in a formula, which may use "
                "arithmetic, comparisons, I, C, Q, bs, cr, cs, cc, poly, scale, center and "
                "elementwise functions such as log or np.sqrt. Compute anything else as a column "
                "of the data."
            )
        return [name for child in children for name in collect_variables(child)]

    categorical_column = None
    match tree:
        case ast.Call(func=ast.Name(id="C"), args=[first, *rest]):
            categorical_column = _get_column_name(first)
            tree.args[1:] = map(_convert_contrast_to_call, rest)
            for option in tree.keywords:
                option.value = _convert_contrast_to_call(option.value)
    return Expression(tree, tuple(dict.fromkeys(collect_variables(tree))), categorical_column)


def mask_formula(text: str) -> str:
    """Rewrite a formula so that Python's parser accepts its powers and column names.

    ``^`` becomes ``**`` before parsing, since XOR also has another precedence. Names in backticks
    or beyond ASCII (Python would turn µ into μ) become identifiers that hex-encode their bytes.
    """

    def rewrite_match(match: re.Match[str]) -> str:
        token = match.group()
        if token == "^":
            return "**"
        if token[0] == "`" or (token[0] not in "'\"" and not token.isascii()):
            return f"_column_{token.strip('`').encode().hex()}_"
        return token

    return _TOKEN_PATTERN.sub(rewrite_match, text)


def unmask_formula(text: str, *, quote: bool = True) -> str:
    """Restore the names that `mask_formula` encoded, with backticks where needed if ``quote``."""

    def rewrite_match(match: re.Match[str]) -> str:
        name = bytes.fromhex(match.group(1)).decode()
        is_identifier = (
            name.isidentifier() and not keyword.iskeyword(name) and name not in _CONSTANTS
        )
        return f"`{name}`" if quote and not is_identifier else name

    return _MASKED_NAME_PATTERN.sub(rewrite_match, text)


def _get_column_name(node: ast.expr) -> str | None:
    """Return the column that `node` refers to, if any. A dot is part of a name, as in R."""
    match node:
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))], keywords=[]):
            return name
        case ast.Name() | ast.Attribute():
            name = ast.unparse(node)
            if re.fullmatch(r"[\w.]+", name) and name not in _CONSTANTS:
                return unmask_formula(name, quote=False)
    return None


def _convert_contrast_to_call(node: ast.expr) -> ast.expr:
    """Read C's ``Sum`` as ``Sum()``. Anywhere else, ``Sum`` or ``Treatment`` is a column."""
    return ast.Call(node, [], []) if ast.unparse(node) in _CONTRASTS else node


def _get_allowed_children(node: ast.expr) -> list[ast.expr] | None:
    match node:
        case ast.Constant(value=str() | int() | float() | None):
            return []
        case ast.Name() | ast.Attribute() if ast.unparse(node) in _CONSTANTS:
            return []
        case ast.List() | ast.Tuple():
            return node.elts
        case ast.UnaryOp() if type(node.op) in _ARITHMETIC:
            return [node.operand]
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            return [node.left, node.right]
        case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
            return [node.left, *node.comparators]
        case ast.Call() if function := _FUNCTIONS.get(ast.unparse(node.func)):
            # A ufunc's extra arguments include `out`, which would overwrite an array.
            if isinstance(function, np.ufunc) and (node.keywords or len(node.args) != function.nin):
                return None
            if all(item.arg and not item.arg.startswith("_") for item in node.keywords):
                return [*node.args, *(item.value for item in node.keywords)]
    return None


def _convert_to_floats(value: Any) -> np.ndarray:
    """Convert an operand to float64, since integers overflow and booleans add as logical or."""
    if isinstance(value, pd.Categorical):
        raise TypeError(f"its values are labels ({format_values(value.categories)}), not numbers")
    return np.asarray(value, dtype=np.float64)


def _apply_comparison(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    for column, other in ((left, right), (right, left)):
        if isinstance(column, np.ndarray) and column.dtype.kind == "f" and isinstance(other, str):
            raise TypeError(f"it compares numbers with the text {other!r}")
    return _COMPARISONS[type(comparison)](left, right)


def _is_bounded(name: str, options: dict) -> bool:
    """Whether a transform raises outside its bounds. Natural and cyclic splines extrapolate."""
    return name == "bs" and options.get("extrapolation", "raise") == "raise"


def _compute_spline_bounds(arguments: list, extra_values: Any) -> dict[str, float]:
    """Return the finite range as options of ``bs``, except for bounds passed positionally."""
    x = np.append(_convert_to_floats(arguments[0]), _convert_to_floats(extra_values))
    x = x[np.isfinite(x)]
    bounds = [("lower_bound", x.min()), ("upper_bound", x.max())] if len(x) else []
    return dict(bounds[max(len(arguments) - 5, 0) :])


def _check_basis_size(name: str, x: np.ndarray, arguments: list, options: dict) -> None:
    """Raise if a polynomial or spline basis is too large, before it is allocated."""
    parameters = ("degree", "raw") if name == "poly" else ("df", "knots", "degree")
    parameter_values = (
        dict(zip(parameters[: 3 if name == "bs" else 2], arguments, strict=False)) | options
    )
    sizes = {key: parameter_values.get(key) or 0 for key in ("df", "degree")}
    for key, size in (
        sizes | {"the number of knots": np.size(parameter_values.get("knots", ()))}
    ).items():
        if size > MAX_BASIS_SIZE:
            raise ValueError(f"{key} is {size:.0f}, and the limit is {MAX_BASIS_SIZE}. Lower it")
    is_orthogonal = name == "poly" and not parameter_values.get("raw")
    if is_orthogonal and sizes["degree"] >= (count := len(pd.unique(x))):
        raise ValueError(
            f"the degree must be less than the number of distinct values, which is {count}. "
            + (f"Lower it to {count - 1}" if count > 1 else "Remove the term")
        )


def _apply_transform(name: str, arguments: list, options: dict, learned: dict[str, Any]) -> Any:
    """Apply one of formulaic's stateful transforms, keeping its state JSON-safe."""
    x = _convert_to_floats(arguments[0])
    if not np.isfinite(x).all() and not (learned and name in _SCALING_TRANSFORMS):
        return x
    if not learned and name not in _SCALING_TRANSFORMS:
        _check_basis_size(name, x, arguments[1:], options)
    state = {key: np.array(v) if isinstance(v, list) else v for key, v in learned.items()}
    if learned and _is_bounded(name, options):
        low, high = learned["lower_bound"], learned["upper_bound"]
        if (is_outside := (x < low) | (x > high)).any():
            raise ValueError(
                f"{x[is_outside][0]} is outside the range of the spline's knots, {low} to {high}. "
                "Stay within it, or fit with a wider lower_bound= and upper_bound="
            )
    result = _STATEFUL_TRANSFORMS[name](x, *arguments[1:], **options, _state=state)
    if not learned:
        for key, item in state.items():
            is_keyed_by_degree = isinstance(item, dict)
            values = [item[k] for k in sorted(item)] if is_keyed_by_degree else item
            learned[key] = np.asarray(values).tolist()

    if name == "poly":
        first_degree = 1 if hasattr(result, "__formulaic_metadata__") else 0
        return BasisExpansion(dict(enumerate(np.asarray(result).T, start=first_degree)))
    if name == "bs":
        return BasisExpansion(dict(result), spans_intercept=0 in result)
    if name in ("cr", "cs", "cc"):
        return BasisExpansion(dict(result), spans_intercept=state["constraints"] is None)
    return result
