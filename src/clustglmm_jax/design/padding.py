"""Pad many data sets to few shapes, weighing wasted work against compilation."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.layout import Padding, RowCounts

DatasetGroup = dict[Hashable, PreparedDataset]

_PROGRAM_COST = 50_000  # the `Padding.cost` that a second program must save over all members


def pad_datasets(datasets: DatasetGroup) -> Iterator[DatasetGroup]:
    """Yield the data sets of each structure, in at most two groups of equal padding."""
    by_structure = defaultdict(list)
    for key in sorted(datasets, key=lambda key: -datasets[key].layout.padding.cost):
        by_structure[datasets[key].layout.data.structure].append(key)

    for keys in by_structure.values():
        row_counts = [datasets[key].layout.row_counts for key in keys]
        index = _find_split_index(row_counts)
        for members in (slice(index), slice(index, None)):
            if keys[members]:
                padding = Padding.find_cheapest(row_counts[members])
                yield {key: replace(datasets[key], padding=padding) for key in keys[members]}


def _find_split_index(row_counts: Sequence[RowCounts]) -> int:
    """Return the size of the first group that minimizes the cost, among 100 candidates."""

    def compute_cost(index: int) -> int:
        groups = filter(None, (row_counts[:index], row_counts[index:]))
        return sum(
            Padding.find_cheapest(group).cost * len(group) + _PROGRAM_COST for group in groups
        )

    candidates = dict.fromkeys(int(len(row_counts) ** power) for power in np.linspace(1, 0, 100))
    return min(candidates, key=compute_cost)
