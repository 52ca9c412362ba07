"""Build design matrices from a right-hand side and a frame.

formulaic supplies the column names, the transforms and the rule for coding factors at full rank.
The learned state is stored as built-in types, so that it can be saved without pickle.
"""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from formulaic import Formula
from jaxtyping import Float

from clustglmm_jax._validation import check_memory
from clustglmm_jax.design.formulas.expressions import parse_expression
from clustglmm_jax.design.formulas.factors import Factor, check_magnitude, learn_factor
from clustglmm_jax.design.formulas.parser import Term, check_formula, parse_formula
from clustglmm_jax.design.limits import MAX_COLUMNS

# A block of columns is a product of factors, each a (label, is_reduced) pair.
_Block = tuple[tuple[str, bool], ...]


class AliasedColumn(NamedTuple):
    """A dropped column. In the fitted rows it equals the kept columns times `weights`."""

    name: str
    position: int  # among the columns that the blocks generate
    weights: list[float]  # of the kept columns of all designs that were coded together
    tolerance: float  # the absolute error that rounding explains


@dataclass(frozen=True)
class Terms:
    """The columns of a design, with the levels, knots, centers and scales that were learned.

    Attributes
    ----------
    names
        The columns' names; ``Intercept`` is first if present.
    aliased
        The columns that were dropped, and are not in ``names``; see `aliasing`.
    offset
        The term whose coefficient is fixed at 1; see `offsets`.
    """

    names: tuple[str, ...]
    factors: tuple[Factor, ...]
    blocks: tuple[_Block, ...]
    aliased: tuple[AliasedColumn, ...] = ()
    offset: Factor | None = None

    @property
    def variables(self) -> tuple[str, ...]:
        """The data columns that the design's columns read."""
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.inputs))

    def build_matrix(self, data: pd.DataFrame) -> Float[np.ndarray, "rows terms"]:
        """Build the design matrix. Each row of the result depends only on that row of `data`."""
        return self.build_kept_and_aliased_columns(data)[0]

    def build_kept_and_aliased_columns(
        self, data: pd.DataFrame
    ) -> tuple[Float[np.ndarray, "rows terms"], Float[np.ndarray, "rows aliased"]]:
        """Build the columns in ``names``, and those in ``aliased``."""
        column_count = len(self.names) + len(self.aliased)
        check_memory(
            8 * len(data) * column_count,
            f"A design matrix of {len(data)} rows and {column_count} columns",
            "Use fewer terms, levels or rows.",
        )
        matrix = np.ones((len(data), column_count), order="F")
        result = matrix[:, : len(self.names)], matrix[:, len(self.names) :]
        if len(data) == 0:
            return result
        values = {factor.label: factor.evaluate(data) for factor in self.factors}
        kept, aliased = (iter(columns.T) for columns in result)
        aliased_indices = {column.position for column in self.aliased}
        targets = (next(aliased if k in aliased_indices else kept) for k in range(column_count))
        for block in self.blocks:
            codings = [
                values[label].build_columns(is_reduced).values() for label, is_reduced in block
            ]
            for columns in _list_column_products(codings):
                target = next(targets)
                for (label, _), column in zip(block, columns, strict=True):
                    codes = values[label].codes
                    target *= column if codes is None else column[codes]
                    if codes is None and len(block) > 1:
                        check_magnitude(target, ":".join(name for name, _ in block))
        return result

    def to_dict(self) -> dict[str, Any]:
        """Serialize the design to JSON-safe values."""
        return {
            "names": list(self.names),
            "factors": [asdict(factor) for factor in self.factors],
            "blocks": [list(map(list, block)) for block in self.blocks],
            "aliased": [column._asdict() for column in self.aliased],
            "offset": self.offset and asdict(self.offset),
        }

    @classmethod
    def from_dict(cls, serialized: dict[str, Any]) -> Self:
        """Rebuild a design from `to_dict`, checking its expressions against the allow-list."""
        factors = tuple(map(_restore_factor, serialized["factors"]))
        blocks = tuple(tuple(map(tuple, block)) for block in serialized["blocks"])
        aliased = tuple(AliasedColumn(**column) for column in serialized["aliased"])
        offset = serialized["offset"] and _restore_factor(serialized["offset"])
        return cls(tuple(serialized["names"]), factors, blocks, aliased, offset)


def _restore_factor(serialized: dict[str, Any]) -> Factor:
    parse_expression(serialized["source"])
    return Factor(**copy.deepcopy(serialized))


def learn_terms(formula: str, data: pd.DataFrame, bounds_data: pd.DataFrame | None = None) -> Terms:
    """Learn the design of one right-hand side; ``"0"`` has no columns.

    The default bounds of a B-spline also include the rows of ``bounds_data``. That extends its
    outermost polynomials, and does not change its column space on ``data``.
    """
    return _learn_jointly([formula], data, bounds_data)[0]


def learn_cluster_and_fixed_terms(
    cluster: str, fixed: str, data: pd.DataFrame, bounds_data: pd.DataFrame | None = None
) -> tuple[Terms, Terms]:
    """Learn the cluster-specific and the shared design together.

    Factors are coded once over both, the cluster design first, so the shared design keeps only
    the columns that the cluster design does not span.
    """
    cluster_terms, fixed_terms = _learn_jointly([cluster, fixed], data, bounds_data)
    return cluster_terms, fixed_terms


def _learn_jointly(
    formulas: Sequence[str], data: pd.DataFrame, bounds_data: pd.DataFrame | None
) -> list[Terms]:
    parsed_formulas = [parse_formula(check_formula(formula)) for formula in formulas]
    sources = dict(factor for terms in parsed_formulas for term in terms for factor in term)
    factors, values = {}, {}
    for label, source in sources.items():
        factors[label], values[label] = learn_factor(label, source, data, bounds_data)
    spanning_labels = frozenset(label for label in values if values[label].spans_intercept)

    formula_blocks = _compute_full_rank_blocks(tuple(parsed_formulas), spanning_labels)
    list_column_names = cache(
        lambda label, is_reduced: list(values[label].build_columns(is_reduced))
    )
    block_sizes = {
        block: math.prod(len(list_column_names(*factor)) for factor in block)
        for blocks in formula_blocks
        for block in blocks
    }
    if (column_count := sum(block_sizes.values())) > MAX_COLUMNS:
        largest_block = max(block_sizes, key=block_sizes.__getitem__)
        raise ValueError(
            f"The design would have {column_count} columns, and the limit is {MAX_COLUMNS}. "
            f"The term {':'.join(label for label, _ in largest_block)} has "
            f"{block_sizes[largest_block]}. Drop terms or merge levels; differences between "
            "subjects are random effects, not a factor."
        )

    designs = []
    for blocks in formula_blocks:
        names = [
            ":".join(fields) or "Intercept"
            for block in blocks
            for fields in _list_column_products([list_column_names(*factor) for factor in block])
        ]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"Two terms would be named {duplicate!r}. Rename that column.")
        used_labels = dict.fromkeys(label for block in blocks for label, _ in block)
        designs.append(Terms(tuple(names), tuple(factors[label] for label in used_labels), blocks))
    return designs


def _list_column_products(codings: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Combine one column of each factor, the first factor varying fastest."""
    return [product[::-1] for product in itertools.product(*reversed(codings))]


@lru_cache(maxsize=256)
def _compute_full_rank_blocks(
    parsed_formulas: tuple[tuple[Term, ...], ...], spanning_labels: frozenset[str]
) -> tuple[tuple[_Block, ...], ...]:
    """Determine with formulaic which factors have reduced rank in each term.

    That depends only on which factors span the intercept, so two placeholder rows suffice.
    """
    labels = dict.fromkeys(
        label for terms in parsed_formulas for term in terms for label, _ in term
    )
    aliases = {label: f"x{index}" for index, label in enumerate(labels)}
    labels_by_alias = {alias: label for label, alias in aliases.items()}
    placeholder_data = pd.DataFrame(
        {
            aliases[x]: pd.Categorical([0, 1]) if x in spanning_labels else [0.0, 1.0]
            for x in labels
        },
        index=range(2),
    )
    unique_terms: dict[frozenset, tuple[int, str]] = {}
    for index, terms in enumerate(parsed_formulas):
        for term in terms:
            text = ":".join(aliases[label] for label, _ in term) or "1"
            unique_terms.setdefault(frozenset(term), (index, text))

    blocks: list[list[_Block]] = [[] for _ in parsed_formulas]
    if unique_terms:
        formula = Formula([text for _, text in unique_terms.values()], _ordering="none")
        structure = formula.get_model_matrix(placeholder_data, output="numpy").model_spec.structure
        for (index, _), encoded_term in zip(unique_terms.values(), structure, strict=True):
            blocks[index] += [
                tuple((labels_by_alias[item.factor.expr], item.reduced) for item in block.factors)
                for block in encoded_term.scoped_terms
            ]
    return tuple(map(tuple, blocks))
