"""Process large subject axes in blocks, so that the working set fits in the CPU cache.

Every input array has the subjects, or their chunks, on its last axis.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Result = TypeVar("Result")

_BLOCK_SIZE = 2048
_MAX_UNBLOCKED_SIZE = 6 * _BLOCK_SIZE  # this many subjects fit in the cache
_CPU_BLOCK_PRODUCTS, _GPU_BLOCK_PRODUCTS = 2**18, 2**23


def map_blocks(function: Callable[..., Result], *arrays: Any) -> Result:
    """Return ``function(*arrays)``, for a `function` that treats each subject separately."""
    if (n := _get_length(arrays)) <= _MAX_UNBLOCKED_SIZE:
        return function(*arrays)

    def write_block(k: Array, results: Result) -> Result:
        start = jnp.minimum(k * _BLOCK_SIZE, n - _BLOCK_SIZE)  # the last two blocks overlap
        update = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1)
        return jax.tree.map(update, results, function(*slice_last_axis(arrays, start, _BLOCK_SIZE)))

    def run_blocks() -> Result:
        return lax.fori_loop(0, -(-n // _BLOCK_SIZE), write_block, _allocate(function, arrays))

    return lax.platform_dependent(cpu=run_blocks, default=lambda: function(*arrays))


def sum_blocks(function: Callable[..., Result], *arrays: Any, width: int) -> Result:
    """Return ``function(*arrays)``, a sum over the subjects of `width` products each."""
    if width * (n := _get_length(arrays)) < _CPU_BLOCK_PRODUCTS:
        return function(*arrays)

    def run_blocks(product_count: int) -> Result:
        count = math.gcd(n, 1 << (width * n // product_count).bit_length())

        def add_block(k: Array, sums: Result) -> Result:
            block = slice_last_axis(arrays, k * n // count, n // count)
            return jax.tree.map(jnp.add, sums, function(*block))

        return lax.fori_loop(0, count, add_block, _allocate(function, arrays))

    on_cpu = partial(run_blocks, _CPU_BLOCK_PRODUCTS)
    return lax.platform_dependent(cpu=on_cpu, default=partial(run_blocks, _GPU_BLOCK_PRODUCTS))


def slice_last_axis(arrays: Any, start: Array | int, length: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, length, x.ndim - 1), arrays)


def _allocate(function: Callable[..., Result], arrays: Any) -> Result:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))


def _get_length(arrays: Any) -> int:
    return jax.tree.leaves(arrays)[0].shape[-1]
