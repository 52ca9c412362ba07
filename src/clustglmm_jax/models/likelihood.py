"""Each subject's log-likelihood as a function of its subject vector, with two derivatives."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from clustglmm_jax._jax import chunked
from clustglmm_jax._jax.fusion import prevent_fusion
from clustglmm_jax._jax.linalg import AnyArray, dot, sum_arrays, sum_short_axis, take
from clustglmm_jax.models.structure import OutcomeStack, Structure


class StackRows(NamedTuple):
    """The rows of one stack of outcomes, split into chunks of equal length."""

    response: Float[AnyArray, "outcome row chunk"]
    weight: Float[AnyArray, "outcome row chunk"]  # 1, or the number of trials; 0 for padding
    design: Float[AnyArray, "column predictor outcome row chunk"]
    offset: Float[AnyArray, "predictor outcome row chunk"]
    # Added to each squared residual of a Gaussian outcome; None for other families.
    rounding_variance: Float[AnyArray, "outcome row chunk"] | None = None


class Data(NamedTuple):
    """A data set. Chunk i holds the first rows of subject i; any extra chunks follow those."""

    structure: Structure
    stacks: tuple[StackRows, ...]
    chunk_subject_indices: Int[AnyArray, " extra_chunk"]
    counts: Float[AnyArray, "outcome subject"]  # observed values; none for a padding subject
    # What an enclosing model adds to each subject's log-density: given its label alone, and as a
    # function of its label and subject vector.
    log_odds: Float[AnyArray, "component subject"] | None = None
    factor: jax.tree_util.Partial | None = None

    @property
    def is_present(self) -> Bool[Array, " subject"]:
        return self.counts.sum(0) > 0


class Evaluation(NamedTuple):
    """The unnormalized log-probabilities summed over each subject's rows, and their gradient."""

    unnormalized_log_prob: Float[AnyArray, "outcome subject"]
    score: Float[AnyArray, "position subject"]


def compute_predictors(
    data: Data, vectors: Float[Array, "position subject"]
) -> list[Float[Array, "predictor outcome row chunk"]]:
    """Return the linear predictors of every stack."""
    return _predict_chunks(data.structure, data.stacks, expand_to_chunks(data, vectors))


def evaluate_predictors(data: Data, etas: list[Array]) -> Evaluation:
    """Evaluate all rows at the linear predictors `etas`."""
    return _build_evaluation(data, _evaluate_chunks(data.structure, data.stacks, etas))


def evaluate_vectors(data: Data, vectors: Float[Array, "position subject"]) -> Evaluation:
    """Evaluate all rows at the subject vectors."""
    structure = data.structure

    def sum_chunks(stacks: tuple[StackRows, ...], vectors: Array) -> Array:
        return _evaluate_chunks(structure, stacks, _predict_chunks(structure, stacks, vectors))

    sums = chunked.map_blocks(sum_chunks, data.stacks, expand_to_chunks(data, vectors))
    return _build_evaluation(data, prevent_fusion(sums))


def evaluate_non_gaussian(data: Data, etas: list[Array]) -> Float[Array, "outcome subject"]:
    """Return the unnormalized log-probabilities alone; 0 in stacks with no non-Gaussian outcome."""
    structure, blocks = data.structure, []
    for stack, rows, eta in zip(structure.stacks, data.stacks, etas, strict=True):
        if np.isin(stack.outcomes, structure.non_gaussian_outcomes).any():
            log_prob = _evaluate_rows(stack, rows, prevent_fusion(eta)) * rows.weight
            blocks.append(prevent_fusion(sum_short_axis(prevent_fusion(log_prob), 1)))
        else:
            blocks.append(jnp.zeros_like(rows.weight[:, 0]))
    order = np.argsort(np.concatenate([stack.outcomes for stack in structure.stacks]))
    return _sum_by_subject(data, jnp.concatenate(blocks))[order]


def compute_curvature(data: Data, etas: list[Array]) -> Float[Array, "pair subject"]:
    """Return minus the Hessian of each subject's log-probability, at `Structure.pairs`."""
    structure = data.structure
    pair_indices = np.pad(structure.pair_indices, (0, 1), constant_values=structure.pairs.shape[1])
    blocks, targets = [], []
    for stack, rows, eta in zip(structure.stacks, data.stacks, etas, strict=True):
        design, hessians = rows.design[:, :, None], _compute_row_curvature(stack, rows, eta)
        weighted = prevent_fusion(dot(design, prevent_fusion(hessians), -5))
        terms = (dot(weighted[:, None, k], rows.design[:, k], -2) for k in range(len(eta)))
        products = sum_arrays(terms)
        blocks.append(products.reshape(-1, products.shape[-1]))
        targets.append(pair_indices[stack.columns.T[:, None], stack.columns.T].ravel())
    _, order = np.unique(np.concatenate(targets), return_index=True)
    sums = _sum_by_subject(data, jnp.concatenate(prevent_fusion(blocks)))
    return take(sums, order[: structure.pairs.shape[1]])


def gather_block(
    structure: Structure, pairs: Float[Array, "pair k"], rows: slice | Array, columns: slice | Array
) -> Float[Array, "row column k"]:
    """Return a dense block of a curvature matrix that is stored by pair."""
    indices: AnyArray = structure.pair_indices
    indices = indices if isinstance(rows, slice) else jnp.asarray(indices)
    return prevent_fusion(take(_append_zero_row(pairs), indices[rows][:, columns]))


def expand_to_chunks(data: Data, x: Float[Array, "k subject"]) -> Float[Array, "k chunk"]:
    return jnp.hstack([x, take(x.T, data.chunk_subject_indices).T])


def _append_zero_row(x: Float[Array, "k n"]) -> Float[Array, "k+1 n"]:
    return prevent_fusion(jnp.pad(x, ((0, 1), (0, 0))))


def _predict_chunks(
    structure: Structure, stacks: tuple[StackRows, ...], vectors: Float[Array, "position chunk"]
) -> list[Array]:
    vectors = _append_zero_row(vectors)
    return [
        rows.offset
        + dot(rows.design, prevent_fusion(take(vectors, stack.columns.T))[:, None, :, None], -5)
        for stack, rows in zip(structure.stacks, stacks, strict=True)
    ]


def _evaluate_rows(stack: OutcomeStack, rows: StackRows, eta: Array) -> Array:
    log_prob = stack.family.compute_unnormalized_log_prob(rows.response, eta)
    return log_prob if rows.rounding_variance is None else log_prob - rows.rounding_variance / 2


def _evaluate_chunks(
    structure: Structure, stacks: tuple[StackRows, ...], etas: list[Array]
) -> Float[Array, "outcome+position chunk"]:
    """Return the unnormalized log-probabilities, stacked on top of the score."""
    blocks, targets = [], []
    for stack, rows, eta in zip(structure.stacks, stacks, prevent_fusion(etas), strict=True):
        log_prob, vjp = jax.vjp(functools.partial(_evaluate_rows, stack, rows), eta)
        gradient = prevent_fusion(vjp(rows.weight)[0])
        score = sum_arrays(dot(rows.design[:, k], gradient[k], -2) for k in range(len(gradient)))
        blocks.append(sum_short_axis(prevent_fusion(log_prob * rows.weight), 1))
        blocks.append(score.reshape(-1, score.shape[-1]))
        targets += [np.array(stack.outcomes) - len(structure.outcomes), stack.columns.T.ravel()]
    order = np.argsort(np.concatenate(targets))[: len(structure.outcomes) + structure.size]
    return take(jnp.concatenate(prevent_fusion(blocks)), order)


def _build_evaluation(data: Data, sums: Float[Array, "outcome+position chunk"]) -> Evaluation:
    return Evaluation(*jnp.split(_sum_by_subject(data, sums), [len(data.structure.outcomes)]))


def _compute_row_curvature(
    stack: OutcomeStack, rows: StackRows, eta: Array
) -> Float[Array, "predictor predictor outcome row chunk"]:
    hessians = jax.vmap(stack.family.compute_curvature, in_axes=-1, out_axes=-1)
    flat = hessians(rows.response.ravel(), eta.reshape(len(eta), -1))
    return flat.reshape(len(eta), *eta.shape) * rows.weight


def _sum_by_subject(data: Data, x: Float[Array, "k chunk"]) -> Float[Array, "k subject"]:
    first, extra = jnp.split(x, [data.counts.shape[1]], axis=1)
    if not len(data.chunk_subject_indices):
        return first
    return jax.lax.platform_dependent(
        first, extra, data.chunk_subject_indices, cpu=add_by_scatter, default=add_by_doubling
    )


def add_by_scatter(
    first: Float[Array, "k subject"], extra: Float[Array, "k extra"], indices: Int[Array, " extra"]
) -> Float[Array, "k subject"]:
    """Add each `extra` chunk to the `first` chunk of the subject in `indices`."""
    return first.at[:, indices].add(extra, mode="promise_in_bounds")


def add_by_doubling(
    first: Float[Array, "k subject"], extra: Float[Array, "k extra"], indices: Int[Array, " extra"]
) -> Float[Array, "k subject"]:
    """`add_by_scatter` in a fixed order, which a GPU's atomic additions do not have.

    A subject's chunks are adjacent, except for padding, which holds zeros. After step j, a chunk
    holds the sum of itself and its subject's next 2^j − 1.
    """
    count = len(indices)
    for shift in (2**step for step in range((count - 1).bit_length())):
        shifted = jnp.where(indices[shift:] == indices[:-shift], extra[:, shift:], 0)
        extra += jnp.pad(shifted, ((0, 0), (0, shift)))
    starts = jnp.full(first.shape[1], count).at[indices].min(jnp.arange(count))
    return first + take(jnp.pad(extra, ((0, 0), (0, 1))).T, starts).T
