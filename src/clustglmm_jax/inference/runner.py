"""Divide the chains of many data sets into blocks, and move values to and from them.

On a CPU each chain is a block, and a thread pool runs the blocks. Wider blocks gain nothing there,
even for small data sets: all chains wait for the longest search, and compiling takes far longer.
On an accelerator, one block holds all chains of a group of data sets.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from clustglmm_jax._arrays import stack_trees, unstack_tree
from clustglmm_jax._jax import devices
from clustglmm_jax._jax.compilation import clear_caches_near_mapping_limit
from clustglmm_jax._jax.devices import Device
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._threads import WORKER_COUNT, map_in_threads
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.blocks import MESH_AXES, Block, RunControl, get_sharding
from clustglmm_jax.inference.target import Target

Distributed = list[Any]
"""One pytree for each block of a `Runner`."""

_COMPILE_SWEEPS = 300_000  # chain sweeps that take about as long as compiling, on an accelerator
_NARROWING_FACTOR = 16


@dataclass(frozen=True)
class Runner:
    """The same number of chains for each of some data sets with one shape."""

    targets: Sequence[Target]
    chain_count: int
    blocks: Sequence[Block]
    get_thread_count: Callable[[], int]

    @property
    def control(self) -> RunControl:
        return self.blocks[0].control

    def limit_time(self, fraction: float) -> Self:
        control = self.control.limit_time(fraction)
        return replace(self, blocks=[replace(block, control=control) for block in self.blocks])

    def map(self, function: Callable[..., Any], *arguments: Distributed) -> Distributed:
        """Return ``function(block, *arguments)`` for every block."""
        worker_count = self.get_thread_count()
        return map_in_threads(function, self.blocks, *arguments, worker_count=worker_count)

    def put(self, members: Sequence[Any]) -> Distributed:
        """Distribute one pytree for each data set, whose leaves have a chain axis."""
        if not (shape := self.blocks[0].shape):
            return [chain for member in members for chain in unstack_tree(member)]
        return [_stack_padded(members, shape[0])]

    def broadcast(self, members: Sequence[Any]) -> Distributed:
        """Give every chain the pytree of its data set, which is transferred only once."""
        block = self.blocks[0]
        if not block.shape:
            return [member for member in members for _ in range(self.chain_count)]
        expand = _build_expansion(block.placement, self.chain_count)
        with enable_float64():
            return [expand(_stack_padded(members, block.shape[0]))]

    def fetch(self, values: Distributed) -> list[Any]:
        """Invert `put`."""
        values, count = jax.device_get(values), self.chain_count
        if self.blocks[0].shape:
            return unstack_tree(values[0])[: len(self.targets)]
        return [stack_trees(values[k : k + count]) for k in range(0, len(values), count)]

    def take(
        self, pool: Sequence[Distributed], indices: Sequence[Int[np.ndarray, " chain"]]
    ) -> Distributed:
        """Select within each data set, on the device. Index i·chain_count + k is `pool[i]`'s k."""
        if self.blocks[0].shape:
            with enable_float64():
                gather = _build_gather(self.blocks[0].placement)
                return [gather([values[0] for values in pool], self.put(indices)[0])]
        count = self.chain_count
        return [
            pool[index // count][member * count + index % count]
            for member, member_indices in enumerate(indices)
            for index in member_indices
        ]


@dataclass(frozen=True)
class Executor:
    """Where the chains of data sets with one shape run.

    Attributes
    ----------
    width
        The number of data sets in a vectorized block, or 0 for a block of each chain.
    try_task
        ``try_task(task, *keys)`` calls `task`, or returns None if it fails for those data sets.
    """

    targets: Mapping[Hashable, Target]
    chain_count: int
    devices: Sequence[Device]
    width: int
    control: RunControl
    try_task: Callable[..., Any] = lambda task, *keys: task()
    get_thread_count: Callable[[], int] = lambda: WORKER_COUNT

    def map_groups(
        self,
        function: Callable[[Runner, list[Any]], Sequence[Any]],
        items: Mapping[Hashable, Any],
        get_signature: Callable[[Any], Hashable] = lambda item: None,
        sweep_count: int = 0,
    ) -> dict[Hashable, Any]:
        """Call ``function(runner, items)`` on groups of items with equal signatures.

        `sweep_count` is the maximum over all chains, if known. Failed items are left out.
        """
        by_signature = defaultdict(list)
        for key, item in items.items():
            by_signature[get_signature(item)].append(key)
        groups = []
        for keys in by_signature.values():
            width = self._select_width(len(keys), sweep_count)
            step = width or 1
            groups += [(keys[k : k + step], width) for k in range(0, len(keys), step)]

        def run_group(keys: list[Hashable], width: int) -> dict[Hashable, Any]:
            def run_task() -> dict[Hashable, Any]:
                runner = self._create_runner([self.targets[key] for key in keys], width)
                return dict(zip(keys, function(runner, [items[k] for k in keys]), strict=True))

            if len(keys) == 1:
                return self.try_task(run_task, *keys) or {}
            with contextlib.suppress(Exception):  # raised again by the halves that cause it
                return run_task()
            middle = len(keys) // 2
            return run_group(keys[:middle], width) | run_group(keys[middle:], width)

        if len(groups) == 1:  # in this thread, which is the one that Ctrl-C reaches
            return run_group(*groups[0])
        thread_count = 1 if devices.is_accelerator(self.devices[0]) else WORKER_COUNT
        results = map_in_threads(run_group, *zip(*groups, strict=True), worker_count=thread_count)
        return {key: value for result in results for key, value in result.items()}

    def _select_width(self, member_count: int, sweep_count: int) -> int:
        """Narrow the block for a few remaining data sets, if that repays another compilation."""
        narrow_width = -(-self.width // _NARROWING_FACTOR)
        idle_count = self.width - 3 * max(member_count, narrow_width)
        idle_sweep_count = idle_count * self.chain_count * sweep_count
        return narrow_width if idle_sweep_count > _COMPILE_SWEEPS else self.width

    def _create_runner(self, targets: Sequence[Target], width: int) -> Runner:
        clear_caches_near_mapping_limit()
        posteriors = [(target.data, target.hyper) for target in targets]
        capacity, count = gibbs.get_max_sweeps_per_call(targets[0].data), self.chain_count
        with enable_float64():
            if width:
                mesh = _build_mesh(self.devices, width, count)
                stacked = _stack_padded(posteriors, width)
                data, hyper = jax.device_put(stacked, get_sharding(mesh, 1))
                blocks = [Block(data, hyper, (width, count), mesh, capacity, self.control)]
            else:
                copies = []
                for device in self.devices[:count]:
                    with jax.default_device(device):
                        ((data, hyper),) = jax.device_put(posteriors)
                    copies.append(Block(data, hyper, (), device, capacity, self.control))
                blocks = [copies[chain % len(copies)] for chain in range(count)]
        return Runner(targets, count, blocks, self.get_thread_count)


def create_executor(
    target: Target, chain_count: int, local_devices: Sequence[Device], control: RunControl
) -> Executor:
    """Return an executor for one data set, whose key is None."""
    width = int(devices.is_accelerator(local_devices[0]))
    executor = Executor({None: target}, chain_count, local_devices, width, control)
    return replace(executor, get_thread_count=lambda: chain_count)


def _build_mesh(available: Sequence[Device], width: int, chain_count: int) -> Mesh:
    """Shard the data sets over as many devices as divide them, and the chains over the rest."""
    row_count = math.gcd(len(available), width)
    column_count = math.gcd(len(available) // row_count, chain_count)
    grid = np.array(available[: row_count * column_count]).reshape(row_count, column_count)
    return Mesh(grid, MESH_AXES)


def _stack_padded(members: Sequence[Any], width: int) -> Any:
    """Repeat the first member up to `width`, so that a smaller group needs no other program."""
    return stack_trees([*members, *[members[0]] * (width - len(members))])


@functools.cache
def _build_expansion(mesh: Mesh, chain_count: int) -> Any:
    def expand(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.repeat(x[:, None], chain_count, axis=1), tree)

    return jax.jit(expand, in_shardings=get_sharding(mesh, 1), out_shardings=get_sharding(mesh, 2))


@functools.cache
def _build_gather(mesh: Mesh) -> Any:
    def gather(pool: Sequence[Any], indices: jax.Array) -> Any:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[indices], *pool)

    sharding = get_sharding(mesh, 2)
    return jax.jit(jax.vmap(gather), in_shardings=sharding, out_shardings=sharding)
