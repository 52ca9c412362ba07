"""The specification of a mixture of multivariate GLMMs."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from clustglmm_jax._jax.devices import Device, check_devices, select_local_devices
from clustglmm_jax._progress import show_progress
from clustglmm_jax._threads import limit_blas_threads
from clustglmm_jax._validation import (
    compute_deadline,
    validate_choice,
    validate_choices,
    validate_integer,
)
from clustglmm_jax.batch.batch import Batch, check_same_on_every_host, compute_fingerprint
from clustglmm_jax.batch.fits import Fits
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.frames import convert_to_pandas, index_subjects
from clustglmm_jax.design.layout import Padding
from clustglmm_jax.design.outcome import Outcome
from clustglmm_jax.design.priors import Priors
from clustglmm_jax.design.standardization import ScalingMethod
from clustglmm_jax.design.variables import from_data_scale
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.initialization import Starts
from clustglmm_jax.inference.run import KEEP_OPTIONS, SAMPLERS, Settings, check_run_size
from clustglmm_jax.inference.runner import create_executor
from clustglmm_jax.io import container, mixture_file
from clustglmm_jax.io.encoding import from_json, to_json
from clustglmm_jax.io.saved_data import list_model_columns
from clustglmm_jax.mixture import sampling
from clustglmm_jax.mixture.batches import fit_members
from clustglmm_jax.mixture.fit import Fit, emit_fit_warnings, keep_draws_on_interrupt
from clustglmm_jax.mixture.fits import MixtureFits
from clustglmm_jax.mixture.log_density import LogDensity
from clustglmm_jax.mixture.pilot import fit_pilot
from clustglmm_jax.mixture.selection.choice import MAX_CLUSTERS, SEARCH_COUNT, ModelChoice
from clustglmm_jax.mixture.selection.extensions import is_extension_of
from clustglmm_jax.mixture.selection.plan import ChosenModel, SelectionPlan, run_plans
from clustglmm_jax.mixture.starts import Init, convert_to_labels, keep_matching_starts, parse_starts
from clustglmm_jax.models.families import FAMILIES
from clustglmm_jax.models.subject_variance import NU
from clustglmm_jax.posterior import likelihood, simulation
from clustglmm_jax.posterior.identified import IdentifiedPosterior

if TYPE_CHECKING:
    from clustglmm_jax.numpyro_interface.mixture import Mixture

VARYING = ("sigma", "cutpoints", "covariance", "covariance_scale")
DEFAULT_VARYING = ("sigma", "cutpoints")
_MAX_COMPONENTS = 100


@dataclass(frozen=True, init=False, repr=False)
class Model:
    """A mixture of multivariate GLMMs for clustering subjects. It is immutable and holds no data.

    Parameters
    ----------
    outcomes
        An `Outcome` for each outcome's column.
    subject
        The column of subject ids.
    clusters
        Fit exactly this many clusters; 1 is a plain multivariate GLMM.
    max_clusters
        Fit a sparse mixture of this many components, whose prior empties those that the data do
        not need. With neither this nor `clusters`, `fit` chooses the number of clusters, and the
        random slopes, subject variances and overdispersion that the outcomes leave open.
    varying
        Which of ``"sigma"`` (residual SDs, dispersions and ν), ``"cutpoints"``, ``"covariance"``
        (of the random effects) and ``"covariance_scale"`` (the scale matrix in its prior) differ
        by cluster. By default the first two, but a fit that chooses its model lets σ differ only
        if the data call for it.
    priors
        By default ``Priors()``.
    standardize
        Let the priors act on centered and scaled columns. Results are always on the data's scale.

    Examples
    --------
    >>> model = Model({"y": Outcome("gaussian", cluster="time")}, subject="id", clusters=2)
    >>> fit = model.fit(data)
    """

    _outcomes: tuple[tuple[str, Outcome], ...]
    subject: str
    clusters: int | None
    max_clusters: int | None
    varying: tuple[str, ...] | None
    priors: Priors
    standardize: bool

    def __init__(
        self,
        outcomes: Mapping[str, Outcome],
        *,
        subject: str,
        clusters: int | None = None,
        max_clusters: int | None = None,
        varying: str | Iterable[str] | None = None,
        priors: Priors | None = None,
        standardize: bool = True,
    ) -> None:
        _check_outcomes(outcomes, subject)
        if clusters is not None and max_clusters is not None:
            raise ValueError(
                "Give clusters= for a fixed number or max_clusters= to find it, not both."
            )
        if clusters is not None:
            clusters = validate_integer("clusters", clusters, 1, _MAX_COMPONENTS)
        if max_clusters is not None:
            max_clusters = validate_integer("max_clusters", max_clusters, 1, _MAX_COMPONENTS)
        if clusters or max_clusters:
            outcomes = {name: outcome.fill_defaults() for name, outcome in outcomes.items()}
            varying = DEFAULT_VARYING if varying is None else varying
        if varying is not None:
            names = validate_choices("varying", varying, VARYING)
            varying = tuple(sorted(names, key=VARYING.index))
            if "covariance_scale" in varying and "covariance" not in varying:
                raise ValueError("varying has 'covariance_scale', which needs 'covariance' too.")
        if not isinstance(priors, Priors | None):
            raise ValueError(
                f"priors must be Priors(...) or Priors.clustglmm(...), not {priors!r}."
            )
        standardize = bool(validate_choice("standardize", standardize, (True, False)))
        items, priors = tuple(outcomes.items()), priors or Priors()
        values = items, subject, clusters, max_clusters, varying, priors, standardize
        for field, value in zip(fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """The `Outcome` of each outcome column, as a new dict."""
        return dict(self._outcomes)

    @property
    def is_automatic(self) -> bool:
        """Whether `fit` chooses the number of clusters and the rest of the model."""
        return self.clusters is None and self.max_clusters is None

    def fit(
        self,
        data: pd.DataFrame,
        *,
        draws: int | None = None,
        warmup: int = 150,
        chains: int = 4,
        thin: int = 1,
        seed: int = 0,
        init: Init | Sequence[Init] = None,
        keep: str | Iterable[str] = (),
        sampler: str = "gibbs",
        devices: Sequence[Device] | None = None,
        max_seconds: float | None = None,
        progress: bool = True,
    ) -> Fit:
        """Choose what the model leaves open, sample, identify the clusters, and check convergence.

        Parameters
        ----------
        data
            One row for each visit. Outcomes may be missing.
        draws
            Draws to keep of each chain. By default the run starts with 500 and goes on until it
            converges, up to 32,000 (4,000 while chains disagree), thinning as it grows.
        warmup
            Sweeps that tune each chain, after its own search for clusters and before any draw.
        chains, thin, seed
            The number of chains, the sweeps for each draw, and the seed of the chains. The choice
            of the model does not depend on any of these.
        init
            Start from parameters (as `simulate` takes them), a Series of cluster labels by
            subject, or a `Fit`. A list gives each chain a separate start. If the fit chooses
            another number of clusters than a start has, that chain searches as usual.
        keep
            Add every subject's ``"labels"``, ``"random_effects"`` or ``"probabilities"`` in every
            draw to `Fit.posterior`.
        sampler
            ``"hmc-gibbs"`` has NumPyro's NUTS move the coefficients, under its HMCGibbs. It gives
            the same posterior as the default, more slowly.
        devices
            The JAX devices of this host that share the chains. By default its CPU, or any
            accelerators for 200,000 outcome values or more.
        max_seconds
            Stop after about this long, and return the draws so far. Compiling cannot be stopped,
            and at least a few draws are taken.
        progress
            Show a progress bar.

        Raises
        ------
        Interrupted
            On Ctrl-C; it holds the draws so far.
        """
        draws = None if draws is None else validate_integer("draws", draws, 1)
        data, deadline = convert_to_pandas(data), compute_deadline(max_seconds)
        is_shared = init is not None and not isinstance(init, list | tuple)
        settings = _build_settings(chains, warmup, thin, seed, keep, sampler, is_shared=is_shared)
        with limit_blas_threads():
            dataset, all_devices = self.prepare_dataset(data), check_devices(devices)
            initial_draw_count = draws or sampling.INITIAL_DRAW_COUNT
            check_run_size(dataset.layout.data, settings, initial_draw_count)
            read_starts = convert_to_labels if self.is_automatic else parse_starts
            starts = read_starts(dataset, init, settings.chains)
            check_same_on_every_host(
                lambda: compute_fingerprint((self.to_dict(), settings, draws, max_seconds), data),
                all_devices,
            )
            local_devices = self._select_devices(devices, [data])
            with show_progress(progress) as bar, RunControl(bar, deadline=deadline) as control:
                model, choice, labels = ChosenModel(self)
                if self.is_automatic:
                    plan = SelectionPlan.create(self, dataset)
                    executor = create_executor(
                        plan.dataset.target, SEARCH_COUNT, local_devices, control
                    )
                    model, choice, labels = executor.map_groups(run_plans, {None: plan})[None]
                    dataset = model.prepare_dataset(data)
                    check_run_size(dataset.layout.data, settings, initial_draw_count)
                    starts = keep_matching_starts(starts, dataset.component_count)
                    settings = settings._replace(shared_start=is_shared and starts[0] is not None)
                executor = create_executor(dataset.target, settings.chains, local_devices, control)
                identify = partial(IdentifiedPosterior.identify_clusters, dataset)
                with keep_draws_on_interrupt(lambda run: Fit(model, identify(run), choice)):
                    identified = sampling.sample_dataset(
                        executor, dataset, settings, Starts(starts, labels), draws
                    )
            return emit_fit_warnings(Fit(model, identified, choice))

    def fit_many(
        self,
        datasets: Mapping[Hashable, pd.DataFrame],
        *,
        folder: str | os.PathLike[str] | None = None,
        draws: int | None = None,
        warmup: int = 150,
        chains: int = 4,
        thin: int = 1,
        seed: int = 0,
        keep: str | Iterable[str] = (),
        sampler: str = "gibbs",
        devices: Sequence[Device] | None = None,
        progress: bool = True,
    ) -> Fits:
        """Fit many data sets, padded so that those of one model share at most two programs.

        Parameters
        ----------
        datasets
            A dict of DataFrames. See `fit` for the arguments that are not listed here.
        folder
            Save each fit here when it is done, and load those that an earlier call with the same
            model, arguments and data has saved.

        Returns
        -------
        Fits
            A dict of `Fit` with the same keys. A data set that failed is in its `errors` instead.
        """
        draws = None if draws is None else validate_integer("draws", draws, 1)
        settings = _build_settings(chains, warmup, thin, seed, keep, sampler, is_shared=False)
        recipe = self.to_dict(), settings, draws

        def list_columns(data: pd.DataFrame) -> list[Hashable]:
            return list_model_columns(self.prepare_dataset(data).design)

        batch = Batch(
            datasets,
            lambda _: recipe,
            folder,
            check_devices(devices),
            progress,
            list_columns,
            _load_member,
            MixtureFits,
        )
        return batch.run_fits(partial(fit_members, self, settings, draws, devices))

    def to_numpyro(
        self,
        data: pd.DataFrame,
        *,
        name: str = "mixture",
        seed: int = 0,
        init: Init | Sequence[Init] = None,
        progress: bool = True,
    ) -> "Mixture":
        """Prepare the mixture as a part of a larger NumPyro model; see `Mixture`.

        A short fit of the mixture alone gives the starting points, and tunes the moves.

        Parameters
        ----------
        name
            The prefix of the mixture's sites.
        seed, init, progress
            For that short fit; see `fit`.
        """
        from clustglmm_jax.numpyro_interface.mixture import Mixture  # which imports NumPyro

        if not isinstance(name, str) or not name or "/" in name:
            raise ValueError(f"name must be a string without '/', which netCDF rejects: {name!r}.")
        return Mixture(name, fit_pilot(self, data, seed=seed, init=init, progress=progress))

    def log_density(
        self,
        data: pd.DataFrame,
        *,
        nodes: int | None = None,
        seed: int = 0,
        init: Init | Sequence[Init] = None,
        progress: bool = True,
    ) -> LogDensity:
        """Return the marginal log posterior as a jittable function of an unconstrained vector.

        It needs ``clusters=K``. A short fit gives the initial vector and the quadrature rule.

        Parameters
        ----------
        nodes
            See `log_likelihood`.
        seed, init, progress
            For that short fit; see `fit`.
        """
        if self.clusters is None:
            raise ValueError(
                "log_density needs a model with clusters=K. After a fit that chose its model, call "
                "fit.model.log_density(data)."
            )
        nodes = None if nodes is None else validate_integer("nodes", nodes, 1)
        pilot = fit_pilot(self, data, seed=seed, init=init, progress=progress)
        return LogDensity(pilot.identified, nodes)

    def log_likelihood(
        self,
        data: pd.DataFrame,
        params: Mapping[str, Any],
        *,
        nodes: int | None = None,
        design: Design | None = None,
    ) -> pd.Series:
        """log p(y_i) of each subject, with its cluster and random effects integrated out.

        Parameters
        ----------
        params, design
            See `simulate`.
        nodes
            Gauss-Hermite nodes for each random effect; 1 is Laplace's method. By default, a rule
            that is accurate to 0.1 in the total.
        """
        data = convert_to_pandas(data)
        design = self._resolve_design(data, params, design, observed_only=True)
        draw = from_data_scale(design, params)
        layout = likelihood.build_new_data_layout(design, data)
        values = likelihood.compute_log_likelihoods(layout, draw.select_draws(None), nodes)[0]
        return pd.Series(values, layout.ids, name="log_likelihood")

    def simulate(
        self,
        data: pd.DataFrame,
        params: Mapping[str, Any],
        *,
        seed: int = 0,
        design: Design | None = None,
    ) -> tuple[pd.DataFrame, pd.Series]:
        """Draw every outcome at the ids and covariates of `data`.

        Parameters
        ----------
        params
            One draw, with the names and axes of `Fit.posterior`, on the data's scale. The number
            of clusters is the length of ``weights``. Of the random effects' variables only
            ``random_cov`` is needed.
        design
            A fit's levels and knots. By default they are learned from `data`.

        Returns
        -------
        data, labels
            A copy of `data` with the outcomes, and each subject's cluster, numbered from 1.
        """
        rng = np.random.default_rng(validate_integer("seed", seed, 0))
        data = convert_to_pandas(data)
        design = self._resolve_design(data, params, design, observed_only=False)
        return simulation.simulate_outcomes(rng, design, data, from_data_scale(design, params))

    def to_dict(self) -> dict[str, Any]:
        """Return the model as JSON-safe values."""
        outcomes = {
            name: asdict(outcome) | {"levels": to_json(outcome.levels)}
            for name, outcome in self._outcomes
        }
        values = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return values | {"outcomes": outcomes, "priors": asdict(self.priors)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a model from the result of `to_dict`."""
        outcomes = {
            name: Outcome(**outcome | {"levels": from_json(outcome["levels"])})
            for name, outcome in values["outcomes"].items()
        }
        return cls(**{**values, "outcomes": outcomes, "priors": Priors(**values["priors"])})

    @classmethod
    def build_saved_fit(cls, header: Mapping[str, Any], groups: mixture_file.Groups) -> Fit:
        """Rebuild a fit from the contents of its file. Users call `load` instead."""
        model = cls.from_dict(header["model"])
        design = mixture_file.read_design(header, groups, model.outcomes)
        padding = Padding(*header["padding"][:3])  # format 1 has a fourth entry, which is unused
        dataset = model.prepare_dataset(mixture_file.read_frame(header, groups), design, padding)
        choice = header["model_choice"] and ModelChoice.from_dict(header["model_choice"])
        return Fit(model, mixture_file.read_identified_posterior(header, groups, dataset), choice)

    def __repr__(self) -> str:
        size = f"{self.clusters} cluster{'s' * (self.clusters != 1)}"
        if self.clusters is None:
            size = f"up to {self.max_clusters} clusters"
        if self.is_automatic:
            size = "a number of clusters that the fit chooses"
        varying = ("cutpoints", "sigma if needed") if self.varying is None else self.varying
        lines = [f"Mixture of GLMMs with {size}, by subject {self.subject!r}"]
        for name, outcome in self._outcomes:
            lines.append(f"  {name}: {outcome.describe()}")
            is_ordinal = FAMILIES[outcome.family].support == "ordered"
            if is_ordinal and "cutpoints" not in varying and self.clusters != 1:
                lines.append("    its cutpoints are shared, so its level cannot differ by cluster")
        lines.append(f"Also differ by cluster: {', '.join(varying) or 'nothing'}")
        lines.append(f"Priors, on the {'standardised' if self.standardize else 'data'} scale:")
        families = [FAMILIES[outcome.family] for _, outcome in self._outcomes]
        parameters = [x for _, outcome in self._outcomes for x in outcome.extra_parameters]
        priors = self.priors.describe(families, parameters, sparse=self.max_clusters is not None)
        return "\n".join(lines + [f"  {line}" for line in priors])

    def _replace(self, **changes: Any) -> Self:
        arguments: dict[str, Any] = {x.name: getattr(self, x.name) for x in fields(self)[1:]}
        return type(self)(**{**arguments, "outcomes": self.outcomes, **changes})

    def _select_devices(
        self, devices: Sequence[Device] | None, frames: Iterable[pd.DataFrame]
    ) -> list[Device]:
        """Select this host's devices by the outcome values in `frames`, missing ones included."""
        return select_local_devices(devices, sum(map(len, frames)) * len(self._outcomes))

    def _fill_defaults(self) -> Self:
        """Return a model that chooses nothing: this one, or else a sparse mixture."""
        return self._replace(max_clusters=MAX_CLUSTERS) if self.is_automatic else self

    def prepare_dataset(
        self, data: pd.DataFrame, design: Design | None = None, padding: Padding | None = None
    ) -> PreparedDataset:
        """Combine a copy of `data` with the priors and `design`, which by default is learned."""
        if self.is_automatic:
            return self._fill_defaults().prepare_dataset(data, design, padding)
        count = self.clusters or self.max_clusters or 1
        if design is None:
            index_subjects(data, self.subject)
            method: ScalingMethod = "whiten" if self.priors.whiten else "columns"
            design = Design.learn(
                self.outcomes,
                data,
                subject=self.subject,
                varying=frozenset(self.varying or ()),
                is_single_cluster=count == 1,
                method=method if self.standardize else "none",
                has_dirichlet_cutpoints=self.priors.cutpoint_concentration is not None,
            )
        is_sparse = self.clusters is None
        dataset = PreparedDataset(data.copy(), design, self.priors, count, is_sparse, padding)
        dataset.check_identifiable()
        return dataset

    def _resolve_design(
        self, data: pd.DataFrame, params: Any, design: Design | None, *, observed_only: bool
    ) -> Design:
        """Return the design under which `params` are read."""
        model = self._fill_defaults()
        varying = frozenset(model.varying or ())
        if design is None:
            index_subjects(data, self.subject)
            return Design.learn_unscaled(
                simulation.add_implied_levels(model.outcomes, data, params),
                data,
                subject=self.subject,
                varying=varying,
                observed_only=observed_only,
            )
        if not (isinstance(design, Design) and self._is_compatible_design(design)):
            raise ValueError("design must be fit.design, from a model with the same outcomes.")
        varying = design.varying if self.varying is None else varying
        return replace(design.remove_scaling(), subject=self.subject, varying=varying)

    def _is_compatible_design(self, design: Design) -> bool:
        return design.names == list(self.outcomes) and all(
            is_extension_of(x.outcome, outcome) if self.is_automatic else x.outcome == outcome
            for x, outcome in zip(design.regressions, self.outcomes.values(), strict=True)
        )


def _load_member(path: Path, data: pd.DataFrame) -> Fit:
    """Load a fit of `data`, and restore the columns, index and categories that files omit."""
    fit = container.load_file(path, {mixture_file.KIND: Model.build_saved_fit})
    dataset = replace(fit.identified.dataset, frame=data.copy())
    return replace(fit, identified=replace(fit.identified, dataset=dataset))


def _build_settings(
    chains: int, warmup: int, thin: int, seed: int, keep: Any, sampler: str, is_shared: bool
) -> Settings:
    return Settings(
        validate_integer("chains", chains, 1, 1000),
        validate_integer("warmup", warmup, 0),
        validate_integer("thin", thin, 1),
        validate_integer("seed", seed, 0),
        validate_choices("keep", keep, KEEP_OPTIONS),
        is_shared,
        validate_choice("sampler", sampler, SAMPLERS),
    )


def _check_outcomes(outcomes: Mapping[str, Outcome], subject: str) -> None:
    example = "such as {'y': Outcome('gaussian')}"
    if not isinstance(outcomes, Mapping) or not outcomes:
        raise ValueError(f"outcomes must be a dict of column names and Outcomes, {example}.")
    for name, outcome in outcomes.items():
        if not isinstance(name, str) or not isinstance(outcome, Outcome):
            raise ValueError(
                f"outcomes has {name!r}: {outcome!r}, but needs names and Outcomes, {example}."
            )
    if not isinstance(subject, str):
        raise ValueError(f"subject must be the name of the column of ids, not {subject!r}.")
    if subject in outcomes:
        raise ValueError(f"The subject id {subject!r} cannot be an outcome too. Check subject=.")
    kinds = {"beta", "fixed", "sigma", "cutpoints", NU.name}
    kinds |= {x.name for family in FAMILIES.values() for x in family.parameters}
    patterns = [f"{kind}_{{}}" for kind in sorted(kinds)]
    patterns += ["{}_term", "{}_fixed_term", "{}_level", "{}_cut"]
    names = Counter(pattern.format(name) for name in outcomes for pattern in patterns)
    if duplicates := [name for name, count in names.items() if count > 1]:
        raise ValueError(
            f"Two outcomes would both have a result named {duplicates[0]!r}. Rename one."
        )
