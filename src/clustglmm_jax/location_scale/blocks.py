"""Pad subjects, rows and draws to a few fixed shapes, so that compiled programs are reused."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from clustglmm_jax.location_scale.observations import Observations
from clustglmm_jax.models import location_scale
from clustglmm_jax.models.location_scale import (
    LocationScaleStructure,
    PaddedRows,
    StandardScale,
    SubjectBlock,
)

_BLOCK_SIZES = (32, 128, 512, 1024)

compute_block_statistics = jax.jit(location_scale.compute_statistics)


def select_block_size(subject_count: float) -> int:
    return next((size for size in _BLOCK_SIZES if size >= subject_count), _BLOCK_SIZES[-1])


def build_blocks(
    structure: LocationScaleStructure,
    scaling: StandardScale,
    observations: Observations,
    block_size: int | None = None,
) -> list[SubjectBlock]:
    """Split the subjects into blocks of `block_size`, with rows padded to a few standard sizes."""
    subject_count = len(observations.row_counts)
    block_size = block_size or select_block_size(subject_count)
    edges = np.append(np.arange(0, subject_count, block_size), subject_count)
    row_edges = np.append(0, np.cumsum(observations.row_counts))[edges]
    # One size for most blocks; a block with a huge subject does not inflate the others.
    min_row_count = np.quantile(np.diff(row_edges), 0.9, method="higher")
    if not structure.added_terms:
        # Rows are read only once, so extra padding is cheap, and small data share a program.
        min_row_count = max(min_row_count, min(64 * block_size, 8192))

    def build_block(index: int) -> SubjectBlock:
        subjects, rows = slice(*edges[index : index + 2]), slice(*row_edges[index : index + 2])
        row_counts = observations.row_counts[subjects]
        length = _round_up_row_count(max(min_row_count, row_counts.sum()))
        y, X, columns = _pad_slice(
            (observations.y, observations.X, observations.columns), rows, length
        )
        subject = np.full(length, block_size, dtype=np.int32)
        subject[: row_counts.sum()] = np.repeat(np.arange(len(row_counts)), row_counts)
        covariates = _pad_slice(observations.covariates, subjects, block_size)
        mask = (np.arange(block_size) < len(row_counts)).astype(float)
        prior_fraction = np.array(1 / (len(edges) - 1))
        block = SubjectBlock._make(
            [PaddedRows._make([y, X, columns, subject]), covariates, mask, prior_fraction]
        )
        if not structure.added_terms:
            # These statistics depend on neither the prior nor θ, so all models share a program.
            arrays = jax.tree.map(np.asarray, (scaling, block._replace(covariates={})))
            block = block._replace(
                data=compute_block_statistics(LocationScaleStructure(True), *arrays, None)
            )
        return jax.block_until_ready(jax.device_put(block))

    return [build_block(index) for index in range(len(edges) - 1)]


def evaluate_design(
    structure: LocationScaleStructure,
    X: np.ndarray,
    columns: dict[str, np.ndarray],
    thetas: np.ndarray,
) -> Float[np.ndarray, "#draws rows p"]:
    """Build the design matrix at each draw; there is only one unless the extension adds terms."""
    if not structure.added_terms:
        return X[None]
    rows = _pad_slice((X, columns), slice(None), _round_up_row_count(len(X)))
    batch_size = min(len(thetas), 256)
    designs = map_in_batches(
        location_scale.build_design_matrix, (structure, *rows), thetas, batch_size
    )
    designs = designs[:, : len(X)]
    invalid_counts = np.sum(~np.isfinite(designs[..., X.shape[1] :]).all(axis=0), axis=0)
    if invalid_counts.any():
        raise ValueError(
            f"The term {structure.added_terms[invalid_counts.argmax()]!r} is undefined or infinite "
            f"in {invalid_counts.max()} rows. Check the columns that terms= reads, and give its "
            "parameters priors that keep it finite."
        )
    return designs


def map_in_batches(function: Callable[..., Any], shared: tuple, draws: Any, batch_size: int) -> Any:
    """Apply ``function(*shared, draw)`` to any number of draws with one program."""
    draw_count = len(jax.tree.leaves(draws)[0])
    shared = jax.device_put(shared)
    results = [
        _map_batch(
            function, shared, _pad_slice(draws, slice(start, start + batch_size), batch_size)
        )
        for start in range(0, draw_count, batch_size)
    ]
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:draw_count], *results)


@jax.jit(static_argnums=0)
def _map_batch(function: Callable[..., Any], shared: tuple, draws: Any) -> Any:
    return jax.vmap(partial(function, *shared))(draws)


def _pad_slice(tree: Any, selection: slice, length: int) -> Any:
    """Slice each leaf, and repeat its last entry: a user's function may be undefined at zero."""

    def pad_array(array: np.ndarray) -> np.ndarray:
        padded = np.empty((length, *array.shape[1:]), array.dtype)
        padded[: len(array)] = array
        padded[len(array) :] = array[-1] if len(array) else 1
        return padded

    return jax.tree.map(lambda array: pad_array(array[selection]), tree)


def _round_up_row_count(row_count: int) -> int:
    """Round up to a power of two or, for many rows, to a multiple of an eighth of one.

    `round_up_size` has four times as many sizes, each of which would compile again.
    """
    power = max(256, 1 << int(row_count - 1).bit_length())
    return power if power <= 8192 else -(-int(row_count) // (power // 8)) * (power // 8)
