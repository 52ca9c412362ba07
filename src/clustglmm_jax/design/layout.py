"""Arrange a frame's rows for the sampler: equal chunks of rows, with subjects on the last axis.

Padding every subject to the longest would let one long record dominate the cost. Sizes are
rounded up, so that a similar data set reuses the compiled program.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from clustglmm_jax._arrays import round_up_size
from clustglmm_jax._jax.precision import call_on_host
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import index_subjects
from clustglmm_jax.design.ties import compute_rounding_variance
from clustglmm_jax.inference.quadrature import Quadrature
from clustglmm_jax.inference.quadrature_batches import SMALL_SUBJECT_COUNT
from clustglmm_jax.models.likelihood import Data, StackRows

RowCounts = Int[np.ndarray, " subject"]
_CHUNK_LENGTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16)
_DEFAULT_CHUNK_LENGTHS = (8,)
_MAX_BYTES = 8 * 2**30


class Padding(NamedTuple):
    """The sizes that a compiled program depends on."""

    subject_count: int
    chunk_length: int
    extra_chunk_count: int  # chunks beyond each subject's first

    @property
    def cost(self) -> int:
        subject_count, length, extra_count = self
        return subject_count * (length + 16) + extra_count * (length + 4)

    @classmethod
    def find_cheapest(
        cls, row_counts: Sequence[RowCounts], chunk_lengths: Sequence[int] = _CHUNK_LENGTHS
    ) -> "Padding":
        """Return the cheapest padding that holds each data set of `row_counts`."""
        subject_count = round_up_size(max(map(len, row_counts)), is_fine=len(row_counts) > 1)

        def build_padding(length: int) -> "Padding":
            extra_count = max(int(((x - 1) // length).sum()) for x in row_counts)
            return cls(subject_count, length, _round_up_extra_chunks(extra_count, subject_count))

        return min(map(build_padding, chunk_lengths), key=lambda padding: padding.cost)


class Layout(NamedTuple):
    """A data set as arrays. Subjects with no observed outcome are omitted from `data`."""

    data: Data
    ids: pd.Index
    observed: Bool[np.ndarray, " id"]
    constants: Float[np.ndarray, " subject"]  # each log-likelihood's normalizing constant
    row_indices: tuple[Int[np.ndarray, "outcome row chunk"], ...]  # of each value, in the frame

    @property
    def subject_count(self) -> int:
        return len(self.constants)

    @property
    def row_counts(self) -> RowCounts:
        return self.data.counts.max(0)[: self.subject_count].astype(int)

    @property
    def padding(self) -> Padding:
        data = self.data
        return Padding(
            data.counts.shape[1], data.stacks[0].response.shape[1], len(data.chunk_subject_indices)
        )

    @property
    def quadrature(self) -> Quadrature:
        return Quadrature(self.data, self.constants)

    def index_observed_subjects(self, codes: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """Convert indices into `ids` to indices among the subjects with an observed outcome."""
        return (np.cumsum(self.observed) - 1)[codes]


def build_layout(
    design: Design,
    frame: pd.DataFrame,
    component_count: int,
    *,
    is_single_use: bool = False,
    padding: Padding | None = None,
) -> Layout:
    """Check and arrange the rows. Small single-use data sets share one chunk length."""
    structure = design.build_structure(component_count)
    subjects = index_subjects(frame, design.subject)
    responses = np.array([regression.read_response(frame) for regression in design.regressions])
    has_value = ~np.isnan(responses)
    observed = np.bincount(subjects.codes[has_value.any(0)], minlength=len(subjects.ids)) > 0
    row_subjects = (np.cumsum(observed) - 1)[subjects.codes]

    # Outcomes need not be aligned with each other, so each packs its observed rows first.
    subject_count = int(observed.sum())
    counts = np.array(
        [np.bincount(row_subjects[rows], minlength=subject_count) for rows in has_value]
    )
    is_small = is_single_use and subject_count < SMALL_SUBJECT_COUNT
    lengths = _DEFAULT_CHUNK_LENGTHS if is_small else _CHUNK_LENGTHS
    padded_count, length, extra_count = padding or Padding.find_cheapest([counts.max(0)], lengths)
    extra_chunks = (counts.max(0) - 1) // length
    chunk_subjects = np.repeat(np.arange(subject_count), extra_chunks)
    chunk_subjects = np.pad(chunk_subjects, (0, extra_count - len(chunk_subjects)))
    second_chunk = padded_count + np.cumsum(extra_chunks) - extra_chunks

    stacks, frame_rows, constants = [], [], np.zeros(subject_count)
    for stack in structure.stacks:
        shape = (len(stack.outcomes), length, padded_count + extra_count)
        predictor_count = structure.outcomes[stack.outcomes[0]].predictor_count
        design_shape = (stack.columns.shape[1], predictor_count, *shape)
        _check_design_size(design_shape, design.regressions[stack.outcomes[0]].name)
        arrays = StackRows(*map(np.zeros, (shape, shape, design_shape, design_shape[1:])))
        if stack.family.has_sigma:
            arrays = arrays._replace(rounding_variance=np.zeros(shape))
        frame_rows.append(np.zeros(shape, np.int32))
        for k, outcome in enumerate(stack.outcomes):
            regression, rows = design.regressions[outcome], has_value[outcome]
            family, unit = regression.family, regression.scaling.unit
            subject, values = row_subjects[rows], responses[outcome, rows] / unit
            chunk, row = np.divmod(_rank_within_subject(subject), length)
            chunk = np.where(chunk == 0, subject, second_chunk[subject] + chunk - 1)
            trials = regression.read_trial_counts(frame[rows], values)
            proportions = values / trials.clip(1)
            response, indices = family.select_predictors(proportions, regression.level_count)
            matrix, offset = regression.build_predictors(frame[rows], indices)
            targets = arrays._replace(design=arrays.design[: len(matrix)])
            rounding = compute_rounding_variance(values, subject, regression.resolution / unit)
            sources = response, trials, matrix, offset, rounding
            for target, source in zip(targets, sources, strict=True):
                if target is not None:
                    target[..., k, row, chunk] = source
            frame_rows[-1][k, row, chunk] = np.flatnonzero(rows)
            terms = call_on_host(family.compute_log_normalizer, values, trials)
            constants += np.bincount(subject, terms - np.log(unit), minlength=subject_count)
        if stack.family.support == "ordered":
            arrays.response[arrays.weight == 0] = 1  # padding has no gap to take the log of
        stacks.append(arrays)
    counts = np.pad(counts.astype(float), ((0, 0), (0, padded_count - subject_count)))
    data = Data(structure, tuple(stacks), chunk_subjects, counts)
    return Layout(data, subjects.ids, observed, constants, tuple(frame_rows))


def _round_up_extra_chunks(count: int, padded_count: int) -> int:
    """Round up the number of extra chunks, in coarse steps while it is small."""
    step = padded_count // 8
    return round_up_size(count) if count > padded_count else -(-count // step) * step


def _rank_within_subject(subject: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    return pd.Series(subject).groupby(subject).cumcount().to_numpy()


def _check_design_size(shape: tuple[int, ...], name: str) -> None:
    if (size := 8 * np.prod(shape, dtype=float)) > _MAX_BYTES:
        raise ValueError(
            f"The design of {name!r} and its family's other outcomes needs {size / 2**30:.0f} GiB, "
            f"and the limit is {_MAX_BYTES // 2**30}. Use fewer terms, levels or rows."
        )
