"""Index, pad and stack NumPy arrays on the host."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

_MIN_FINE_SIZE = 2**14


def select_evenly_spaced_indices(size: int, max_count: int) -> Int[np.ndarray, " chosen"]:
    """Return at most `max_count` evenly spaced indices below `size`."""
    count = min(size, max_count)
    return (2 * np.arange(count) + 1) * size // (2 * count)


def stack_trees(trees: Sequence[Any]) -> Any:
    """Join pytrees of one structure along a new first axis, on the host."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def unstack_tree(tree: Any) -> list[Any]:
    """Invert `stack_trees`. The results are views."""
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def round_up_size(size: int, *, is_fine: bool = False) -> int:
    """Round `size` up to 32, 40, 48, 56, 64, 80, ...: four sizes in every doubling.

    With `is_fine`, or a `size` whose padding costs more than recompiling, there are sixteen.
    """
    step = 2 ** max(size.bit_length() - (5 if is_fine or size >= _MIN_FINE_SIZE else 3), 3)
    return max(32, -(-size // step) * step)
