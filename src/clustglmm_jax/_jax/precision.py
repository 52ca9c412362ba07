"""Double precision for pure functions, without touching the caller's JAX settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import jax
import numpy as np

from clustglmm_jax._jax.forks import raise_if_forked


def enable_float64() -> AbstractContextManager[Any]:
    """Return the context for every JAX computation. The setting is thread-local."""
    raise_if_forked()
    return jax.enable_x64(True)


def run_in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compute concrete arguments in float64, and return NumPy.

    Traced arguments keep the precision of the program being traced: switching in the middle of a
    trace would break its backward pass.
    """

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)
        with enable_float64(), jax.ensure_compile_time_eval():
            return jax.tree.map(np.asarray, function(*args, **kwargs))

    return wrapper


def call_on_host(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """Call a function that takes NumPy or JAX arrays, in float64 even if it uses JAX for both."""
    with jax.enable_x64(True):
        return np.asarray(function(*arrays))


def convert_to_floats(tree: Any) -> Any:
    """Make arrays of floats from numbers, lists and arrays, field by field in a NamedTuple."""
    if hasattr(tree, "_fields"):
        return type(tree)(*map(convert_to_floats, tree))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        return jax.numpy.asarray(tree, dtype=float)
    return np.asarray(tree, dtype=float)
