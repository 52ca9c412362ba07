"""Limits on the size of a design, which are checked before it is built."""

import math

from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode

MAX_TERMS = 500
MAX_INTERACTION_ORDER = 8
MAX_COLUMNS = 1000
"""Of one outcome's cluster and shared designs together, before aliased columns are dropped."""
MAX_BASIS_SIZE = 100
"""The largest degree, df or number of knots of a polynomial or spline."""
MAX_RANDOM_EFFECTS = 64
"""Of all outcomes together."""
MAX_MAGNITUDE = 1e100
"""Of an outcome or a term, so that sums of squares are finite."""


def count_expanded_terms(formula: str) -> int:
    """Return an upper bound on the terms that expanding `formula` creates, up to MAX_TERMS + 1."""
    nodes = [DefaultFormulaParser().get_ast(formula)]
    for node in nodes:  # breadth first and without recursion, since a long sum is a deep tree
        nodes += node.args if isinstance(node, ASTNode) else ()
    term_counts: dict[int, int] = {}
    for node in reversed(nodes):
        if not isinstance(node, ASTNode):
            continue
        sizes = [term_counts.get(id(argument), 1) for argument in node.args]
        match node.operator.symbol:
            case "*":
                count = sum(sizes) + math.prod(sizes)
            case ":":
                count = math.prod(sizes)
            case "**":
                count = sum(math.comb(sizes[0], k + 1) for k in range(int(str(node.args[1]))))
            case _:
                count = sum(sizes)
        term_counts[id(node)] = min(count, MAX_TERMS + 1)
    return max(term_counts.values(), default=1)
