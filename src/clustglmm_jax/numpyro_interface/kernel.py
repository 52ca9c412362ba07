"""NumPyro's HMCGibbs for a model that contains mixtures, and the checks of its validity."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import NUTS, HMCGibbs, init_to_uniform
from numpyro.ops.provenance import eval_provenance

from clustglmm_jax.inference import sites
from clustglmm_jax.models.state import build_subject_vectors
from clustglmm_jax.numpyro_interface.gibbs_form import get_start_site
from clustglmm_jax.numpyro_interface.mixture import MixtureCall, mixture_calls

SiteValues = dict[str, Array]


@dataclass(frozen=True, eq=False)
class GibbsModel:
    """A NumPyro model that calls `Mixture.sample`, with the arguments of HMCGibbs.

    Attributes
    ----------
    model
        The user's model, with its arguments bound.
    initial_values
        Values of the Gibbs sites, from the pilot's first chain. Without ``init_params``, each chain
        gets a separate start.
    """

    _model: Callable[[], Any]
    initial_values: SiteValues
    _start_counts: dict[str, int]  # by the site that holds the index of a mixture's start

    def model(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            raise ValueError(
                "The model has its arguments from hmc_gibbs(model, *args). Do not pass them again."
            )
        with _record_mixture_calls():
            return self._model()

    @property
    def gibbs_sites(self) -> list[str]:
        return list(self.initial_values)

    def gibbs_fn(
        self, rng_key: PRNGKeyArray, gibbs_sites: SiteValues, hmc_sites: SiteValues
    ) -> SiteValues:
        """Run one sweep of each mixture, given the user's sites."""
        _, calls = _trace_model(self._model, gibbs_sites | hmc_sites)
        updated: SiteValues = {}
        for key, (mixture, data, values) in zip(
            jax.random.split(rng_key, len(calls)), calls, strict=True
        ):
            updated |= sites.flatten_sites(mixture.name, mixture.updater.update(key, data, values))
        return updated

    def kernel(self, **options: Any) -> HMCGibbs:
        """Return the kernel for NumPyro's MCMC. `options` are passed to NUTS."""
        return _RoundRobinKernel(self, NUTS(self.model, **options))


class _RoundRobinKernel(HMCGibbs):
    """Gives sequential chains the pilot's starts in turn, where HMCGibbs draws them at random.

    NumPyro passes a chain's key but not its index, so distinct keys are numbered in call order.
    Parallel chains have one traced key, and keep the random start.
    """

    def __init__(self, gibbs_model: GibbsModel, inner_kernel: NUTS) -> None:
        super().__init__(inner_kernel, gibbs_model.gibbs_fn, gibbs_model.gibbs_sites)
        self._start_counts = gibbs_model._start_counts
        self._chain_indices: dict[bytes, int] = {}

    def init(self, rng_key: PRNGKeyArray, *args: Any, **kwargs: Any) -> Any:
        starts = {}
        if not isinstance(rng_key, jax.core.Tracer):
            key_bytes = jax.random.key_data(rng_key).tobytes()
            index = self._chain_indices.setdefault(key_bytes, len(self._chain_indices))
            starts = {site: jnp.array(index % count) for site, count in self._start_counts.items()}
        with handlers.substitute(data=starts):
            return super().init(rng_key, *args, **kwargs)


def hmc_gibbs(model: Callable[..., Any], *args: Any, **kwargs: Any) -> GibbsModel:
    """Check a NumPyro model that contains mixtures, and prepare it for HMCGibbs.

    Parameters
    ----------
    model, args, kwargs
        A model that calls `Mixture.sample` once for each mixture, and its arguments.

    Raises
    ------
    ValueError
        If a density or a link depends on a mixture's sites other than through its `factor`.
        The mixture's moves would ignore that term, and sample the wrong posterior.
    """

    def run_bound_model() -> Any:
        return model(*args, **kwargs)

    _, calls = _trace_model(run_bound_model, {})
    if not calls:
        raise ValueError("The model never calls a mixture's sample(). Use NUTS on it directly.")
    start_counts = {get_start_site(call.mixture.name): len(call.mixture.starts) for call in calls}
    trace, calls = _trace_model(run_bound_model, dict.fromkeys(start_counts, jnp.array(0)))
    latent = {
        name: site["value"]
        for name, site in trace.items()
        if site["type"] == "sample" and not site["is_observed"]
    }
    initial_values: SiteValues = {}
    for call in calls:
        mixture_sites = sites.flatten_sites(call.mixture.name, call.values)
        _check_handlers(trace, call.mixture.name, mixture_sites)
        _check_dependencies(run_bound_model, latent, call.mixture.name, mixture_sites)
        initial_values |= mixture_sites
    return GibbsModel(run_bound_model, initial_values, start_counts)


@contextmanager
def _record_mixture_calls() -> Iterator[list[MixtureCall]]:
    calls: list[MixtureCall] = []
    token = mixture_calls.set(calls)
    try:
        yield calls
    finally:
        mixture_calls.reset(token)


def _trace_model(
    model: Callable[[], Any], values: SiteValues
) -> tuple[dict[str, Any], list[MixtureCall]]:
    """Run the model at `values`, hidden from outer handlers. Other sites get initial values."""

    def get_site_value(site: dict[str, Any]) -> Any:
        if site.get("name") in values or isinstance(site.get("fn"), sites.PlaceholderDistribution):
            return values.get(site["name"])
        return init_to_uniform(site)  # as NUTS does, since a prior may be improper

    with _record_mixture_calls() as calls, handlers.block():
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=get_site_value)
        return handlers.trace(seeded).get_trace(), calls


def _check_dependencies(
    model: Callable[[], Any], latent: SiteValues, name: str, mixture_sites: SiteValues
) -> None:
    def evaluate_densities(**values: Array) -> dict[str, Any]:
        trace, calls = _trace_model(model, latent | values)
        terms: dict[str, Any] = {
            f"The site {key!r}": (site["fn"].log_prob(site["value"]), site["scale"])
            for key, site in trace.items()
            if site["type"] == "sample" and key not in mixture_sites and key != f"{name}.density"
        }
        for mixture, data, _ in calls:  # a factor may depend on the mixture only via its argument
            state = mixture.updater.chain.state
            factor = data.factor and data.factor(state.labels, build_subject_vectors(data, state))
            terms[f"A link of {mixture.name!r}"] = data.stacks, data.log_odds, factor
        return terms

    for description, sources in eval_provenance(evaluate_densities, **mixture_sites).items():
        if any(jax.tree.leaves(sources)):
            raise ValueError(
                f"{description} depends on the clusters or effects of {name!r}, which that "
                "mixture's moves would ignore. Compute that log-likelihood in its factor= instead."
            )


def _check_handlers(trace: dict[str, Any], name: str, mixture_sites: SiteValues) -> None:
    """Raise if a handler alters the mixture's sites, since the moves use the unaltered density."""
    for key in [*mixture_sites, f"{name}.density"]:
        site = trace.get(key)
        if (
            site is None
            or site["scale"] is not None
            or site["is_observed"] == (key in mixture_sites)
        ):
            raise ValueError(
                f"A handler scales, renames, hides or conditions the site {key!r}, which the "
                "mixture's moves would ignore. Call sample() outside it. For a prefix, use "
                "to_numpyro(name=); for known labels, logits of -inf; to scale, marginal()."
            )
