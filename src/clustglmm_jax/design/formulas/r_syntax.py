"""Corrections for R syntax in a formula that could not be read or computed."""

import re

_NESTED_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_FIRST_ARGUMENT = rf"\(\s*(?P<x>(?:[^(),]|{_NESTED_PARENTHESES})+)"
# Each pattern's correction. ``\g<x>`` is the first argument of the call.
_CORRECTIONS = {
    rf"offset{_FIRST_ARGUMENT}": (
        r'Remove the offset term, and pass offset="\g<x>" to Outcome. In a location-scale model, '
        "subtract it from the outcome."
    ),
    rf"cbind{_FIRST_ARGUMENT},\s*(?P<failures>(?:[^(),]|{_NESTED_PARENTHESES})+)": (
        r"For a binomial response, use the successes \g<x> as the outcome, with "
        r"Outcome('binomial', trials=...) naming a column that holds \g<x> + (\g<failures>)."
    ),
    rf"(as\.)?(factor|ordered|character){_FIRST_ARGUMENT}": r"Write a factor as C(\g<x>).",
    rf"relevel{_FIRST_ARGUMENT},\s*(ref\s*=\s*)?(?P<level>[^()]+)": (
        r"Write C(\g<x>, Treatment(\g<level>))."
    ),
    rf"(splines::|rms::)?(ns|rcs|s){_FIRST_ARGUMENT}": (
        r"Write a natural cubic spline as cr(\g<x>, df=4), where df counts the intercept."
    ),
    rf"as\.(numeric|integer|double){_FIRST_ARGUMENT}": (
        r"Write I(\g<x>), and convert a text column with pd.to_numeric first."
    ),
    rf"log{_FIRST_ARGUMENT},\s*(base\s*=\s*)?(?P<base>[\d.]+)": (
        r"Write I(log(\g<x>) / log(\g<base>))."
    ),
    rf"cut{_FIRST_ARGUMENT}": r"Compute the intervals of \g<x> as a column, with pd.cut.",
    r"interaction\(": "Write an interaction as a:b.",
    r"(?P<package>\w+::)": r"Remove the prefix \g<package>",
    r"Boundary\.knots": "Write Boundary.knots as lower_bound= and upper_bound=.",
    r"intercept\s*=": "Write intercept= as include_intercept=.",
    r"(?P<x>[\w.`]+)\s*%in%\s*c\((?P<values>[^()]*)\)": r"Write I(\g<x> in [\g<values>]).",
}
_PYTHON_OPERATORS = {"&&": "&", "||": "|", "%%": "%", "%/%": "//", "!": "~"}
_R_OPERATOR_PATTERN = re.compile(r"I\(.*?(&&|\|\||%%|%/%|!(?!=))")


def suggest_r_correction(formula: str) -> str:
    """Return the replacement for the first R construct in `formula`, or "" if there is none."""
    for pattern, correction in _CORRECTIONS.items():
        if match := re.search(rf"(?<![\w.]){pattern}", formula):
            return match.expand(correction)
    if match := _R_OPERATOR_PATTERN.search(formula):
        replacement = _PYTHON_OPERATORS[match[1]]
        return f"Write {match[1]} as {replacement}, with each comparison in parentheses."
    return ""
