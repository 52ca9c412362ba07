"""A run with identified clusters: the state behind every method of a `Fit`."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

from clustglmm_jax._arrays import select_evenly_spaced_indices
from clustglmm_jax._validation import validate_choices, validate_integer
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.variables import list_variables
from clustglmm_jax.inference.run import Run
from clustglmm_jax.models.marginal import QuadratureRule
from clustglmm_jax.models.parameters import Draws
from clustglmm_jax.posterior import convergence, labeled, relabeling
from clustglmm_jax.posterior.diagnostics import compute_convergence_table
from clustglmm_jax.posterior.relabeling import DrawSelection, IdentificationOptions
from clustglmm_jax.posterior.subjects import SubjectDraws


@dataclass(frozen=True, eq=False)
class IdentifiedPosterior:
    """The raw `run` on a dataset, and the `selection` of its draws that `options` led to."""

    dataset: PreparedDataset
    run: Run
    selection: DrawSelection
    options: IdentificationOptions

    @classmethod
    def identify_clusters(
        cls, dataset: PreparedDataset, run: Run, options: IdentificationOptions | None = None
    ) -> Self:
        """Identify the clusters of a run. Those of a NumPyro run are ordered by usual label."""
        options = options or IdentificationOptions()
        raw_draws, is_filled = run.draws, np.asarray(run.records.sizes > 0)
        if not dataset.sparse and options.clusters in (None, dataset.component_count):
            is_filled = np.ones_like(is_filled)  # a fixed cluster count includes empty clusters
        if _has_fixed_labels(dataset, run, options):
            features = np.indices(is_filled.shape, float)[2, ..., None]
        elif options.columns is None:
            features = relabeling.compute_default_features(
                raw_draws, dataset.layout.data.structure.cluster_coefficient_count
            )
        else:
            features = _select_named_features(dataset, raw_draws, options.columns)
        log_density = np.where(run.is_finite, run.records.approximate_log_likelihood, np.nan)
        is_considered = np.zeros(log_density.shape, bool)
        is_considered[options.get_draw_indices(*log_density.shape)] = True
        selection = relabeling.identify_draws(
            features, raw_draws.weights, is_filled, log_density, is_considered, options.clusters
        )
        if run.settings.sampler == "numpyro":
            selection = selection.reorder_clusters(
                np.argsort(np.median(selection.components, (0, 1)))
            )
        return cls(dataset, run, selection, options)

    def reidentify_clusters(self, options: IdentificationOptions) -> "IdentifiedPosterior":
        """Identify with new `options`. A NumPyro run keeps the numbering of its sites."""
        new = IdentifiedPosterior.identify_clusters(self.dataset, self.run, options)
        if all(_has_fixed_labels(self.dataset, self.run, x) for x in (self.options, options)):
            return new.reorder_clusters(self.selection.components[0, 0])
        return new.match_cluster_order(self) if self.run.settings.sampler == "numpyro" else new

    def reorder_clusters(self, order: np.ndarray) -> Self:
        return replace(self, selection=self.selection.reorder_clusters(order))

    def identify_extended_run(self, run: Run) -> "IdentifiedPosterior":
        """Identify a longer `run` with the same options, and keep a user-defined numbering."""
        new = IdentifiedPosterior.identify_clusters(self.dataset, run, self.options)
        is_ordered_by_weight = (np.diff(self.draws.weights.mean((0, 1))) <= 0).all()
        return new if is_ordered_by_weight else new.match_cluster_order(self)

    def match_cluster_order(self, reference: "IdentifiedPosterior") -> Self:
        """Match the clusters to those of `reference` by their members, if the counts are equal."""
        if self.selection.cluster_count != reference.selection.cluster_count:
            return self
        overlap = reference.probabilities.to_numpy().T @ self.probabilities.to_numpy()
        return self.reorder_clusters(linear_sum_assignment(overlap, maximize=True)[1])

    @property
    def considered_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """An index of the raw draws of the selected chains, after burn-in and thinning."""
        return self.options.get_draw_indices(self.run.settings.chains, self.run.draw_count)

    def raise_if_coupled(self, operation: str) -> None:
        """Raise if a larger model changed the fitted data's likelihood, which `operation` needs."""
        if self.run.settings.coupled:
            raise ValueError(
                f"{operation} of the fitted data would ignore the offsets, logits and factor of "
                "the larger model that these draws came from. Compute it in that model."
            )

    def raise_if_linked(
        self, call: str, outcomes: Iterable[str] | None = None, *, uses_weights: bool = True
    ) -> None:
        """Raise if `call` needs a larger model's logits, or its offsets of `outcomes`.

        By default, the call reads every outcome.
        """
        names = self.dataset.design.names if outcomes is None else outcomes
        links = ["logits"] * uses_weights + [f"offsets[{name!r}]" for name in names]
        if ignored_links := [link for link in links if link in self.run.info.required_links]:
            raise ValueError(
                f"{call} would ignore the {' and '.join(ignored_links)} of the larger model "
                "that these draws came from. Compute it in that model, or call it on "
                "fit.without_links(), which has offsets of zero and the subjects' mean weights."
            )

    def without_links(self) -> Self:
        return replace(self, run=self.run._replace(info=self.run.info._replace(required_links=())))

    @cached_property
    def draws(self) -> Draws:
        return self.selection.select_parameters(self.run.draws)

    def subsample_draws(self, max_count: int) -> Draws:
        """Return at most `max_count` evenly spaced identified draws, on one axis."""
        flat, max_count = self.draws.merge_chains(), validate_integer("draws", max_count, 1)
        return flat.select_draws(select_evenly_spaced_indices(len(flat.weights), max_count))

    @cached_property
    def parameters(self) -> xr.Dataset:
        parameters = labeled.build_parameter_dataset(self.dataset.design, self.draws)
        return parameters.assign_coords(chain=self.selection.chains)

    @cached_property
    def raw(self) -> xr.Dataset:
        return labeled.build_raw_dataset(
            self.dataset.design, self.dataset.layout.data.structure, self.run
        )

    @cached_property
    def subjects(self) -> SubjectDraws:
        return SubjectDraws(self.dataset, self.run, self.selection, self.draws)

    @cached_property
    def probabilities(self) -> pd.DataFrame:
        return self.subjects.compute_probabilities()

    @property
    def has_labels(self) -> bool:
        """Whether subjects' labels were stored for any identified draw."""
        return bool(self.subjects.has_snapshot(self.run.labels).any())

    @cached_property
    def partition(self) -> convergence.Partition:
        cluster_count = self.selection.cluster_count
        if not self.has_labels:
            sizes = self.selection.select_components(self.run.records.sizes).mean((0, 1))
            return convergence.Partition(sizes.round().astype(int), np.nan)
        probabilities = self.probabilities.to_numpy()[self.dataset.layout.observed]
        sizes, entropy = np.bincount(probabilities.argmax(1), minlength=cluster_count), 1.0
        if cluster_count > 1:
            entropy -= entr(probabilities).sum(1).mean() / np.log(cluster_count)
        return convergence.Partition(sizes, entropy)

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        scalars = labeled.select_distinct_scalars(self.dataset.design, self.parameters)
        return compute_convergence_table(
            scalars.drop_vars(["weights"] * (self.selection.cluster_count == 1))
        )

    @cached_property
    def convergence_report(self) -> convergence.ConvergenceReport:
        result = convergence.assess_convergence(
            self.run,
            self.selection,
            self.diagnostics,
            self.partition,
            is_sparse=self.dataset.sparse,
        )
        return result._replace(problems=(*self.run.info.problems, *result.problems))

    @cached_property
    def rule(self) -> QuadratureRule:
        """The quadrature rule for the fitted data."""
        return self.dataset.layout.quadrature.choose_rule(self.draws.merge_chains())


def _has_fixed_labels(dataset: PreparedDataset, run: Run, options: IdentificationOptions) -> bool:
    """Whether each component is one cluster in every draw, with no k-means."""
    has_all_components = options.clusters in (None, dataset.component_count)
    return run.info.has_fixed_labels and has_all_components and options.columns is None


def _select_named_features(
    dataset: PreparedDataset, raw: Draws, columns: Sequence[str]
) -> np.ndarray:
    """Stack the variables, such as ``beta_y``, or their entries, such as ``beta_y[age]``."""
    with np.errstate(all="ignore"):
        parameters = labeled.build_parameter_dataset(dataset.design, raw)
    features_by_name = {}
    for variable in (v for v in list_variables(dataset.design) if v.has_cluster_axis):
        values = parameters[variable.name].to_numpy().reshape(*raw.weights.shape, -1)
        features_by_name[variable.name] = values
        for k, labels in enumerate(itertools.product(*variable.coords.values())):
            if labels:
                label = labeled.format_scalar_label(variable.name, labels)
                features_by_name[label] = values[..., [k]]
    requested = validate_choices("columns", columns, features_by_name)
    if not requested:
        raise ValueError(f"columns is empty. Choose from {list(features_by_name)}.")
    return np.concatenate([features_by_name[name] for name in requested], axis=-1)
