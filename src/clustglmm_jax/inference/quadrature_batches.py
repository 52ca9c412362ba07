"""Apply a compiled function to any list of (subject, cluster) pairs, in batches of one shape.

One program then serves one subject under a thousand draws and a million subjects under one, and
memory does not grow with either. Each element of a batch is a *sequence*: one subject and cluster
under successive draws. So its rows are gathered once, and each mode is a good start for the next.

An accelerator has much larger batches, and holds the data and the draws, so only indices go to it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from clustglmm_jax._jax import devices
from clustglmm_jax._jax.fusion import prevent_fusion
from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._threads import map_in_threads
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal import ClusterParameters
from clustglmm_jax.models.parameters import Draws

Indices = Int[np.ndarray, " pair"]
SequenceInts = Int[np.ndarray, " sequence"]
Modes = Float[np.ndarray, "effect pair"]
BatchFunction = Callable[[Data, ClusterParameters, Array, Array, Array, Any], tuple[Array, Array]]
"""``modes, values = function(data, cluster, start, subjects, step_id, options)``."""

_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 512, 32_768
SMALL_SUBJECT_COUNT = 128  # all data sets with fewer subjects share a program
_STEPS_PER_CALL = 16  # a step is one draw of every sequence
_MAX_SEQUENCE_LENGTH = 128


class Pairs(NamedTuple):
    """The indices to evaluate. Those with the same cluster and subject should be adjacent."""

    cluster: Indices
    subject: Indices
    draw: Indices


class _Steps(NamedTuple):
    """The input of one call. Arrays have the steps first."""

    clusters: ClusterParameters  # with the sequences second
    starts: Float[AnyArray, "step effect sequence"]
    is_chained: bool  # start at the previous step's modes, and at first at the last of `starts`
    ids: Int[AnyArray, " step"]
    step_count: int


@functools.partial(jax.jit, static_argnums=0)
def _run_steps(
    function: BatchFunction, options: Any, data: Data, subjects: Array, steps: _Steps
) -> tuple[Array, Array]:
    @jax.jit  # so that it is traced once, for its shape and in the loop
    def evaluate_step(step: Array, start: Array) -> tuple[Array, Array]:
        cluster = ClusterParameters(*(jnp.moveaxis(x[step], 0, -1) for x in steps.clusters))
        return function(data, prevent_fusion(cluster), start, subjects, steps.ids[step], options)

    def store_step(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        modes, values = carry
        mode, value = evaluate_step(step, modes[step - steps.is_chained])
        return modes.at[step].set(mode), values.at[step].set(value)

    shape = jax.eval_shape(evaluate_step, jnp.int64(0), steps.starts[0])[1].shape
    initial = steps.starts, jnp.zeros((_STEPS_PER_CALL, *shape))
    return lax.fori_loop(jnp.int64(0), steps.step_count, store_step, initial)


@dataclass(frozen=True)
class PairBatcher:
    data: Data

    def map_pairs(
        self, function: BatchFunction, options: Any, draws: Draws, pairs: Pairs, starts: Any = None
    ) -> tuple[Modes, np.ndarray]:
        """Apply `function` to every pair. Searches begin at `starts`, or else at the last mode.

        `draws` has one leading axis. `starts` and the results have the pairs on their last axis.
        """
        all_offsets, all_lengths = self._find_sequences(pairs)
        arrays = [np.ascontiguousarray(x) for x in draws[1:]]
        arrays, starts, options = self._put_on_device((arrays, starts, options))

        def gather_parameter(x: AnyArray, indices: np.ndarray) -> AnyArray:
            rows = pairs.draw[indices] * x.shape[1] + pairs.cluster[indices] % x.shape[1]
            return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).take(rows, 0)

        def run_batch(sequences: SequenceInts, capacity: int) -> list[list[np.ndarray]]:
            count, results = len(sequences), []
            sequences = np.pad(sequences, (0, self._batch_size - count), "edge")
            offsets, lengths = all_offsets[sequences], all_lengths[sequences]
            subjects, max_length = pairs.subject[offsets], int(lengths.max())
            modes = np.zeros((_STEPS_PER_CALL, self.data.structure.effect_count, self._batch_size))
            with enable_float64(), jax.default_device(self._device):
                data = jax.device_put(self._gather_rows(subjects, count, capacity))
                for first_step in range(0, max_length, _STEPS_PER_CALL):
                    positions = first_step + np.arange(_STEPS_PER_CALL)[:, None]
                    indices = offsets + np.minimum(positions, lengths - 1)
                    steps = _Steps(
                        ClusterParameters(*(gather_parameter(x, indices) for x in arrays)),
                        modes if starts is None else starts.take(indices, 1).swapaxes(0, 1),
                        starts is None,
                        indices[:, 0],
                        min(max_length - first_step, _STEPS_PER_CALL),
                    )
                    outputs = _run_steps(function, options, data, subjects, steps)
                    modes, values = map(np.asarray, outputs)
                    is_valid = (positions < lengths) & (np.arange(self._batch_size) < count)
                    outputs = indices, modes, values
                    results.append([np.moveaxis(x, 0, -2)[..., is_valid] for x in outputs])
            return results

        batches = self._split_into_batches(pairs.subject[all_offsets], all_lengths)
        results = itertools.chain(*map_in_threads(run_batch, *zip(*batches, strict=True)))
        indices, modes, values = (np.concatenate(x, -1) for x in zip(*results, strict=True))
        order = np.empty_like(indices)
        order[indices] = np.arange(len(indices))
        return modes.take(order, -1), values.take(order, -1)

    @cached_property
    def _device(self) -> devices.Device:
        return devices.select_local_devices(None, self.data.counts.sum())[0]

    @cached_property
    def _batch_size(self) -> int:
        return _ACCELERATOR_BATCH_SIZE if devices.is_accelerator(self._device) else _CPU_BATCH_SIZE

    @cached_property
    def _stacks(self) -> Any:
        return self._put_on_device(self.data.stacks)

    def _put_on_device(self, tree: Any) -> Any:
        """Move arrays to an accelerator. A CPU gathers in NumPy, which compiles nothing."""
        if not devices.is_accelerator(self._device):
            return tree
        with enable_float64(), jax.default_device(self._device):
            return jax.device_put(tree)

    def _find_sequences(self, pairs: Pairs) -> tuple[SequenceInts, SequenceInts]:
        """Return each one's offset and length. Many pairs give more batches, to use all cores."""
        pair_count = len(pairs.draw)
        batch_count = min(1 + pair_count // (_STEPS_PER_CALL * self._batch_size), 6)
        max_length = min(1 + pair_count // (batch_count * self._batch_size), _MAX_SEQUENCE_LENGTH)
        groups = np.flatnonzero(np.append(True, np.diff(pairs.cluster) | np.diff(pairs.subject)))
        counts = -(-np.diff(groups, append=pair_count) // max_length)
        offsets = groups.repeat(counts) + max_length * _enumerate_within_groups(counts)
        return offsets, np.diff(offsets, append=pair_count)

    @cached_property
    def _extra_counts(self) -> Int[np.ndarray, " subject"]:
        """Each subject's number of extra chunks, which are those after its first."""
        row_counts = self.data.counts.max(0)[self.data.is_present].astype(int)
        return (row_counts - 1) // self.data.stacks[0].response.shape[1]

    @cached_property
    def _extra_offsets(self) -> Int[np.ndarray, " subject"]:
        return self.data.counts.shape[1] + np.cumsum(self._extra_counts) - self._extra_counts

    @cached_property
    def _capacities(self) -> tuple[int, ...]:
        """The extra chunks of a default batch, and of one that can hold the largest subject.

        They are powers of two, and the first is the same for all small data sets.
        """
        counts = self._extra_counts
        mean = 1 if len(counts) < SMALL_SUBJECT_COUNT else counts.clip(max=8).mean()
        default = max(int(mean * self._batch_size), 16)
        return tuple(1 << (int(x) - 1).bit_length() for x in (default, counts.max()))

    def _split_into_batches(
        self, subjects: SequenceInts, lengths: SequenceInts
    ) -> Iterator[tuple[SequenceInts, int]]:
        """Yield each batch's sequences and capacity: by length, and with large subjects apart."""
        extra_counts = self._extra_counts[subjects]
        is_large = extra_counts > self._capacities[0]
        for mask, capacity in zip((~is_large, is_large), self._capacities, strict=True):
            sequences = np.flatnonzero(mask)[np.argsort(-lengths[mask], kind="stable")]
            cumulative, start = np.append(0, np.cumsum(extra_counts[sequences])), 0
            while start < len(sequences):
                limit = np.searchsorted(cumulative, cumulative[start] + capacity, side="right") - 1
                stop = min(start + self._batch_size, int(limit))
                yield sequences[start:stop], capacity
                start = stop

    def _gather_rows(self, subjects: SequenceInts, count: int, capacity: int) -> Data:
        """Return the rows of the first `count` subjects, padded with chunks of weight 0."""
        data, extra_counts = self.data, self._extra_counts[subjects[:count]]
        sequences = np.repeat(np.arange(count), extra_counts)  # of each extra chunk
        padding = (0, capacity - len(sequences))
        extras = self._extra_offsets[subjects[sequences]] + _enumerate_within_groups(extra_counts)
        chunks = np.append(subjects, np.pad(extras, padding))
        mask = np.append(np.arange(len(subjects)) < count, np.arange(capacity) < len(sequences))
        stacks = jax.tree.map(lambda x: x.take(chunks, axis=-1), self._stacks)
        stacks = tuple(rows._replace(weight=rows.weight * mask) for rows in stacks)
        return Data(data.structure, stacks, np.pad(sequences, padding), data.counts[:, subjects])


def _enumerate_within_groups(counts: Int[np.ndarray, " group"]) -> Int[np.ndarray, " member"]:
    """Number the members of each group from 0."""
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)
