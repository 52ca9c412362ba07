"""Posterior summaries of each subject, from the stored labels and random effects."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float, Int

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference.run import Run, Snapshots
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior.labeled import DRAW_DIMS
from clustglmm_jax.posterior.relabeling import DrawSelection


@dataclass(frozen=True)
class SubjectDraws:
    """The snapshots that fall on identified draws.

    A subject with no observed outcome is not sampled: its posterior is its prior.
    """

    dataset: PreparedDataset
    run: Run
    selection: DrawSelection
    draws: Draws  # the identified ones

    def compute_probabilities(self) -> pd.DataFrame:
        layout, cluster_count = self.dataset.layout, self.selection.cluster_count
        clusters = self.get_labels(self.get_snapshot_indices(self.run.labels))
        probabilities = np.tile(self.draws.weights.mean((0, 1)), (len(layout.ids), 1))
        probabilities[layout.observed] = np.transpose(
            [(clusters == k).mean(0) for k in range(cluster_count)]
        )
        return build_probability_table(probabilities, layout.ids)

    def summarize_effects(self) -> pd.DataFrame:
        layout, design = self.dataset.layout, self.dataset.design
        mean = np.zeros((len(layout.ids), len(design.effect_names)))
        weighted_covariances = self.draws.weights[..., None, None] * np.linalg.inv(
            self.draws.random_precision
        )
        variance = np.diag(
            design.effect_map @ weighted_covariances.sum(2).mean((0, 1)) @ design.effect_map.T
        )
        sd = mean + np.sqrt(variance)
        effects = self._get_effect_draws(self.get_snapshot_indices(self.run.effects))
        mean[layout.observed], sd[layout.observed] = effects.mean(0), effects.std(0)
        index = pd.MultiIndex.from_product(
            [layout.ids, design.effect_names], names=[design.subject, "effect"]
        )
        return pd.DataFrame({"mean": mean.ravel(), "sd": sd.ravel()}, index)

    def build_kept_dataset(self) -> xr.Dataset:
        """Return the labels and effects in ``settings.keep``, for the sampled subjects."""
        keep, shape = self.run.settings.keep, self.selection.draws.shape
        all_indices, layout = np.nonzero(np.ones(shape)), self.dataset.layout
        arrays: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
        if "labels" in keep:
            arrays["labels"] = ("subject",), self.get_labels(all_indices).astype(int) + 1
        if "random_effects" in keep and self.dataset.design.effect_names:
            arrays["random_effects"] = ("subject", "effect"), self._get_effect_draws(all_indices)
        return xr.Dataset(
            {
                name: ((*DRAW_DIMS, *dims), values.reshape(*shape, *values.shape[1:]))
                for name, (dims, values) in arrays.items()
            },
            {"subject": build_subject_coordinate(layout.ids[layout.observed])} if arrays else {},
        )

    def has_snapshot(self, snapshots: Snapshots) -> Bool[np.ndarray, "chain draw"]:
        return (self.selection.draws + 1) % snapshots.stride == 0

    def get_snapshot_indices(self, snapshots: Snapshots) -> tuple[np.ndarray, ...]:
        """Return the (chain, draw) indices of the identified draws that have a snapshot."""
        indices = np.nonzero(self.has_snapshot(snapshots))
        if not len(indices[0]):
            raise ValueError(
                f"Subjects were stored at every {snapshots.stride}th draw, and none of those is "
                "identified. Select more draws, or fit with keep=('labels', 'random_effects')."
            )
        return indices

    def _select_snapshots(
        self, snapshots: Snapshots, indices: tuple[np.ndarray, ...]
    ) -> np.ndarray:
        chains, draws = self.selection.chains[indices[0]], self.selection.draws[indices]
        return snapshots.values[
            chains, draws // snapshots.stride, ..., : self.dataset.layout.subject_count
        ]

    def get_labels(self, indices: tuple[np.ndarray, ...]) -> Int[np.ndarray, "draw subject"]:
        """Return the sampled cluster labels at `indices`, counted from 0."""
        components = self.selection.components[indices]
        component_clusters = np.zeros((len(components), self.dataset.component_count), np.int8)
        np.put_along_axis(component_clusters, components, np.arange(components.shape[1]), axis=1)
        return np.take_along_axis(
            component_clusters, self._select_snapshots(self.run.labels, indices), axis=1
        )

    def _get_effect_draws(
        self, indices: tuple[np.ndarray, ...]
    ) -> Float[np.ndarray, "draw subject effect"]:
        return (
            self.dataset.design.effect_map @ self._select_snapshots(self.run.effects, indices)
        ).mT


def build_subject_coordinate(ids: pd.Index) -> pd.Index:
    """Return `ids` as an xarray coordinate."""
    return pd.Index(ids.to_numpy(), name="subject", tupleize_cols=False)


def build_probability_table(
    values: Float[np.ndarray, "row cluster"], index: pd.Index
) -> pd.DataFrame:
    return pd.DataFrame(values, index, pd.RangeIndex(1, values.shape[1] + 1, name="cluster"))


def build_assignment_table(probabilities: pd.DataFrame, is_observed: np.ndarray) -> pd.DataFrame:
    values = probabilities.to_numpy()
    columns = {"cluster": values.argmax(1) + 1, "certainty": values.max(1), "observed": is_observed}
    return pd.DataFrame(columns, probabilities.index)
