"""The location-scale model as a user specifies it."""

import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from clustglmm_jax._jax.compilation import clear_caches_near_mapping_limit
from clustglmm_jax._jax.devices import Device, check_devices
from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._threads import limit_blas_threads
from clustglmm_jax._validation import validate_choice, validate_integer
from clustglmm_jax.batch.batch import Batch
from clustglmm_jax.batch.fits import Fits
from clustglmm_jax.design.formulas.parser import split_formula
from clustglmm_jax.design.frames import format_values, index_subjects
from clustglmm_jax.exceptions import ConvergenceWarning
from clustglmm_jax.io import container
from clustglmm_jax.location_scale.batches import fit_members, list_model_columns
from clustglmm_jax.location_scale.estimate import estimate_posterior
from clustglmm_jax.location_scale.extension import ModelExtension
from clustglmm_jax.location_scale.fit import LocationScaleFit
from clustglmm_jax.location_scale.observations import learn_design
from clustglmm_jax.location_scale.prior import Prior
from clustglmm_jax.location_scale.progress import ProgressReporter
from clustglmm_jax.location_scale.standardization import FitProblem
from clustglmm_jax.models.location_scale import (
    HyperparametersFunction,
    LocationScaleStructure,
    TermsFunction,
)

_DEFAULT_DRAWS = {"laplace": 2000, "nuts": 1000}
_MAX_DRAWS = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class LocationScale:
    """A linear model in which each subject has its own coefficients and its own residual SD.

    y_it ~ N(x_it'β_i, σ_i²), with β_i | σ_i ~ N(λ, σ_i² Ω⁻¹) and σ_i² ~ InvGamma(ν/2, ντ/2).

    Parameters
    ----------
    formula
        Such as ``"Reaction ~ Days"``. Every term varies by subject.
    subject
        The column of subject ids.
    prior
        ``"default"`` is proper, and invariant to units and to the coding of the terms. A
        `Prior` changes its widths or its center.
        ``"losmix"`` is that package's improper prior, for reproducing its optima.
    parameters
        Further parameters, each with a NumPyro prior. With ``prior="losmix"``, a number gives a
        flat prior and the starting value.
    terms
        A JAX function ``(params, rows) -> {name: column}`` that adds terms to the formula's.
        ``rows[name]`` is a numeric column of the data. It must act row by row.
    hyperparameters
        A JAX function ``(params, hyper, subject) -> {name: value}`` that replaces any of
        ``hyper.lam``, ``hyper.omega``, ``hyper.nu`` and ``hyper.tau`` for one subject.
        ``subject[name]`` is that subject's value of a numeric column.

    Examples
    --------
    >>> fit = LocationScale("Reaction ~ Days", subject="Subject").fit(data)  # doctest: +SKIP
    """

    formula: str
    _: KW_ONLY
    subject: Hashable
    prior: Literal["default", "losmix"] | Prior = "default"
    parameters: Mapping[str, Any] = field(default_factory=dict)
    terms: TermsFunction | None = None
    hyperparameters: HyperparametersFunction | None = None
    extension: ModelExtension | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        split_formula(self.formula)
        if not isinstance(self.prior, Prior):
            validate_choice("prior, unless it is a Prior,", self.prior, ("default", "losmix"))
        if not isinstance(self.subject, Hashable):
            raise ValueError(f"subject must name one column, not {self.subject!r}.")
        if not isinstance(self.parameters, Mapping):
            raise ValueError("parameters must be a dict, such as {'rate': LogNormal(0, 1)}.")
        object.__setattr__(self, "parameters", dict(self.parameters))
        if self.parameters or self.terms is not None or self.hyperparameters is not None:
            extension = ModelExtension(dict(self.parameters), self.terms, self.hyperparameters)
            if extension.flat_parameters and self.prior != "losmix":
                raise ValueError(
                    f"A number gives {format_values(extension.flat_parameters)} a flat prior, "
                    "which can make the posterior improper. Give a NumPyro prior, such as "
                    "LogNormal(0, 1)."
                )
            object.__setattr__(self, "extension", extension)

    def fit(
        self,
        data: pd.DataFrame,
        *,
        method: Literal["laplace", "nuts"] = "laplace",
        draws: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> LocationScaleFit:
        """Estimate the hyperparameters. Subjects' effects are drawn later, on request.

        Parameters
        ----------
        data
            One row a visit. Rows whose outcome is missing are not used.
        method
            ``"laplace"`` draws from the normal approximation at the mode, checks it by importance
            sampling, and corrects it if it is poor. ``"nuts"`` runs four chains.
        draws
            The number of draws: by default 2000, or 1000 for each chain of NUTS.
        seed
            Fixes the draws, here and in the result's methods.
        progress
            Whether sampling that lasts more than a few seconds shows a bar.
        """
        options = self._validate_options(method, draws, seed)
        with limit_blas_threads():
            problem, ids = self._build_problem(data)
            fit = self._fit_problem(problem, ids, *options, ProgressReporter(progress))
        if (estimate := fit._estimate).convergence_error or estimate.is_poor_approximation:
            category = ConvergenceWarning if estimate.convergence_error else UserWarning
            warnings.warn(fit.verdict, category, stacklevel=2)
        return fit

    def fit_many(
        self,
        datasets: Mapping[Hashable, pd.DataFrame],
        *,
        folder: str | os.PathLike[str] | None = None,
        method: Literal["laplace", "nuts"] = "laplace",
        draws: int | None = None,
        seed: int = 0,
        devices: Sequence[Device] | None = None,
        progress: bool = True,
    ) -> Fits:
        """Fit each of many data sets with one set of compiled programs; see `Model.fit_many`."""
        options = self._validate_options(method, draws, seed)

        def describe_inputs(data: pd.DataFrame) -> tuple:
            return self, options, self.extension and self._build_problem(data)[0].structure.digest

        def load_member(path: Path, data: pd.DataFrame) -> LocationScaleFit:
            fit = container.load_file(path, {LocationScaleFit.KIND: LocationScaleFit.from_stored})
            fit = replace(fit, ids=index_subjects(data, self.subject).ids)
            return fit if self.extension is None else fit.attach(self)

        def list_columns(data: pd.DataFrame) -> list[Hashable]:
            return list_model_columns(self._build_problem(data)[0].design)

        batch = Batch(
            datasets,
            describe_inputs,
            folder,
            check_devices(devices),
            progress,
            list_columns,
            load_member,
        )
        return batch.run_fits(partial(fit_members, self, options, devices))

    def _validate_options(self, method: str, draws: int | None, seed: int) -> tuple[str, int, int]:
        validate_choice("method", method, _DEFAULT_DRAWS)
        if method == "nuts" and self.prior == "losmix":
            raise ValueError(
                "prior='losmix' gives an improper posterior, which cannot be sampled. Use the "
                "default prior, or method='laplace'."
            )
        draws = _DEFAULT_DRAWS[method] if draws is None else draws
        return (
            method,
            validate_integer("draws", draws, 1, _MAX_DRAWS),
            validate_integer("seed", seed, 0),
        )

    def _build_problem(self, data: pd.DataFrame) -> tuple[FitProblem, pd.Index]:
        with enable_float64():
            design, ids, observations, digest = learn_design(
                self.formula, self.subject, self.extension, data
            )
        structure = LocationScaleStructure(
            self.prior != "losmix", self.extension, design.added_terms, digest
        )
        return FitProblem(structure, self._proper_prior, design, observations), ids

    def _fit_problem(
        self,
        problem: FitProblem,
        ids: pd.Index,
        method: str,
        draw_count: int,
        seed: int,
        progress: ProgressReporter,
    ) -> LocationScaleFit:
        if self.extension is not None:  # each extension compiles new programs
            clear_caches_near_mapping_limit()
        with enable_float64():
            estimate = estimate_posterior(problem, method, draw_count, seed, progress)
            return LocationScaleFit.from_estimate(self.formula, problem, ids, estimate, seed)

    @property
    def _proper_prior(self) -> Prior:
        return self.prior if isinstance(self.prior, Prior) else Prior()

    def __repr__(self) -> str:
        """`fit_many` hashes this text to name its saved members."""
        lines = [f"LocationScale({self.formula!r}, subject={self.subject!r}, prior={self.prior!r})"]
        if self.prior != "losmix":
            normal_prior = self._proper_prior
            centering = "as given" if normal_prior.centre else "on moment estimates"
            lines += [
                f"Normal priors, centred {centering}:",
                f"  lam        SD {normal_prior.lam_sd:g} (in standard units)",
                f"  log omega  SD {normal_prior.log_omega_sd:g} (the matrix logarithm)",
                f"  log nu     SD {normal_prior.log_nu_sd:g}",
                f"  log tau    SD {normal_prior.log_tau_sd:g}",
            ]
        else:
            lines.append(
                "Prior: flat in lam, log nu and log tau; prod U_jj^(p - j) for omega = U'U"
            )
        for name, prior in self.parameters.items():
            is_flat = self.extension is not None and name in self.extension.flat_parameters
            lines.append(f"  {name:<10} {'flat' if is_flat else type(prior).__name__}")
        return "\n".join(lines)
