"""Resolve a model with an unspecified number of clusters to a fully explicit one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference.mode_search import Labels
from clustglmm_jax.inference.runner import Runner
from clustglmm_jax.mixture.selection.choice import ModelChoice, choose_models
from clustglmm_jax.mixture.selection.extensions import OutcomeExtension, list_possible_extensions

if TYPE_CHECKING:
    from clustglmm_jax.mixture.model import Model


class ChosenModel(NamedTuple):
    """An explicit model, and how it was chosen unless the user specified it."""

    model: "Model"
    choice: ModelChoice | None = None
    labels: Labels | None = None  # the best partition of the subjects with an observed outcome


@dataclass(frozen=True)
class SelectionPlan:
    """The user's model with every extension that its data allow."""

    model: "Model"
    extensions: list[OutcomeExtension]
    dataset: PreparedDataset  # with all `extensions`, and unused components

    @classmethod
    def create(cls, model: "Model", base_dataset: PreparedDataset) -> Self:
        """Create the plan from `base_dataset`, which has defaults for unspecified options."""
        extensions = list_possible_extensions(base_dataset, model.outcomes)
        # A cluster-specific σ would partition a continuum of variances, so the search shares it
        # unless the user asked otherwise or nothing else differs by cluster.
        has_cluster_terms = any(
            regression.is_cluster_specific.any() or regression.cutpoint_count
            for regression in base_dataset.design.regressions
        )
        extended = _extend_model(
            model, extensions, not has_cluster_terms, max_clusters=base_dataset.component_count
        )
        dataset = extended.prepare_dataset(base_dataset.frame)
        return cls(model, extensions, replace(dataset, sparse=False))


def run_plans(runner: Runner, plans: Sequence[SelectionPlan]) -> list[ChosenModel]:
    """Choose with `runner`, whose targets are those of the `plans` under any padding."""
    model = plans[0].model
    choices = choose_models(
        runner,
        [plan.dataset for plan in plans],
        [plan.extensions for plan in plans],
        may_vary_sigma=model.varying is None,
    )
    return [
        ChosenModel(
            _extend_model(
                model, choice.extensions, choice.has_varying_sigma, clusters=choice.cluster_count
            ),
            choice,
            labels,
        )
        for choice, labels in choices
    ]


def _extend_model(
    model: "Model",
    extensions: Sequence[OutcomeExtension],
    has_varying_sigma: bool,
    **cluster_options: int,
) -> "Model":
    outcomes = {
        name: extension.apply(outcome)
        for (name, outcome), extension in zip(model.outcomes.items(), extensions, strict=True)
    }
    chosen_varying = ("sigma", "cutpoints") if has_varying_sigma else ("cutpoints",)
    varying = chosen_varying if model.varying is None else model.varying
    return model._replace(outcomes=outcomes, varying=varying, **cluster_options)
