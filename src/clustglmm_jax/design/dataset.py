"""A data set together with all that defines its posterior."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import SubjectIndex, index_subjects
from clustglmm_jax.design.layout import Layout, Padding, build_layout
from clustglmm_jax.design.priors import Priors
from clustglmm_jax.design.regression import Regression
from clustglmm_jax.inference.target import Target
from clustglmm_jax.models.parameters import PriorArrays


class ObservedRows(NamedTuple):
    frame: pd.DataFrame
    values: Float[np.ndarray, " row"]
    subject_codes: Int[np.ndarray, " row"]  # indices into `Layout.ids`


@dataclass(frozen=True, eq=False)
class PreparedDataset:
    frame: pd.DataFrame
    design: Design
    priors: Priors
    component_count: int
    sparse: bool
    padding: Padding | None = None  # by default the cheapest

    def check_identifiable(self) -> None:
        """Raise ValueError if the model has no parameters, or its clusters cannot be identified."""
        structure, subject_count = self.layout.data.structure, self.layout.subject_count
        varying = structure.varying
        has_varying_variance = "sigma" in varying or (varying and structure.effect_count)
        if not (structure.size or structure.has_sigma.any()):
            raise ValueError("This model has no parameters. Give an outcome a formula but '0'.")
        if self.component_count > 1 and not (
            structure.cluster_coefficient_count or has_varying_variance
        ):
            raise ValueError(
                "Nothing in this model differs by cluster. Give an outcome a cluster= formula, "
                "add to varying=, or use clusters=1."
            )
        if not self.sparse and subject_count < self.component_count:
            raise ValueError(
                f"clusters={self.component_count}, but {self.design.subject!r} has only "
                f"{subject_count} subjects with an observed outcome. Check subject=, or lower "
                "clusters=."
            )

    def select_observed_rows(self, regression: Regression) -> ObservedRows:
        """Return the rows in which the outcome of `regression` is not missing."""
        values = regression.read_response(self.frame)
        mask = ~np.isnan(values)
        return ObservedRows(self.frame[mask], values[mask], self.subjects.codes[mask])

    @cached_property
    def subjects(self) -> SubjectIndex:
        return index_subjects(self.frame, self.design.subject)

    @cached_property
    def layout(self) -> Layout:
        return build_layout(self.design, self.frame, self.component_count, padding=self.padding)

    @property
    def target(self) -> Target:
        return Target(self.layout.data, self.hyper, self.sparse)

    @cached_property
    def hyper(self) -> PriorArrays:
        return self.design.build_hyperparameters(self.priors, sparse=self.sparse)
