"""The result of fitting a mixture."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from clustglmm_jax._jax.devices import Device
from clustglmm_jax._progress import show_progress
from clustglmm_jax._threads import limit_blas_threads
from clustglmm_jax._validation import (
    check_memory,
    compute_deadline,
    validate_choice,
    validate_choices,
    validate_integer,
)
from clustglmm_jax.analysis.outliers import report_outliers
from clustglmm_jax.analysis.overdispersion import report_overdispersion
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import convert_to_pandas
from clustglmm_jax.design.variables import list_variables
from clustglmm_jax.exceptions import ConvergenceWarning, Interrupted
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.gibbs import NUTS_STATISTICS
from clustglmm_jax.inference.mcmc import SamplingInterrupted
from clustglmm_jax.inference.run import Run, check_run_size
from clustglmm_jax.inference.runner import create_executor
from clustglmm_jax.io import mixture_file
from clustglmm_jax.mixture import sampling
from clustglmm_jax.mixture.analyses import AnalysisMixin
from clustglmm_jax.mixture.selection.choice import ModelChoice
from clustglmm_jax.mixture.selection.report import (
    describe_choice,
    list_choice_cautions,
    list_choice_problems,
)
from clustglmm_jax.posterior import (
    classification,
    diagnostics,
    inference_data,
    labeled,
    likelihood,
    prediction,
    report,
)
from clustglmm_jax.posterior.classification import Classification
from clustglmm_jax.posterior.flags import flag_table
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from clustglmm_jax.posterior.imputation import impute_missing_outcomes
from clustglmm_jax.posterior.labeled import DRAW_DIMS
from clustglmm_jax.posterior.prediction import PredictionSummarizer, Predictor
from clustglmm_jax.posterior.relabeling import IdentificationOptions
from clustglmm_jax.posterior.rows import OutcomeRows
from clustglmm_jax.posterior.subjects import build_assignment_table, build_subject_coordinate

if TYPE_CHECKING:
    from clustglmm_jax.mixture.model import Model

Interval = Literal["equal-tailed", "hdi"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(AnalysisMixin):
    """A fitted mixture, from `Model.fit` or `load`. It never changes.

    Everything is on the data's scale. Clusters are identified within and across chains, and
    numbered from 1 by decreasing weight.
    """

    model: "Model"
    identified: IdentifiedPosterior
    _model_choice: ModelChoice | None = None

    def __repr__(self) -> str:
        identified, choice = self.identified, self._model_choice
        notes = describe_choice(choice, identified.dataset) if choice else []
        return report.describe_fit(
            identified,
            self.assignments,
            self.n_clusters_posterior,
            notes,
            self.problems,
            self.cautions,
        )

    @property
    def data(self) -> pd.DataFrame:
        """A copy of the fitted data."""
        return self.identified.dataset.frame.copy()

    @property
    def design(self) -> Design:
        """The levels, knots and scales that were learned from the fitted data."""
        return self.identified.dataset.design

    # ---- Clusters

    @property
    def n_clusters(self) -> int:
        """The number that was given or chosen, or else the modal number of filled components."""
        return self.identified.selection.cluster_count

    @property
    def n_clusters_posterior(self) -> pd.Series:
        """The probability of each number of filled components, in the raw draws."""
        sizes = self.identified.run.records.sizes[self.identified.considered_indices]
        counts = pd.Series((sizes > 0).sum(2).ravel(), name="clusters")
        return counts.value_counts(normalize=True).sort_index().rename("probability")

    @property
    def selection(self) -> pd.DataFrame:
        """The best partition that the fit found into each number of clusters.

        If the model gave `clusters` or `max_clusters`, the only row is this fit's.

        Returns
        -------
        DataFrame
            By number of `clusters`:

            - `criterion`: minus the log evidence, plus the entropy of the labels unless the
              evidence peaks there with well resolved clusters; less its minimum
            - `log_evidence`: relative to one cluster
            - `entropy`, `smallest_size`: as in `quality`
            - `bimodality`: the log-likelihood by which the two least distinct clusters are two
              groups, and not one skewed, flat or long-tailed group
            - `eligible`: the clusters are bimodal, and each has at least three subjects
            - `converged`: `Fit.converged` in the chosen row; elsewhere, whether two independent
              searches reached the same evidence
            - `chosen`: the fewest eligible clusters within 2 of the lowest eligible criterion
        """
        if self._model_choice is None:
            partition = self.identified.partition
            row = {
                "criterion": np.nan,
                "entropy": partition.entropy,
                "smallest_size": partition.sizes.min(),
            }
            index = pd.Index([self.n_clusters], name="clusters")
            return pd.DataFrame(row | {"converged": self.converged, "chosen": True}, index)
        table = self._model_choice.table
        return table.assign(converged=table["converged"].mask(table["chosen"], self.converged))

    @property
    @flag_table
    def probabilities(self) -> pd.DataFrame:
        """How often each subject was sampled in each cluster. `classify` integrates instead."""
        return self.identified.probabilities.copy()

    @property
    @flag_table
    def assignments(self) -> pd.DataFrame:
        """Each subject's most probable `cluster`, its `certainty`, and whether it was `observed`.

        The probabilities of a subject with no observed outcome are just the weights.
        """
        is_observed = self.identified.dataset.layout.observed
        return build_assignment_table(self.identified.probabilities, is_observed)

    @flag_table
    def random_effects(self) -> pd.DataFrame:
        """The posterior mean and SD of each subject's deviations from its cluster."""
        return self.identified.subjects.summarize_effects()

    # ---- Parameters

    @property
    def posterior(self) -> xr.Dataset:
        """The identified draws, with those of subjects that ``keep=`` asked for."""
        return _create_read_only_view(self._posterior)

    @property
    def raw(self) -> xr.Dataset:
        """All draws of all components, with `occupancy`, `n_filled`, `e0`, `Q` and `acceptance`."""
        return _create_read_only_view(self.identified.raw)

    @property
    def idata(self) -> Any:
        """The identified draws as the installed ArviZ takes them."""
        return diagnostics.to_idata(self._build_posterior_groups())

    def to_inference_data(
        self,
        log_likelihood: bool = True,
        posterior_predictive: bool = True,
        *,
        thin: int = 1,
        seed: int = 0,
    ) -> Any:
        """Return `idata` with the groups for ``az.loo``, ``az.compare`` and predictive plots.

        ``observed_data`` has each outcome over ``<outcome>_row``, the positions of the rows where
        it is observed. Categories are numbered from 0.

        Parameters
        ----------
        log_likelihood
            Add log p(y_i) of each subject with an observed outcome, under the identified draws.
        posterior_predictive
            Add a replicate of the data for each draw, with new clusters and random effects.
        thin, seed
            Keep every `thin`-th draw in all groups; and the seed of the replicates.
        """
        identified, thin = self.identified, validate_integer("thin", thin, 1)
        rng = np.random.default_rng(validate_integer("seed", seed, 0))
        validate_choice("log_likelihood", log_likelihood, (True, False))
        validate_choice("posterior_predictive", posterior_predictive, (True, False))
        if log_likelihood or posterior_predictive:
            identified.raise_if_coupled("The likelihood or a replicate")
        groups = {name: x.thin(draw=thin) for name, x in self._build_posterior_groups().items()}
        groups["observed_data"] = observed = inference_data.build_observed_data(identified)
        if posterior_predictive:
            groups["posterior_predictive"] = inference_data.build_posterior_predictive(
                rng, identified, observed, thin
            )
        if log_likelihood:
            groups["log_likelihood"] = inference_data.build_log_likelihood(identified, thin)
        return diagnostics.to_idata(groups)

    def _build_posterior_groups(self) -> dict[str, xr.Dataset]:
        posterior, raw = self._posterior.copy(deep=True), self.identified.raw
        statistics = {
            name: (raw[name].dims, self.identified.selection.select_draws(raw[name].to_numpy()))
            for name in ("e0", "acceptance", *NUTS_STATISTICS)
            if name in raw
        }
        coords = {**{dim: posterior[dim] for dim in DRAW_DIMS}, "move": raw["move"]}
        return {"posterior": posterior, "sample_stats": xr.Dataset(statistics, coords)}

    @flag_table
    def summary(
        self,
        *,
        outcome: str | Iterable[str] | None = None,
        cluster: int | Iterable[int] | None = None,
        kind: str | Iterable[str] | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Each parameter's mean, SD, equal-tailed interval, effective sample sizes and R-hat.

        Parameters
        ----------
        outcome, cluster
            Keep only these. Parameters that all clusters share stay in.
        kind
            ``"weights"``, ``"beta"``, ``"fixed"``, ``"sigma"``, ``"dispersion"``, ``"nu"``,
            ``"cutpoints"``, ``"random_sd"``, ``"random_corr"`` or ``"random_cov"``. By default all
            but the last.
        """
        kinds = dict.fromkeys(variable.kind for variable in list_variables(self.design))
        clusters = range(1, self.n_clusters + 1)
        scalars = labeled.select_distinct_scalars(
            self.design,
            self.identified.parameters,
            kinds=_validate_filter("kind", kind, kinds, kinds.keys() - {"random_cov"}),
            outcomes=_validate_filter("outcome", outcome, self.design.names),
            clusters=_validate_filter("cluster", cluster, clusters),
        )
        return diagnostics.summarize_posterior(scalars, level=level)

    # ---- Convergence

    @property
    def converged(self) -> bool:
        """Whether the chains agree, with R-hat < 1.01 and bulk ESS ≥ 400 for every parameter."""
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        """Why the fit has not converged, and what to do."""
        choice_problems = list_choice_problems(self._model_choice) if self._model_choice else []
        return (*choice_problems, *self.identified.convergence_report.problems)

    @cached_property
    def cautions(self) -> tuple[str, ...]:
        """Signs that the model does not suit the data: its clusters, families or single values."""
        identified, choice = self.identified, self._model_choice
        empty_clusters = report.report_empty_clusters(identified)
        cautions = [
            *report_outliers(identified),
            *(empty_clusters or report.report_small_clusters(identified)),
            *report.report_full_occupancy(identified),
            *report_overdispersion(identified),
        ]
        has_chain_labels = identified.run.chains and identified.has_labels
        if choice:
            cautions += list_choice_cautions(choice, identified.dataset)
        # An empty cluster's parameters are prior draws, so their separation means nothing.
        elif self.n_clusters > 1 and has_chain_labels and not empty_clusters:
            cautions += self._separation.list_cautions()
        return tuple(cautions)

    @property
    def diagnostics(self) -> pd.DataFrame:
        """The bulk ESS and R-hat of every parameter that is not constant."""
        return self.identified.diagnostics.copy()

    @property
    def chains(self) -> pd.DataFrame:
        """Each chain's modal number of clusters, fractions of draws kept, and status."""
        return pd.DataFrame(self.identified.selection.reports).set_index("chain")

    @property
    def acceptance(self) -> pd.DataFrame:
        """The acceptance rate of each Metropolis-Hastings move in each chain."""
        return self.identified.raw["acceptance"].mean("draw").to_pandas()  # type: ignore[return-value]

    @property
    def thin(self) -> int:
        """The sweeps between draws. A run that lengthens itself raises this as it goes."""
        return self.identified.run.settings.thin

    # ---- Other fits from this one

    def with_clusters(self, clusters: int, **options: Any) -> "Fit":
        """Fit the same data and within-cluster model with this many clusters.

        `options` are those of `Model.fit`. The chains, warm-up, seed and `keep` are by default
        those of this fit.
        """
        self.identified.raise_if_coupled("A new fit")
        settings = self.identified.run.settings
        inherited = {name: getattr(settings, name) for name in ("chains", "warmup", "seed", "keep")}
        model = self.model._replace(
            clusters=validate_integer("clusters", clusters, 1), max_clusters=None
        )
        return model.fit(self.identified.dataset.frame, **inherited | options)

    def resume(
        self,
        draws: int,
        *,
        devices: Sequence[Device] | None = None,
        max_seconds: float | None = None,
        progress: bool = True,
    ) -> "Fit":
        """Add `draws` draws to each chain: the same that one long run would have given.

        Earlier `identify` and `relabel` calls still apply. See `Model.fit` for the options.
        """
        deadline = compute_deadline(max_seconds)
        dataset, run = self.identified.dataset, self.identified.run
        if not run.chains:
            raise ValueError("These draws came from your own NumPyro run. Continue that instead.")
        draw_count = run.draw_count + validate_integer("draws", draws, 1)
        check_run_size(dataset.layout.data, run.settings, draw_count)

        def create_fit(extended_run: Run) -> Fit:
            return replace(self, identified=self.identified.identify_extended_run(extended_run))

        with limit_blas_threads():
            with (
                keep_draws_on_interrupt(create_fit),
                show_progress(progress) as bar,
                RunControl(bar, deadline=deadline) as control,
            ):
                local_devices = self.model._select_devices(devices, [dataset.frame])
                executor = create_executor(
                    dataset.target, run.settings.chains, local_devices, control
                )
                runs = sampling.extend_to_draw_counts(executor, {None: (run, draw_count)})
                fit = create_fit(runs[None])
            return emit_fit_warnings(fit)

    def identify(
        self,
        clusters: int | None = None,
        chains: int | Iterable[int] | None = None,
        burn: int = 0,
        thin: int = 1,
        columns: str | Sequence[str] | None = None,
    ) -> "Fit":
        """Identify clusters anew in the raw draws.

        Parameters
        ----------
        clusters
            Use the draws with this many filled components, instead of the modal number.
        chains, burn, thin
            Use only these chains (numbered from 0), and every `thin`-th draw after `burn`.
        columns
            The k-means features: variables such as ``"beta_income"``, or entries such as
            ``"beta_income[age]"``. By default all that differs by cluster, except the weights.
        """
        dataset, run = self.identified.dataset, self.identified.run
        if clusters is not None:
            clusters = validate_integer("clusters", clusters, 1, dataset.component_count)
        all_chains = range(run.settings.chains)
        if chains is not None and not (chains := validate_choices("chains", chains, all_chains)):
            raise ValueError(f"chains is empty. Choose from {list(all_chains)}.")
        options = IdentificationOptions(
            clusters,
            None if chains is None else tuple(sorted(map(int, chains))),
            validate_integer("burn", burn, 0, run.draw_count - 1),
            validate_integer("thin", thin, 1),
            None if columns is None else tuple(np.ravel(columns).tolist()),
        )
        identified = self.identified.reidentify_clusters(options)
        return emit_fit_warnings(replace(self, identified=identified))

    def relabel(self, order: Sequence[int]) -> "Fit":
        """Renumber the clusters: the new cluster 1 is the present ``order[0]``, and so on."""
        clusters = range(1, self.n_clusters + 1)
        if not len(validate_choices("order", order, clusters)) == len(clusters) == len(order):
            raise ValueError(f"order must list each of {list(clusters)} once, not {order!r}.")
        return replace(self, identified=self.identified.reorder_clusters(np.array(order, int) - 1))

    def without_links(self) -> "Fit":
        """Return a fit from `Mixture.to_fit` that describes new data by the mixture alone.

        Its offsets are zero, and the fitted subjects' mean weights replace the logits.
        """
        return replace(self, identified=self.identified.without_links())

    def with_posterior(self, identified: IdentifiedPosterior) -> "Fit":
        """Return a fit of this model with other draws, and warn of its problems."""
        return emit_fit_warnings(Fit(self.model, identified), stacklevel=4)

    def save(self, path: str | os.PathLike[str], *, columns: Any = (), index: bool = False) -> None:
        """Write the fit, with the columns that its model reads, to a netCDF file for `load`.

        Parameters
        ----------
        columns
            Further columns of the fitted data to save, such as those for `distal`.
        index
            Save the data's index even if it holds more than row numbers and saved columns.
        """
        choice = self._model_choice.to_dict() if self._model_choice else None
        mixture_file.write_fit(path, self.model.to_dict(), self.identified, choice, columns, index)

    # ---- With the random effects integrated out

    def classify(
        self,
        data: pd.DataFrame | None = None,
        *,
        nodes: int | None = None,
        dynamic: bool = False,
        time: str | None = None,
        draws: int = 400,
    ) -> Classification:
        """Cluster probabilities of the fitted subjects, or from the rows of `data` alone.

        Parameters
        ----------
        nodes
            Gauss-Hermite nodes for each random effect; 1 is Laplace's method. By default, a rule
            that is accurate for the fitted data.
        dynamic, time
            Give one result for each row, from that subject's rows so far: in the order of the
            column `time`, or else as they stand.
        draws
            How many evenly spaced posterior draws to use, at most.
        """
        data = convert_to_pandas(data)
        identified, sample = self.identified, self.identified.subsample_draws(draws)
        if time is not None and not dynamic:
            raise ValueError("time= orders the visits for dynamic=True. Add that, or drop time=.")
        if data is None:
            identified.raise_if_coupled("A classification")
        identified.raise_if_linked("classify")
        dataset, refine_all = identified.dataset, nodes is not None
        rule = (
            identified.rule if nodes is None else dataset.layout.quadrature.build_fixed_rule(nodes)
        )
        if dynamic:
            data = dataset.frame if data is None else data
            result = classification.classify_visits(
                self.design, data, time, sample, rule, refine_all=refine_all
            )
        else:
            layout = dataset.layout
            if data is not None:
                layout = likelihood.build_new_data_layout(self.design, data)
            result = classification.classify_subjects(layout, sample, rule, refine_all=refine_all)
        return replace(result, converged=self.converged)

    def log_likelihood(
        self,
        data: pd.DataFrame | None = None,
        *,
        nodes: int | None = None,
        thin: int = 1,
        precise: bool = True,
    ) -> xr.DataArray:
        """log p(y_i) of each subject under every `thin`-th raw draw, with all its components.

        After `identify`, only the draws that it was asked for count.

        Parameters
        ----------
        nodes
            See `classify`.
        precise
            Make the default rule accurate to 0.1 in the total of each draw. Otherwise that holds
            for means over draws, which is much faster with four or more non-Gaussian effects.
        """
        identified, thin = self.identified, validate_integer("thin", thin, 1)
        if data is None:
            identified.raise_if_coupled("The likelihood")
        identified.raise_if_linked("log_likelihood")
        if data is not None or nodes is not None or thin > 1:
            return likelihood.compute_raw_log_likelihoods(
                identified, convert_to_pandas(data), nodes, thin, precise
            )
        precise = bool(precise or not identified.rule.is_lattice)
        if precise not in self._log_likelihoods:
            values = likelihood.compute_raw_log_likelihoods(identified, None, None, 1, precise)
            self._log_likelihoods[precise] = values
        return self._log_likelihoods[precise].copy()

    def loo(self, *, nodes: int | None = None, thin: int = 1) -> Any:
        """ArviZ's estimate of leave-one-subject-out cross-validation, with each subject's term."""
        values = self.log_likelihood(nodes=nodes, thin=thin, precise=False)
        return diagnostics.compute_loo(values.isel(subject=self.identified.dataset.layout.observed))

    @flag_table
    def predict(
        self,
        data: pd.DataFrame,
        outcome: str,
        *,
        kind: Literal["mean", "typical", "link", "observation"] = "mean",
        given: pd.DataFrame | None = None,
        by_cluster: bool | None = None,
        part: Literal["all", "cluster", "fixed"] = "all",
        plug_in: bool = False,
        level: float = 0.95,
        interval: Interval = "equal-tailed",
        as_draws: bool = False,
        draws: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Predict an outcome at each row of `data`.

        Parameters
        ----------
        kind
            ``"mean"`` averages the response over the random effects, and lies on the data.
            ``"typical"`` sets them to zero. ``"link"`` is the linear predictor.
            ``"observation"`` is a new value, with all its noise.
        given
            Observed rows of the subjects in `data`. Their clusters and random effects are then
            inferred from these rows. Without it, ids are ignored and each row is a new subject.
        by_cluster
            One prediction for each cluster, or one that is mixed over them. By default by cluster,
            unless there is `given`.
        part
            Use only the cluster-specific or only the shared terms, without the offset.
        plug_in
            Use the posterior means of the parameters, and ignore their uncertainty.
        level, interval
            The probability and kind of the intervals.
        as_draws, draws, seed
            Return the draws themselves, one in each column; how many to use at most; and the seed.

        Returns
        -------
        DataFrame
            `row` (the index label in `data`), `cluster`, `level` (where there is a value for each
            category), `estimate`, `lower` and `upper`. The estimate is the posterior mean, but the
            median for a Poisson or negative binomial response, whose mean need not exist. An
            observation of a category is summarized as in `impute`.
        """
        validate_choice("outcome", outcome, self.design.names)
        validate_choice("part", part, ("all", "cluster", "fixed"))
        is_mixed = not (given is None if by_cluster is None else by_cluster)
        offset_outcomes = [outcome] * (part == "all") if given is None else None
        self.identified.raise_if_linked("predict", offset_outcomes, uses_weights=is_mixed)
        data = prediction.drop_blank_rows(convert_to_pandas(data))
        given = convert_to_pandas(given)
        rows = OutcomeRows.from_frame(self.design, outcome, data)
        checked_kind = validate_choice("kind", kind, prediction.KINDS)
        predictor = self._create_predictor(checked_kind, draws, seed)
        if plug_in:
            predictor = replace(predictor, draws=prediction.compute_plug_in_draws(predictor.draws))
        summarizer = self._create_summarizer(level, interval, as_draws, draws * rows.offset.size)
        rows = rows if part == "all" else rows.select_terms(part)
        design, identified, tables = self.design, self.identified, []
        for cluster in self._list_clusters(not is_mixed):
            known_subjects = None
            if given is not None:
                given_rows = prediction.select_subject_rows(given, data, design.subject)
                subjects = prediction.draw_subjects(
                    predictor.rng, design, given_rows, predictor.draws, identified.rule, cluster
                )
                indices = prediction.get_subject_indices(subjects, data, design.subject)
                known_subjects = subjects, indices
            tables.append(
                prediction.tabulate_predictions(
                    predictor, summarizer, rows, cluster, known_subjects
                )
            )
        return prediction.concatenate_tables(tables, data.index, as_draws=as_draws)

    @flag_table
    def impute(
        self,
        by_cluster: bool = False,
        *,
        level: float = 0.95,
        interval: Interval = "equal-tailed",
        as_draws: bool = False,
        draws: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Predict the outcome values that are missing, given each subject's other values.

        With `by_cluster`, give the values that a subject would have in each cluster. See `predict`
        for the other arguments; with `as_draws`, each column completes the data once.

        Returns
        -------
        DataFrame
            `row` (the index label), `outcome`, `estimate`, `lower` and `upper`. A number's estimate
            is as in `predict`. A category's is the median, or without an order the most probable
            one, and has a `probability`. If index labels repeat, `position` counts the rows from 0.
        """
        dataset = self.identified.dataset
        self.identified.raise_if_coupled("An imputation")
        missing_count = int(dataset.frame[self.design.names].isna().to_numpy().sum())
        summarizer = self._create_summarizer(level, interval, as_draws, draws * missing_count)
        predictor = self._create_predictor("observation", draws, seed)
        rule, clusters = self.identified.rule, self._list_clusters(by_cluster)
        return impute_missing_outcomes(dataset, predictor, summarizer, rule, clusters)

    # ---- Private

    @cached_property
    def _posterior(self) -> xr.Dataset:
        identified, layout = self.identified, self.identified.dataset.layout
        posterior = identified.parameters.merge(identified.subjects.build_kept_dataset())
        if "probabilities" in identified.run.settings.keep:
            draws, shape = identified.draws.merge_chains(), identified.selection.draws.shape
            values = classification.compute_cluster_posteriors(layout, draws, identified.rule)[0]
            values = values[:, layout.observed].reshape(*shape, -1, self.n_clusters)
            posterior["probabilities"] = (*DRAW_DIMS, "subject", "cluster"), values
            posterior["subject"] = build_subject_coordinate(layout.ids[layout.observed])
        return posterior

    @cached_property
    def _log_likelihoods(self) -> dict[bool, xr.DataArray]:
        """The cache of `log_likelihood` at default settings, keyed by `precise`."""
        return {}

    def _list_clusters(self, by_cluster: bool) -> list[int | None]:
        return list(range(self.n_clusters)) if by_cluster else [None]

    def _create_predictor(self, kind: str, draws: int, seed: int) -> Predictor:
        rng = np.random.default_rng(validate_integer("seed", seed, 0))
        return Predictor(rng, self.design, self.identified.subsample_draws(draws), kind)

    def _create_summarizer(
        self, level: float, interval: str, as_draws: bool, size: int
    ) -> PredictionSummarizer:
        diagnostics.compute_interval_tails(level)
        check_memory(16 * size * self.n_clusters * as_draws, "The draws", "Lower draws=.")
        interval = validate_choice("interval", interval, prediction.INTERVALS)
        return PredictionSummarizer(level, interval, as_draws)


def emit_fit_warnings(fit: Fit, stacklevel: int = 3) -> Fit:
    """Emit a new fit's cautions and problems as warnings at the public method's caller."""
    for caution in fit.cautions:
        warnings.warn(caution, stacklevel=stacklevel)
    if fit.problems:
        message = " ".join(["The fit has not converged.", *fit.problems])
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
    return fit


@contextmanager
def keep_draws_on_interrupt(create_fit: Callable[[Run], Fit]) -> Iterator[None]:
    """Turn Ctrl-C into an exception that holds the draws so far."""
    try:
        yield
    except SamplingInterrupted as interrupt:
        if not (run := interrupt.run).draw_count:
            raise KeyboardInterrupt from None
        raise Interrupted(create_fit(run), f"{run.draw_count} draws a chain") from None


def _validate_filter(name: str, value: Any, choices: Collection[Any], default: Any = None) -> Any:
    return default if value is None else validate_choices(name, value, choices)


def _create_read_only_view(dataset: xr.Dataset) -> xr.Dataset:
    """Return a view through which the fit cannot be changed."""
    views = {name: array.to_numpy().view() for name, array in dataset.items()}
    for view in views.values():
        view.flags.writeable = False
    return dataset.copy(data=views)
