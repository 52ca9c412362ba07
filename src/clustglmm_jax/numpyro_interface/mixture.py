"""`Mixture`, the result of `Model.to_numpyro`."""

import warnings
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
from jaxtyping import Array, ArrayLike, Float

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax.inference import sites
from clustglmm_jax.inference.gibbs import StepInfo
from clustglmm_jax.inference.run import Run, RunInfo, Snapshots
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.marginal_mixture import compute_label_log_joint, draw_subjects
from clustglmm_jax.models.mixture import compute_subjects_log_density
from clustglmm_jax.models.parameters import Parameters, constrain, select_components
from clustglmm_jax.models.state import State, build_subject_vectors
from clustglmm_jax.numpyro_interface import marginal_form, problems
from clustglmm_jax.numpyro_interface.checks import HandlerCheck, check_factor, raise_if_dependent
from clustglmm_jax.numpyro_interface.gibbs_form import GibbsSites, GibbsUpdater, get_start_site
from clustglmm_jax.numpyro_interface.links import Factor, ModelCoupling, SubjectVariables
from clustglmm_jax.numpyro_interface.starts import find_modes, list_starts
from clustglmm_jax.posterior.identified import IdentifiedPosterior


class PilotFit(Protocol):
    """The subset of the public `Fit` used here, whose package imports this one."""

    @property
    def identified(self) -> IdentifiedPosterior: ...

    def relabel(self, order: Sequence[int]) -> Self: ...

    def with_posterior(self, identified: IdentifiedPosterior) -> Self: ...


class MixtureCall(NamedTuple):
    """One call of `Mixture.sample` in a run of the user's model."""

    mixture: "Mixture"
    data: Data
    values: GibbsSites


mixture_calls: ContextVar[list[MixtureCall]] = ContextVar("uses")


class _Draw(NamedTuple):
    """The deterministic sites that `to_fit` reads, standardized. Field names determine them."""

    parameters: Parameters
    labels: AnyArray
    effects: AnyArray
    links: AnyArray  # whether the model has logits, a factor, and offsets of each outcome
    label_scores: AnyArray  # see `ModelCoupling.score_labels`
    dependent_subject: AnyArray  # the first whose factor depends on others, or -1
    quadrature_error: AnyArray


class Mixture:
    """A mixture and its data, prepared for use in a NumPyro model.

    Call `sample` in a model for `hmc_gibbs`, or `marginal` in one for NUTS or SVI; then `to_fit` on
    the draws. Both take the same three links with the rest of the model:

    offsets
        For some outcomes, a value for each row of the data, added to the linear predictor.
    logits
        Subjects by clusters: each subject's log odds of belonging to each, replacing the weights.
    factor
        A function from `SubjectVariables` to the log-likelihood of each subject's other data. Each
        value may depend on that subject alone, and on any of your sites.

    Attributes
    ----------
    ids
        The subjects that have an observed outcome, in the order of all arrays by subject.
    pilot
        The short fit of the mixture alone, from whose chains all chains begin. Label 0 is its
        cluster 1, unless logits of -inf call for another order.
    """

    def __init__(self, name: str, pilot: PilotFit) -> None:
        identified = pilot.identified
        dataset, chain = identified.dataset, identified.run.chains[identified.selection.chains[0]]
        self.name, self.pilot, self._modes = name, pilot, find_modes(identified)
        components, self.starts = list_starts(self._modes)
        self.coupling = ModelCoupling(dataset, components)
        self.ids: pd.Index = self.coupling.ids
        self.updater = GibbsUpdater(dataset, chain, self.starts)
        self._integrated = marginal_form.MarginalForm(self._modes)
        self._probabilities = identified.probabilities.to_numpy()[dataset.layout.observed]

    def __repr__(self) -> str:
        return f"Mixture({self.name!r}, {len(self.ids)} subjects)"

    def relabel(self, order: Sequence[int]) -> "Mixture":
        """Return a mixture whose label 0 starts as the pilot's cluster ``order[0]``, and so on."""
        return Mixture(self.name, self.pilot.relabel(order))

    def sample(
        self,
        *,
        offsets: Mapping[str, ArrayLike] | None = None,
        logits: ArrayLike | None = None,
        factor: Factor | None = None,
    ) -> SubjectVariables:
        """Add the mixture with its labels and random effects, as sites for `hmc_gibbs` to update.

        The result is for deterministic sites. A likelihood that depends on it must go in `factor`.
        """
        with HandlerCheck(self.name):
            coupling = self.coupling.match_known_labels(logits, self._probabilities)
            data = coupling.build_data(offsets, logits, factor)
            values = self.updater.declare_sites(self.name, data)
        if (calls := mixture_calls.get(None)) is None:
            raise ValueError(
                f"A model that calls sample() of {self.name!r} must go through hmc_gibbs(model), "
                "whose .model is the one for Predictive. For plain NUTS or SVI, call marginal()."
            )
        calls.append(MixtureCall(self, data, values))
        state, _ = self.updater.restore_state(data, values)
        is_dependent = check_factor(self.name, self.ids, data, state)
        vectors = build_subject_vectors(data, state)
        density = compute_subjects_log_density(data._replace(factor=None), state)
        density += 0 if data.factor is None else data.factor(state.labels, vectors).sum()
        numpyro.factor(f"{self.name}.density", density)
        self._record_draw(coupling, data, offsets, state, is_dependent, jnp.zeros(()))
        return coupling.build_subjects(state.labels, vectors)

    def marginal(
        self,
        *,
        offsets: Mapping[str, ArrayLike] | None = None,
        logits: ArrayLike | None = None,
        factor: Factor | None = None,
        nodes: int | None = None,
    ) -> Float[Array, "subject cluster"]:
        """Add the mixture with its labels and random effects integrated out. It needs `clusters=K`.

        Parameters
        ----------
        nodes
            Quadrature nodes for each random effect of a non-Gaussian outcome, and for each that
            `factor` reads. By default as in `Fit.classify`; if `factor` reads effects, up to 32
            for each and 256 in all.

        Returns
        -------
        Array
            Each subject's probability of each cluster.
        """
        dataset = self.coupling.dataset
        if dataset.sparse:
            raise ValueError("The marginal form needs a model with clusters=K, not max_clusters=.")
        with HandlerCheck(self.name):
            parameters = self._integrated.sample_parameters(self.name)
        coupling = replace(self.coupling, components=np.arange(dataset.component_count))
        subject_count = len(self.ids)
        coupling = coupling.match_known_labels(logits, self._probabilities)
        data = coupling.build_data(offsets, logits, factor)
        is_dependent = check_factor(self.name, self.ids, data, self.updater.chain.state)
        if factor is not None:
            structure = replace(data.structure, factor_effects=coupling.find_factor_effects(factor))
            data = marginal_form.hoist_factor_inputs(data._replace(structure=structure))
        rule, reference = self._integrated.choose_rules(data, nodes)
        terms = compute_label_log_joint(data, parameters, rule, int(rule.node_count))
        totals = jax.nn.logsumexp(terms[:, :subject_count], 0) + dataset.layout.constants
        numpyro.factor(f"{self.name}.density", totals.sum())
        labels, effects, error = draw_subjects(data, parameters, terms, rule, reference)
        state = State(parameters, labels, effects, self.updater.chain.state.evaluation)
        self._record_draw(coupling, data, offsets, state, is_dependent, error)
        return jax.nn.softmax(terms[coupling.components, :subject_count], 0).T

    def to_fit(self, samples: Mapping[str, Any]) -> PilotFit:
        """Identify the draws of either form, and assess their convergence.

        Parameters
        ----------
        samples
            From ``mcmc.get_samples(group_by_chain=True)``. Draws without a chain axis, such as a
            guide's, count as one chain.

        Returns
        -------
        Fit
            With `clusters=K` and `logits` or a `factor`, it has all draws, and its cluster k is
            label k − 1. Otherwise it is identified as any fit is, and ordered by the modal label.
        """
        identified = self.pilot.identified
        link_names = np.array(_list_link_names(identified.dataset.design.names))
        label_count = 0 if identified.dataset.sparse else identified.selection.cluster_count
        scores, scalar = np.zeros((label_count, label_count)), np.ones(())
        template = _Draw(*self.updater.chain.state[:3], link_names, scores, scalar, scalar)
        try:
            draws = sites.unflatten_sites(
                f"{self.name}.draw", template, jax.device_get(dict(samples))
            )
        except KeyError as error:
            raise ValueError(
                f"samples lacks the site {error}. Pass all sites, the deterministic ones too, of a "
                f"model that uses {self.name!r}."
            ) from None
        shape = np.atleast_2d(draws.quadrature_error).shape
        draws = jax.tree.map(
            lambda x, expected: (
                x.reshape(*shape, *expected.shape) if x.size else np.zeros(shape + expected.shape)
            ),
            draws,
            template,
        )
        indices = draws.dependent_subject
        raise_if_dependent(self.name, self.ids[indices[indices >= 0]])

        labels, dataset = draws.labels.astype(np.int8), identified.dataset
        sizes = np.stack(
            [(labels[..., : len(self.ids)] == k).sum(2) for k in range(dataset.component_count)], 2
        )
        nan_records = jax.tree.map(
            lambda x: np.full(shape + x.shape[2:], np.nan), identified.run.records
        )
        records: StepInfo = nan_records._replace(
            parameters=draws.parameters, sizes=sizes, approximate_log_likelihood=np.zeros(shape)
        )
        used_links = link_names[draws.links.any((0, 1))].tolist()
        has_label_links = "logits" in used_links or "factor" in used_links
        settings = identified.run.settings._replace(
            chains=shape[0], sampler="numpyro", coupled=bool(used_links)
        )
        starts = np.unique(samples.get(get_start_site(self.name), []))
        info = RunInfo(
            required_links=[link for link in used_links if link != "factor"],
            has_fixed_labels=has_label_links and not dataset.sparse,
            problems=[
                *problems.report_missed_modes(
                    self._modes, labels, {self.starts[k].mode for k in starts}
                ),
                *problems.report_better_order(identified, labels, draws.label_scores),
                *problems.report_quadrature_error(draws.quadrature_error),
            ],
        )
        run = Run(settings, (), records, Snapshots(labels, 1), Snapshots(draws.effects, 1), info)
        result = IdentifiedPosterior.identify_clusters(dataset, run)
        selection = result.selection
        if has_label_links and (selection.components != range(selection.cluster_count)).any():
            warnings.warn(
                "Cluster k is not label k - 1 in every draw, so sites of yours that are indexed by "
                f"label do not describe the clusters. Use clusters={selection.cluster_count}.",
                stacklevel=2,
            )
        return self.pilot.with_posterior(result)

    def _record_draw(
        self,
        coupling: ModelCoupling,
        data: Data,
        offsets: Mapping[str, ArrayLike] | None,
        state: State,
        is_dependent: Array,
        quadrature_error: Array,
    ) -> None:
        """Record a draw as deterministic sites, with the components in the user's order."""
        parameters = state.parameters._replace(
            coefficients=constrain(data.structure, state.parameters.coefficients)
        )
        if data.log_odds is not None:
            weights = jnp.exp(data.log_odds[:, : len(self.ids)]).mean(1)
            parameters = parameters._replace(log_weights=jnp.log(weights))
        has_offsets = [name in (offsets or {}) for name in coupling.dataset.design.names]
        has_links = [data.log_odds is not None, data.factor is not None, *has_offsets]
        draw = _Draw(
            select_components(parameters, coupling.components),
            jnp.argsort(coupling.components).astype(jnp.int8)[state.labels],
            state.effects,
            jnp.array(has_links, jnp.int8),  # NumPyro cannot summarize a boolean site
            coupling.score_labels(data, build_subject_vectors(data, state), self._probabilities),
            jnp.where(is_dependent.any(), is_dependent.argmax(), -1),
            quadrature_error,
        )
        for name, value in sites.flatten_sites(f"{self.name}.draw", draw).items():
            numpyro.deterministic(name, value)


def _list_link_names(outcome_names: list[str]) -> list[str]:
    return ["logits", "factor", *(f"offsets[{name!r}]" for name in outcome_names)]
