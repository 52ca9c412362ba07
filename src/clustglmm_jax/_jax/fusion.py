"""Control how XLA fuses and batches operations."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

Function = TypeVar("Function", bound=Callable[..., Any])


def jit_without_inlining(function: Function) -> Function:
    """Keep XLA from inlining a function on a CPU, which then compiles its kernels only once.

    On a GPU, XLA fuses nothing inside such a call, and would launch a kernel for each operation.
    """

    @jax.jit
    @functools.wraps(function)
    def call_jitted(*arguments: Any) -> Any:
        with set_xla_metadata(inlineable=None):  # or each `jnp.where` inside would be one too
            return function(*arguments)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with set_xla_metadata(inlineable="false" if _is_cpu_default() else None):
            return call_jitted(*arguments)

    return cast(Function, call)


def prevent_fusion(x: Any) -> Any:
    """Have arrays computed once, where XLA would fuse their computation into every consumer.

    Such fusions repeat work, and those across a gather or a concatenation are not vectorised. On a
    CPU, XLA removes a barrier before it fuses.
    """
    return _call_identity(x) if _is_cpu_default() else lax.optimization_barrier(x)


@jit_without_inlining
def _call_identity(x: Any) -> Any:
    return x


def _is_cpu_default() -> bool:
    """JAX traces a function anew for each default device, so the trace may depend on it."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return `flag`, or under `vmap` whether any member has it, as a value that is not mapped.

    A `lax.cond` on a mapped flag runs both branches. On this one it can skip work for all members.
    """
    return flag


any_in_batch.def_vmap(lambda size, is_mapped, flag: (any_in_batch(flag.any(0)), False))
