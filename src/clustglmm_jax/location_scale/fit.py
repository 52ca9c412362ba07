"""A fitted location-scale model: labeled results on the data's scale."""

import itertools
import os
import pickle
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from clustglmm_jax._jax.precision import enable_float64
from clustglmm_jax._threads import map_in_threads
from clustglmm_jax._validation import check_memory, validate_choice
from clustglmm_jax.design.ids import locate_ids
from clustglmm_jax.io import container
from clustglmm_jax.location_scale import file
from clustglmm_jax.location_scale.blocks import map_in_batches
from clustglmm_jax.location_scale.effects import PopulationPosterior
from clustglmm_jax.location_scale.estimate import PosteriorEstimate
from clustglmm_jax.location_scale.observations import LocationScaleDesign, Observations
from clustglmm_jax.location_scale.signature import Signature, compute_signature, verify_model
from clustglmm_jax.location_scale.standardization import FitProblem
from clustglmm_jax.location_scale.targets import merge_given_subjects, read_targets
from clustglmm_jax.models import location_scale
from clustglmm_jax.models.location_scale import LocationScaleStructure
from clustglmm_jax.posterior.diagnostics import (
    compute_interval_tails,
    compute_loo,
    summarize_posterior,
    to_idata,
)
from clustglmm_jax.posterior.flags import flag_table

_SUBJECTS_PER_TASK = 256


@dataclass(frozen=True, eq=False, repr=False)
class LocationScaleFit:
    """The result of `LocationScale.fit`.

    Attributes
    ----------
    posterior
        Draws of ``lam``, ``omega``, ``nu``, ``tau`` and any added parameters.
    mode
        The same parameters at the posterior mode.
    ids
        The subjects, as given and sorted.
    """

    KIND: ClassVar[str] = "location_scale"

    formula: str
    posterior: xr.Dataset
    mode: dict[str, Any]
    ids: pd.Index
    design: LocationScaleDesign
    _structure: LocationScaleStructure
    _is_detached: bool
    _observations: Observations
    _estimate: PosteriorEstimate
    _seed: int
    _signature: Signature | None = None  # of the extension, if any; format 1 has none

    @property
    def converged(self) -> bool:
        """Whether the optimizer found a mode or, where NUTS ran, the chains agree."""
        return not self._estimate.convergence_error

    @property
    def cautions(self) -> tuple[str, ...]:
        """Reasons to doubt the draws of a fit that has converged."""
        return (self.verdict,) if self._estimate.is_poor_approximation else ()

    @property
    def pareto_k(self) -> float:
        """The tail shape of the normal approximation's importance ratios; above 0.7 is poor."""
        return self._estimate.pareto_k

    @property
    def efficiency(self) -> float:
        """The effective sample size of those ratios, as a fraction; below 0.9 is poor."""
        return self._estimate.efficiency

    @property
    def source(self) -> str:
        """Where the draws come from: ``"normal"``, ``"smc"`` or ``"nuts"``."""
        return self._estimate.source

    @property
    def verdict(self) -> str:
        """A message that states whether the draws are reliable."""
        diagnostics = f"(Pareto k {self.pareto_k:.2f}, efficiency {self.efficiency:.0%})"
        if not self.converged:
            return f"Not converged: {self._estimate.convergence_error}"
        if self._estimate.is_poor_approximation:
            return (
                f"The normal approximation is poor {diagnostics}, so intervals are rough. Use the "
                "default prior, under which it is corrected."
            )
        if self.source == "normal":
            return f"Converged. The normal approximation is good {diagnostics}."
        if self.posterior.sizes["chain"] > 1:
            return f"Converged: {self.posterior.sizes['chain']} chains of NUTS agree."
        method = "NUTS" if self.source == "nuts" else "sequential Monte Carlo"
        return f"Converged. The normal approximation was poor {diagnostics}; {method} corrected it."

    @cached_property
    def idata(self) -> Any:
        """The draws, as the installed ArviZ takes them."""
        groups = {"posterior": self.posterior}
        if (diverging := self._estimate.diverging) is not None:
            coords = {dim: self.posterior[dim] for dim in ("chain", "draw")}
            groups["sample_stats"] = xr.Dataset({"diverging": (tuple(coords), diverging)}, coords)
        return to_idata(groups)

    @flag_table
    def summary(self, *, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the hyperparameters: mean, SD, interval, ESS and R-hat."""
        return summarize_posterior(self.posterior, level=level)

    @flag_table
    def subjects(self, ids: Iterable[Any] | None = None, *, level: float = 0.95) -> pd.DataFrame:
        """Tabulate each subject's coefficients and ``sigma``: mean, SD and interval.

        The index is the subject and the term. ``ids`` chooses subjects; the default is all. A
        subject with 0 ``observations`` gets the population's distribution.
        """
        tails, indices = compute_interval_tails(level), self._get_subject_indices(ids)
        population = self._build_population()

        def summarize_subjects(task_indices: np.ndarray) -> list[np.ndarray]:
            with enable_float64():
                blocks = population.sample_effects(
                    self._observations.select_subjects(task_indices), task_indices
                )
                return [population.summarize_effects(effects, tails) for effects in blocks]

        tasks = np.split(indices, range(_SUBJECTS_PER_TASK, len(indices), _SUBJECTS_PER_TASK))
        summaries = list(itertools.chain(*map_in_threads(summarize_subjects, tasks)))
        terms = ["`sigma`" if name == "sigma" else name for name in self.design.names]
        index = pd.MultiIndex.from_product(
            [self.ids[indices], [*terms, "sigma"]], names=[self.ids.name, "term"]
        )
        table = np.concatenate(summaries).reshape(-1, 4)
        row_counts = np.repeat(self._observations.row_counts[indices], len(terms) + 1)
        columns = ["mean", "sd", "lower", "upper"]
        return pd.DataFrame(table, index, columns).assign(observations=row_counts)

    def subject_draws(self, ids: Iterable[Any] | None = None) -> xr.Dataset:
        """Draw ``beta`` and ``sigma`` of the chosen subjects, once for each posterior draw."""
        indices, population = self._get_subject_indices(ids), self._build_population()
        self._check_result_size(len(indices) * (len(self.design.names) + 1), "Request fewer ids")
        with enable_float64():
            _, betas, sigmas = zip(
                *population.sample_effects(self._observations.select_subjects(indices), indices),
                strict=True,
            )
        sigma = self._label_by_subject(np.hstack(sigmas), self.ids[indices])
        beta = population.unstandardize_coefficients(np.hstack(betas)).reshape(*sigma.shape, -1)
        variables = {"beta": ((*sigma.dims, "term"), beta), "sigma": sigma}
        return xr.Dataset(variables, {"term": self.posterior["term"]})

    @flag_table
    def predict(
        self,
        data: pd.DataFrame,
        *,
        kind: Literal["mean", "observation"] = "mean",
        given: pd.DataFrame | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Predict the outcome at each row of ``data``.

        A row with the id of a fitted subject is predicted from that subject's observations. A row
        with another id, or in a frame without ids, is predicted for a new subject.

        Parameters
        ----------
        kind
            The interval is for the subject's ``"mean"``, or for one new ``"observation"``.
        given
            Observed rows of new subjects, or of fitted ones in place of their fitted rows.

        Returns
        -------
        pandas.DataFrame
            ``row`` (the index of ``data``), ``estimate``, ``lower``, ``upper``, and whether the
            subject was ``known`` from any observation, in the order of ``data``.
        """
        validate_choice("kind", kind, ("mean", "observation"))
        tails, population = compute_interval_tails(level), self._build_population()
        ids, observations, fitted_indices = self.ids, self._observations, np.arange(len(self.ids))
        if given is not None:
            ids, observations, fitted_indices = merge_given_subjects(
                ids, observations, *self.design.read_observations(given)
            )
        targets = read_targets(self.design, ids, observations, data, needs_ids=given is not None)
        # Subjects from outside the fit share one stream, so that no row depends on the others.
        streams = np.append(fitted_indices, len(self.ids))
        streams = streams[targets.known_indices.clip(max=len(fitted_indices))]
        with enable_float64():
            estimate, lower, upper = population.predict_rows(
                targets, streams, has_noise=kind == "observation", tails=tails
            )
        is_known = targets.observations.row_counts[targets.row_subjects] > 0
        columns = {"estimate": estimate, "lower": lower, "upper": upper, "known": is_known}
        return pd.DataFrame({"row": targets.row_labels, **columns})

    def log_likelihood(self, data: pd.DataFrame | None = None) -> xr.DataArray:
        """Compute log p(y_i) at each draw, for each subject with an observed outcome.

        The subjects are the fitted ones, or those of ``data``, from its rows alone.
        """
        population = self._build_population()
        ids, observations = (
            (self.ids, self._observations) if data is None else self.design.read_observations(data)
        )
        indices = np.flatnonzero(observations.row_counts)
        if not indices.size:
            raise ValueError(f"The outcome {self.design.outcome!r} has no observed value.")
        self._check_result_size(len(indices), "Pass log_likelihood the rows of fewer subjects")
        with enable_float64():
            values = population.compute_log_likelihoods(observations.select_subjects(indices))
        return self._label_by_subject(values, ids[indices]).rename("log_likelihood")

    def loo(self) -> Any:
        """Estimate the leave-one-subject-out predictive density, with ArviZ."""
        return compute_loo(self.log_likelihood())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, with its observations, to one netCDF file."""
        header = {
            "formula": self.formula,
            "design": self.design.to_dict(),
            "is_proper": self._structure.is_proper,
            "seed": self._seed,
            "is_extended": self._is_detached or self._structure.extension is not None,
        }
        diagnostics, groups = file.pack_fit(self._estimate, self._observations, self.ids, self.mode)
        if self._signature:
            header["signature"] = [self._signature.digest, self._signature.environment]
            groups["signature"] = container.arrays_to_dataset(self._signature.outputs)
        container.write_file(
            path, self.KIND, header | diagnostics, {"posterior": self.posterior, **groups}
        )

    @classmethod
    def from_stored(cls, header: dict[str, Any], groups: dict[str, xr.Dataset]) -> Self:
        """Rebuild a fit from the contents of a file that `save` wrote."""
        design = LocationScaleDesign.from_dict(header["design"])
        estimate, observations, ids, mode = file.unpack_fit(header, groups)
        structure = LocationScaleStructure(header["is_proper"], None, design.added_terms)
        public = header["formula"], groups["posterior"], mode, ids, design
        private = structure, header["is_extended"], observations, estimate, header["seed"]
        if "signature" not in header:
            return cls(*public, *private)
        digest, environment = header["signature"]
        outputs = container.dataset_to_arrays(groups["signature"])
        return cls(*public, *private, Signature(digest, environment, outputs))

    def attach(self, model: Any) -> Self:
        """Return a copy with the functions of the extended ``model``: files hold no code.

        Raises
        ------
        ValueError
            If the formula, subject, priors or functions of ``model`` are not the fitted ones.
        """
        return replace(self, _structure=verify_model(self, model), _is_detached=False)

    def __getstate__(self) -> dict[str, Any]:
        """Omit functions that cannot be pickled, such as lambdas; `attach` restores them."""
        try:
            pickle.dumps(self._structure)
        except (pickle.PicklingError, AttributeError, TypeError):
            return vars(self._detach_extension())
        return vars(self)

    # Without these two, `copy` would use `__getstate__` and lose the functions.
    def __copy__(self) -> Self:
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, posterior=deepcopy(self.posterior), mode=deepcopy(self.mode))

    def _detach_extension(self) -> Self:
        """Omit the user's functions, as a file does."""
        structure = replace(self._structure, extension=None)
        return replace(self, _structure=structure, _is_detached=bool(self._structure.extension))

    @classmethod
    def from_estimate(
        cls,
        formula: str,
        problem: FitProblem,
        ids: pd.Index,
        estimate: PosteriorEstimate,
        seed: int,
    ) -> Self:
        """Label the draws of a new fit."""
        structure, _, design, observations, *_ = problem
        chain_count, draw_count, theta_size = estimate.thetas.shape
        thetas = np.vstack([estimate.mode, estimate.thetas.reshape(-1, theta_size)])
        values = map_in_batches(
            location_scale.unpack_theta, (structure, estimate.scaling), thetas, 512
        )
        dims = {"lam": ["term"], "omega": ["term", "term_other"], "nu": [], "tau": []}
        for name in structure.extension.parameters if structure.extension else ():
            dims[name] = [f"{name}_dim_{axis}" for axis in range(values[name].ndim - 1)]
        mode = {name: values[name][0] for name in dims}
        variables = {
            name: (
                ["chain", "draw", *parameter_dims],
                values[name][1:].reshape(chain_count, draw_count, *mode[name].shape),
            )
            for name, parameter_dims in dims.items()
        }
        terms = list(design.names)
        coords = {
            "chain": range(chain_count),
            "draw": range(draw_count),
            "term": terms,
            "term_other": terms,
        }
        posterior = xr.Dataset(variables, coords)
        fit = cls(
            formula, posterior, mode, ids, design, structure, False, observations, estimate, seed
        )
        signature = compute_signature(fit, structure) if structure.extension else None
        return replace(fit, _signature=signature)

    def __repr__(self) -> str:
        draws = self.posterior.stack(sample=("chain", "draw")).transpose("sample", ...)
        tau = draws["tau"].to_numpy()
        rows = {f"mean of {name}": draws["lam"].sel(term=name) for name in self.design.names}
        sds = np.sqrt(tau[:, None] * np.einsum("spp->sp", np.linalg.inv(draws["omega"])))
        rows |= {f"SD of {name}": sd for name, sd in zip(self.design.names, sds.T, strict=True)}
        rows |= {"typical sigma": np.sqrt(tau), "nu": draws["nu"]}
        rows |= {name: draws[name] for name in [*self.mode][4:] if draws[name].ndim == 1}
        table = pd.DataFrame(rows).quantile([0.5, 0.025, 0.975]).T
        row_counts = self._observations.row_counts
        return "\n".join(
            [
                f"Location-scale fit of {self.formula}: {len(row_counts):,} subjects, "
                f"{row_counts.sum():,} observations",
                self.verdict,
                table.set_axis(["median", "2.5%", "97.5%"], axis=1).to_string(
                    float_format="{:.4g}".format
                ),
            ]
        )

    def _build_population(self) -> PopulationPosterior:
        if self._is_detached:
            raise ValueError(
                "This needs the functions of the extended model, which were omitted when the fit "
                "was saved or pickled. Attach them first: fit = fit.attach(model)."
            )
        thetas = self._estimate.thetas
        flat = thetas.reshape(-1, thetas.shape[-1])
        return PopulationPosterior(self._structure, self._estimate.scaling, flat, self._seed)

    def _get_subject_indices(self, ids: Any) -> np.ndarray:
        return np.arange(len(self.ids)) if ids is None else locate_ids(self.ids, ids)

    def _label_by_subject(self, values: np.ndarray, ids: pd.Index) -> xr.DataArray:
        coords = {dim: self.posterior[dim].to_numpy() for dim in ("chain", "draw")}
        coords["subject"] = ids.rename("subject")
        return xr.DataArray(
            values.reshape([len(labels) for labels in coords.values()]), coords, tuple(coords)
        )

    def _check_result_size(self, values_per_draw: int, hint: str) -> None:
        # Joining the blocks' results makes a second copy.
        byte_count = 2 * 8 * values_per_draw * self.posterior["nu"].size
        check_memory(byte_count, "The result", f"{hint}, or fit with fewer draws=.")
