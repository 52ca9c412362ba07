"""Draws of an outcome's predictor, mean or value at any rows, and their summaries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax._validation import check_memory
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import check_frame, format_values, index_subjects
from clustglmm_jax.design.ids import match_ids, read_subjects
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.design.responses import decode_response
from clustglmm_jax.inference.quadrature import get_sampling_rule
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.classification import compute_cluster_posteriors
from clustglmm_jax.posterior.diagnostics import compute_interval_tails
from clustglmm_jax.posterior.likelihood import build_new_data_layout
from clustglmm_jax.posterior.rows import (
    OutcomeRows,
    SubjectLatents,
    draw_clusters,
    draw_new_subjects,
    draw_subject_precisions,
)

KINDS = ("mean", "typical", "link", "observation")
INTERVALS = ("equal-tailed", "hdi")
_MAX_CHUNK_VALUES = 2**19


class SampledSubjects(NamedTuple):
    """The latent variables of the subjects `ids` in each draw."""

    ids: pd.Index
    latent: SubjectLatents


def draw_subjects(
    rng: np.random.Generator,
    design: Design,
    given: pd.DataFrame,
    draws: Draws,
    rule: QuadratureRule,
    cluster: int | None,
) -> SampledSubjects:
    """Sample subjects given their rows: in `cluster`, or in clusters that are drawn too."""
    layout = build_new_data_layout(design, given)
    shape = len(draws.weights), len(layout.ids)
    size_bytes = 8 * shape[0] * shape[1] * (len(design.effect_names + design.names) + 1)
    check_memory(size_bytes, f"{shape[0]} draws of {shape[1]} subjects' effects", "Lower draws=.")
    if cluster is None and draws.weights.shape[1] > 1:
        clusters = draw_clusters(
            rng, compute_cluster_posteriors(layout, draws, get_sampling_rule(rule))[0]
        )
    else:
        clusters = np.full(shape, cluster or 0)
    latent = draw_new_subjects(rng, design, draws, clusters)
    if layout.subject_count:
        known_clusters, counts = (
            clusters[:, layout.observed],
            layout.data.counts[:, : layout.subject_count],
        )
        effects, kernels = layout.quadrature.sample_effects(rng, draws, rule, known_clusters)
        latent.effects[..., layout.observed] = effects
        latent.precisions[..., layout.observed] = draw_subject_precisions(
            rng, design, draws, known_clusters, kernels, counts
        )
    return SampledSubjects(layout.ids, latent)


def select_subject_rows(given: pd.DataFrame, data: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return the rows of `given` that belong to the subjects in `data`."""
    given_subjects, requested_ids = read_subjects(given, column), read_subjects(data, column).ids
    indices = match_ids(given_subjects.ids, requested_ids)
    if (indices < 0).any():
        raise ValueError(
            f"The subjects {format_values(requested_ids[indices < 0])} have no rows in given=. Add "
            "their rows (with missing outcomes for a subject not yet observed), or predict them "
            "without it."
        )
    return given[np.isin(given_subjects.codes, indices)]


def get_subject_indices(
    subjects: SampledSubjects, data: pd.DataFrame, column: str
) -> Int[np.ndarray, " row"]:
    """Return the index in `subjects` of each row's subject."""
    row_subjects = index_subjects(data, column)
    return subjects.ids.get_indexer(row_subjects.ids)[row_subjects.codes]


def drop_blank_rows(data: pd.DataFrame) -> pd.DataFrame:
    check_frame(data)
    non_blank = data[data.notna().any(axis=1)] if len(data.columns) else data
    return non_blank if len(non_blank) else data  # so that the error names the missing covariates


@dataclass(frozen=True)
class Predictor:
    """One kind of prediction under a set of draws. Values have axes (level, draw, row)."""

    rng: np.random.Generator
    design: Design
    draws: Draws
    kind: str

    def split_rows(self, rows: OutcomeRows) -> Iterator[tuple[slice, OutcomeRows]]:
        """Yield chunks of `rows`, with their slices, whose draws take little memory."""
        width, row_count = rows.offset.shape
        chunk_size = max(_MAX_CHUNK_VALUES // (width * len(self.draws.weights)), 1)
        rows = rows.select_eta() if self.kind == "link" else rows
        for start in range(0, row_count, chunk_size):
            yield (
                slice(start, start + chunk_size),
                rows.select_rows(slice(start, start + chunk_size)),
            )

    def predict_new_subjects(self, rows: OutcomeRows, cluster: int | None) -> np.ndarray:
        """Treat each row as a new subject from `cluster`, or if None from the population."""
        weights, row_count = self.draws.weights, rows.offset.shape[1]
        if self.kind == "observation":
            clusters = np.full((len(weights), row_count), cluster or 0)
            if cluster is None:
                clusters = draw_clusters(self.rng, weights[:, None].repeat(row_count, 1))
            return self.predict_given_latent(
                rows, draw_new_subjects(self.rng, self.design, self.draws, clusters)
            )
        if cluster is None:
            terms = [
                w[:, None] * self.predict_new_subjects(rows, k) for k, w in enumerate(weights.T)
            ]
            return np.sum(terms, axis=0)
        if self.kind == "mean":
            return _ensure_level_axis(rows.compute_marginal_mean(self.draws, cluster))
        return self._transform_link(rows, rows.compute_eta(self.draws, np.array(cluster)))

    def predict_given_latent(self, rows: OutcomeRows, latent: SubjectLatents) -> np.ndarray:
        if self.kind == "observation":
            return rows.sample(self.rng, self.draws, latent)[None]
        effects = None if self.kind == "typical" else latent.effects
        return self._transform_link(rows, rows.compute_eta(self.draws, latent.clusters, effects))

    def _transform_link(self, rows: OutcomeRows, eta: np.ndarray) -> np.ndarray:
        return eta if self.kind == "link" else _ensure_level_axis(rows.compute_mean(eta))


def _ensure_level_axis(values: np.ndarray) -> Float[np.ndarray, "level draw row"]:
    return values if values.ndim == 3 else values[None]


def compute_estimate(
    regression: Regression, kind: str, draws: Float[np.ndarray, "draw row"]
) -> Float[np.ndarray, " row"]:
    """Return the posterior mean or, for a response under a log link, the posterior median.

    An expected count has the factor exp(σ²/2) for a random effect's SD σ, whose posterior has a
    polynomial tail. So the posterior mean of a count is infinite, and that of its draws is erratic.
    """
    if not regression.family.has_log_link or kind == "link":
        return draws.mean(0)
    return np.quantile(draws, 0.5, 0, method="inverted_cdf" if kind == "observation" else "linear")


@dataclass(frozen=True)
class PredictionSummarizer:
    """The options that turn predictive draws into the columns of a table."""

    level: float
    interval: str
    as_draws: bool

    def build_table(
        self, regression: Regression, kind: str, values: Float[np.ndarray, "level draw row"]
    ) -> pd.DataFrame:
        """Return one row for each data row and level, with the level varying fastest."""
        level_count, draw_count, row_count = values.shape
        flat = values.transpose(2, 0, 1).reshape(-1, draw_count)
        is_categorical = kind == "observation" and regression.levels is not None
        if self.as_draws:
            labels = (
                np.array(regression.levels, dtype=_get_level_dtype(regression))[flat.astype(int)]
                if is_categorical
                else flat
            )
            table = pd.DataFrame(labels)
        elif is_categorical:
            table = self._summarize_categories(regression, flat)
        else:
            is_count = kind == "observation" and regression.support == "count"
            lower, upper = self._compute_interval(flat, is_discrete=is_count)
            estimate = compute_estimate(regression, kind, flat.T)
            table = pd.DataFrame({"estimate": estimate, "lower": lower, "upper": upper})
        if (
            kind != "observation"
            and regression.support in ("nominal", "ordered")[: 2 - (kind == "link")]
        ):
            table.insert(0, "level", list(regression.levels or ())[-level_count:] * row_count)
        return table

    def _compute_interval(
        self, draws: Float[np.ndarray, "row draw"], *, is_discrete: bool
    ) -> np.ndarray:
        tails = compute_interval_tails(self.level)
        if self.interval == "equal-tailed":
            return np.quantile(
                draws, tails, axis=1, method="inverted_cdf" if is_discrete else "linear"
            )
        sorted_draws, span = (
            np.sort(draws),
            min(int(self.level * draws.shape[1]), draws.shape[1] - 1),
        )
        start = (sorted_draws[:, span:] - sorted_draws[:, : draws.shape[1] - span]).argmin(1)
        return sorted_draws[np.arange(len(draws)), [start, start + span]]

    def _summarize_categories(
        self, regression: Regression, codes: Float[np.ndarray, "row draw"]
    ) -> pd.DataFrame:
        """Return the median category with bounds or, for nominal ones, the mode."""
        frequencies = np.stack(
            [(codes == k).mean(1) for k in range(regression.level_count)], axis=1
        )
        if regression.support == "nominal":
            estimate, bounds = frequencies.argmax(1), np.full((2, len(codes)), np.nan)
        else:
            estimate, bounds = (
                (frequencies.cumsum(1) < 0.5).sum(1),
                self._compute_interval(codes, is_discrete=True),
            )
        columns = dict(zip(("estimate", "lower", "upper"), (estimate, *bounds), strict=True))
        table = pd.DataFrame(
            {
                k: decode_response(x, regression.support, regression.levels)
                for k, x in columns.items()
            }
        )
        return table.assign(probability=frequencies[np.arange(len(codes)), estimate])


def _get_level_dtype(regression: Regression) -> type | None:
    return object if any(isinstance(level, str) for level in regression.levels or ()) else None


def tabulate_predictions(
    predictor: Predictor,
    summarizer: PredictionSummarizer,
    rows: OutcomeRows,
    cluster: int | None,
    known_subjects: tuple[SampledSubjects, Int[np.ndarray, " row"]] | None,
) -> pd.DataFrame:
    """Predict every row. The table's index is each row's position."""
    tables = []
    for row_slice, chunk in predictor.split_rows(rows):
        if known_subjects is None:
            values = predictor.predict_new_subjects(chunk, cluster)
        else:
            subjects, indices = known_subjects
            values = predictor.predict_given_latent(
                chunk, subjects.latent.select_rows(indices[row_slice])
            )
        table = summarizer.build_table(rows.regression, predictor.kind, values)
        tables.append(table.set_axis(row_slice.start + np.arange(len(table)) // len(values)))
    table = pd.concat(tables)
    if cluster is not None:
        table.insert(0, "cluster", cluster + 1)
    return table


def concatenate_tables(
    tables: list[pd.DataFrame], index: pd.Index, *, as_draws: bool
) -> pd.DataFrame:
    """Concatenate `tables` in the order of the data rows, and label them with `index`."""
    table = pd.concat(tables).sort_index(kind="stable")
    table.insert(0, "row", index.to_flat_index()[table.index])
    if not as_draws:
        return table.reset_index(drop=True)
    keys = [column for column in table.columns if isinstance(column, str)]
    draws = table.set_index(keys)
    return draws.set_axis(pd.RangeIndex(draws.shape[1], name="draw"), axis=1)


def compute_plug_in_draws(draws: Draws) -> Draws:
    """Replace every draw by the posterior mean weights, coefficients, SDs and covariance."""
    means = (
        draws.weights.mean(0),
        draws.coefficients.mean(0),
        (draws.precision**-0.5).mean(0) ** -2,
        np.linalg.inv(np.linalg.inv(draws.random_precision).mean(0)),
    )
    return Draws(*(np.broadcast_to(mean, x.shape) for mean, x in zip(means, draws, strict=True)))
