"""Parse and validate the text of a formula, without data. formulaic supplies the grammar."""

import re
from functools import lru_cache

from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor as ParsedFactor
from formulaic.parser.types import Token

from clustglmm_jax.design.formulas.expressions import mask_formula, parse_expression, unmask_formula
from clustglmm_jax.design.formulas.r_syntax import suggest_r_correction
from clustglmm_jax.design.limits import MAX_INTERACTION_ORDER, MAX_TERMS, count_expanded_terms

# A term is a tuple of factors, each a (label, expression) pair. The intercept has none.
Term = tuple[tuple[str, str], ...]

# formulaic raises built-in errors for some malformed text.
_PARSER_ERRORS = FormulaicError, SyntaxError, TypeError, IndexError, StopIteration, AttributeError
_OPENING_BRACKETS = {")": "(", "]": "[", "}": "{"}
# formulaic also counts the brackets inside a string, such as the level '(0, 1]' of pd.cut.
_ESCAPED_BRACKETS = {ord(bracket): f"\\x{ord(bracket):x}" for bracket in "()[]{}"}
_STRING_PATTERN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


def check_formula(text: str) -> str:
    """Check a right-hand side without data. Return it with no ``~``, and ``**`` for ``^``."""
    if not isinstance(text, str):
        raise ValueError(f"A formula is text, such as 'age + sex', '1' or '0', not {text!r}.")
    text = unmask_formula(mask_formula(text.strip().removeprefix("~").strip()))
    parse_formula(text)
    return text


def split_formula(text: str) -> tuple[str, str]:
    """Split ``"y ~ terms"`` into the outcome's column and the checked right-hand side."""
    left, tilde, right = (
        mask_formula(text).partition("~") if isinstance(text, str) else ("", "", "")
    )
    if not tilde or not left.strip():
        raise ValueError(f"The formula must name the outcome, as in 'y ~ time', not {text!r}.")
    outcome = left.strip()
    if not outcome.replace(".", "_").isidentifier():
        raise ValueError(
            f"The left-hand side {unmask_formula(outcome)!r} must be one column. Put an unusual "
            "name in backticks, and compute a transformed outcome as a column of the data."
        )
    return unmask_formula(outcome, quote=False), check_formula(unmask_formula(right))


def list_formula_columns(formula: str) -> list[str]:
    """List the columns that `formula` reads."""
    sources = [source for term in parse_formula(check_formula(formula)) for _, source in term]
    return list(dict.fromkeys(name for x in sources for name in parse_expression(x).variables))


def list_terms(formula: str) -> list[str]:
    """Return each term except the intercept, as a separate formula."""
    return [
        ":".join(source if label == source else quote_name(label) for label, source in term)
        for term in parse_formula(check_formula(formula))
        if term
    ]


def quote_name(column: str) -> str:
    """Return the name `column`, in backticks if a formula requires them."""
    return unmask_formula(mask_formula(f"`{column}`"))


@lru_cache(maxsize=256)
def parse_formula(text: str) -> tuple[Term, ...]:
    """Expand a right-hand side into its terms."""
    try:
        return _parse_terms(text)
    except ValueError as error:
        if correction := suggest_r_correction(text):
            raise ValueError(f"The formula {text!r} uses R syntax. {correction}") from error
        raise
    except RecursionError as error:
        raise ValueError(
            f"The formula that starts {text[:40]!r} is nested too deeply. Compute its longest "
            "expression as a column of the data."
        ) from error


def _parse_terms(text: str) -> tuple[Term, ...]:
    if not text:
        raise ValueError("The formula is empty. Write '1' for an intercept alone, or '0' for none.")
    masked = _STRING_PATTERN.sub(
        lambda match: match[0].translate(_ESCAPED_BRACKETS), mask_formula(text)
    )
    if "``" in masked:
        raise ValueError(f"The formula {text!r} has backticks with no column name between them.")
    _check_brackets(masked, text)
    try:
        _check_operators(list(tokenize(masked)), text)
        if count_expanded_terms(masked) > MAX_TERMS:
            raise ValueError(
                f"The formula {text!r} expands to more terms than the limit of {MAX_TERMS}. "
                "Use fewer covariates or interactions: (a + b + c)**2 has only the pairs."
            )
        formula = Formula(masked)
    except _PARSER_ERRORS as error:
        reason = str(error).partition("\n")[0] if isinstance(error, FormulaicError) else ""
        raise ValueError(
            f"Cannot read the formula {text!r}: {unmask_formula(reason) or 'invalid syntax.'} Put "
            "arithmetic inside I(), as in I(age / 10), and unusual column names in backticks."
        ) from error
    if (order := max((len(term.factors) for term in formula), default=0)) > MAX_INTERACTION_ORDER:
        raise ValueError(
            f"The formula {text!r} has an interaction of {order} factors, and the limit is "
            f"{MAX_INTERACTION_ORDER}. Compute the product as a column of the data."
        )

    terms = []
    for term in formula:
        factors = []
        for factor in term.factors:
            if factor.eval_method is ParsedFactor.EvalMethod.LOOKUP:
                name = unmask_formula(factor.expr, quote=False)
                factors.append((name, f"Q({name!r})"))
            elif factor.eval_method is ParsedFactor.EvalMethod.PYTHON:
                source = unmask_formula(factor.expr)
                parse_expression(source)
                factors.append((source, source))
            elif factor.expr != "1":
                raise ValueError(
                    f"The formula {text!r} has the number {factor.expr} outside I(). "
                    "Put arithmetic inside it, as in I(2 * age)."
                )
        terms.append(tuple(factors))
    return tuple(terms)


def _check_brackets(masked: str, text: str) -> None:
    unmatched: list[str] = []
    for bracket in re.findall(r"[][(){}]", masked):
        if unmatched and unmatched[-1] == _OPENING_BRACKETS.get(bracket):
            unmatched.pop()
        else:
            unmatched.append(bracket)
    if unmatched:
        raise ValueError(
            f"Cannot read the formula {text!r}: {unmatched[-1]!r} has no matching bracket. Balance "
            "the brackets, and put a column name that contains one in backticks."
        )


def _check_operators(tokens: list[Token], text: str) -> None:
    """Raise on operators that are unsupported, or whose meaning differs from lme4 or arithmetic."""
    for index, token in enumerate(tokens):
        if token.token == ".":
            raise ValueError(f"The formula {text!r} uses '.'. List the columns by name.")
        if token.kind is not Token.Kind.OPERATOR:
            continue
        if "|" in token.token:
            raise ValueError(
                f"The formula {text!r} has a '|'. Write random effects without the subject: "
                "(1 + time | id) is random='1 + time' with subject='id'. In a location-scale "
                "model every term already varies by subject."
            )
        if "~" in token.token:
            raise ValueError(
                f"The formula {text!r} has a left-hand side. Give only the terms after '~'."
            )
        if "**" in token.token and not _is_interaction_order(tokens, index):
            base = unmask_formula(tokens[index - 1].token) if index else ")"
            base = "age" if base == ")" else base
            power = "".join(next_token.token for next_token in tokens[index + 1 : index + 2]) or "2"
            raise ValueError(
                f"In the formula {text!r}, a bare power crosses terms and does not raise a number "
                f"to a power. Put it inside I(), as in I({base}**{power})."
            )


def _is_interaction_order(tokens: list[Token], index: int) -> bool:
    """Whether the power at ``index`` has the form ``(a + b + c)**2``."""
    order = tokens[index + 1].token if index + 1 < len(tokens) else ""
    if order not in ("1", "2", "3", "4") or tokens[index - 1].token != ")":
        return False
    depth, is_sum = 0, False
    for token in reversed(tokens[:index]):
        depth += (token.token == ")") - (token.token == "(")
        if depth == 0 or token.kind is Token.Kind.VALUE:
            break
        is_sum |= token.token == "+"
    return depth == 0 and is_sum
