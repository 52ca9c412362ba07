"""Run a pure function of one chain on a block of chains, in one device call.

A block is either one chain, or a grid of data sets by chains under `vmap`. Host code that runs a
block holds NumPy arrays whose leading axes are the block's `shape`, and so serves both kinds.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Bool
from numpy.typing import ArrayLike

from clustglmm_jax._jax.devices import Device
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._progress import ProgressBar
from clustglmm_jax._threads import WORKER_COUNT
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import Trace
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import PriorArrays
from clustglmm_jax.models.structure import Structure

Tree = TypeVar("Tree")
Mask = Bool[np.ndarray, "*block"]
Program = Callable[..., Any]  # jitted; its first arguments are the data and the hyperparameters

MESH_AXES = ("dataset", "chain")
# Autotuning picks kernels by timing them, so two processes could round the same sum differently.
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_CALL_SLOTS = threading.Semaphore(WORKER_COUNT)  # more concurrent calls would only hold memory


@dataclass(frozen=True)
class RunControl:
    """The progress bar, the cancellation flag and the deadline of a run.

    Leaving it as a context manager sets the flag, which ends the work of threads after Ctrl-C.
    """

    bar: ProgressBar
    stop: threading.Event = field(default_factory=threading.Event)
    deadline: float = math.inf  # on the clock of `time.monotonic`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop.set()

    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def limit_time(self, fraction: float) -> Self:
        """Return a control that has `fraction` of the remaining time."""
        now = time.monotonic()
        return replace(self, deadline=now + fraction * (self.deadline - now))


@dataclass(frozen=True)
class Block:
    """Chains that share each call. Under a mesh, `data` and `hyper` have a data set axis."""

    data: Data
    hyper: PriorArrays
    shape: tuple[int, ...]  # empty for one chain
    placement: Device | Mesh
    capacity: int  # see `gibbs.get_max_sweeps_per_call`
    control: RunControl

    @property
    def structure(self) -> Structure:
        return self.data.structure

    def call(
        self, program: Program, *arguments: Any, shared: tuple = (), donate: bool = False
    ) -> Any:
        """Return ``program(data, hyper, *arguments, *shared)`` for every chain.

        The `arguments` have the block's axes. With `donate`, the first may not be used again.
        """
        if self.control.stop.is_set():
            raise CancelledError
        function, inputs = self._bind_arguments(program, arguments, shared, donate)
        with _CALL_SLOTS, enable_float64(), jax.default_device(self._device):
            return jax.block_until_ready(function(*inputs))

    def fill(self, value: ArrayLike, dtype: type = np.int64) -> np.ndarray:
        """Return one scalar for each chain."""
        return np.full(self.shape, value, dtype)

    def where(self, mask: Mask, new: Tree, old: Tree) -> Tree:
        """Select between two pytrees by chain."""
        if mask.all():
            return new
        return self.call(_select_tree, mask, new, old) if mask.any() else old

    def run(
        self, chain: Chain, weights: ArrayLike, hold_count: ArrayLike = 0
    ) -> tuple[Chain, Trace]:
        """Take a sweep for each of `weights`, and leave `chain` as it is. See `advance`.

        The trace is that of the last `capacity` sweeps or fewer.
        """
        weights, chain = np.asarray(weights, float), self.copy(chain)
        for start in range(0, weights.shape[-1], self.capacity):
            chunk = weights[..., start : start + self.capacity]
            chain, trace = self.advance(
                gibbs.run_sweeps, chain, chunk, np.subtract(hold_count, start)
            )
        return chain, trace

    def copy(self, chain: Chain) -> Chain:
        """Return a chain that `advance` may consume."""
        return self.call(_copy_tree, chain) if self.shape else chain

    def advance(
        self, program: Program, chain: Chain, weights: np.ndarray, hold_count: ArrayLike = 0
    ) -> tuple[Chain, Trace]:
        """Consume `chain` in one call of a `program` such as `gibbs.run_sweeps`.

        `weights` has the surrogate update of each sweep on its last axis, by chain or for all.
        """
        arguments, shared = self._build_schedule(weights, hold_count)
        result = self.call(program, chain, *arguments, shared=shared, donate=True)
        self.control.bar.add_sweeps(weights.shape[-1] * math.prod(self.shape))
        return result

    def lower(self, program: Program, chain: Chain) -> jax.stages.Lowered:
        """Trace what `advance` would compile."""
        arguments, shared = self._build_schedule(np.zeros(0), 0)
        function, inputs = self._bind_arguments(program, (chain, *arguments), shared, True)
        with enable_float64(), jax.default_device(self._device):
            return function.lower(*inputs)

    @property
    def _device(self) -> Device:
        return self.placement.devices.flat[0] if self.shape else self.placement

    def _build_schedule(self, weights: np.ndarray, hold_count: ArrayLike) -> tuple[tuple, tuple]:
        count, padded = weights.shape[-1], np.full((*self.shape, self.capacity), np.nan)
        padded[..., :count] = weights
        is_update_due = ~np.isnan(padded).reshape(-1, self.capacity).all(0)
        return (padded, self.fill(hold_count)), (is_update_due, np.int64(count))

    def _bind_arguments(
        self, program: Program, arguments: Sequence[Any], shared: tuple, donate: bool
    ) -> tuple[Any, tuple]:
        if not self.shape:
            return program, (self.data, self.hyper, *arguments, *shared)
        inputs = (self.data, self.hyper), arguments[0], tuple(arguments[1:]), shared
        return _vectorize_program(program, self.placement, donate), inputs


def get_sharding(mesh: Mesh, axis_count: int) -> NamedSharding:
    """Return the sharding of arrays that have the first `axis_count` of `MESH_AXES`."""
    return NamedSharding(mesh, PartitionSpec(*MESH_AXES[:axis_count]))


@functools.cache
def _vectorize_program(program: Program, mesh: Mesh, donate: bool) -> Any:
    """Map over chains with the data unmapped, then over data sets, then over devices."""

    def call_chain(posterior: tuple, first: Any, rest: tuple, shared: tuple) -> Any:
        return program(*posterior, first, *rest, *shared)

    function: Any = jax.vmap(jax.vmap(call_chain, (None, 0, 0, None)), (0, 0, 0, None))
    inputs, output = tuple(get_sharding(mesh, k) for k in (1, 2, 2, 0)), get_sharding(mesh, 2)
    if mesh.size > 1:
        specs = tuple(sharding.spec for sharding in inputs)
        function = jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=output.spec, check_vma=False
        )
    function.__name__ = program.__name__
    return jax.jit(
        function,
        in_shardings=inputs,
        out_shardings=output,
        donate_argnums=(1,) * donate,
        compiler_options=_GPU_OPTIONS,
    )


def _select_tree(data: Data, hyper: PriorArrays, mask: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, mask), new, old)


def _copy_tree(data: Data, hyper: PriorArrays, tree: Tree) -> Tree:
    return jax.tree.map(jnp.copy, tree)
