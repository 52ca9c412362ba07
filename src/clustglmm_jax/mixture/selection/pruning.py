"""Select the extensions that the data support, given the chosen partition."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from clustglmm_jax._arrays import stack_trees
from clustglmm_jax.design.dataset import PreparedDataset
from clustglmm_jax.inference import evidence, mode_search
from clustglmm_jax.inference.blocks import Block
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.runner import Distributed, Runner
from clustglmm_jax.mixture.selection.extensions import OutcomeExtension, count_columns
from clustglmm_jax.models import subject_variance
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Parameters, PriorArrays
from clustglmm_jax.models.state import State, build_membership

_MIN_LOG_BAYES_FACTOR = 3.0
_POISSON_LOG_DISPERSION = 20.0
_REMOVED_EFFECT_VARIANCE = 1e-10
_NU_GRID = np.linspace(-3.5, 2.5, 19)  # of log ν, in prior SDs
_NORMAL_NU = 1e6
_LOG_PRECISION_PRIOR_SD = 1.0
_EM_ITERATION_COUNT = 20


class ExtensionGains(NamedTuple):
    """Log-likelihood or log evidence that each extension of each outcome adds."""

    slopes: list[list[float]]  # in excess of the null distribution's upper bound
    overdispersion: list[float]
    # For Gaussian outcomes: without and with subject variances, for a shared and a varying σ.
    variance_models: Float[np.ndarray, "outcome 2 2"]


class _Reduction(NamedTuple):
    """A model without some random effects, or with a Poisson in place of a negative binomial."""

    is_removed: Bool[np.ndarray, " effect"]
    is_poisson: Bool[np.ndarray, " coefficient"]  # at the log dispersion


def measure_gains(
    runner: Runner,
    datasets: Sequence[PreparedDataset],
    chains: Distributed,
    extensions: Sequence[Sequence[OutcomeExtension]],
) -> list[ExtensionGains]:
    """Continue `chains`, and remove each extension in turn from the mean of the new draws.

    Each data set's gains are averaged over its chains.
    """
    reductions = list(map(_list_reductions, datasets, extensions))
    max_count = max(map(len, reductions))
    padded = [
        stack_trees([row + row[:1] * (max_count - len(row))] * runner.chain_count)
        for row in reductions
    ]
    nu_prior = np.array(datasets[0].priors.get_parameter_prior(subject_variance.NU))

    def measure_block(block: Block, chain: Chain, reductions: Sequence[_Reduction]) -> tuple:
        solution = mode_search.evaluate_mode(block, chain)
        mean = jax.device_get(solution.mean)
        full, *reduced_models = (
            jax.device_get(
                block.call(evidence.compute_marginal_likelihood, _apply_reduction(mean, x))[0]
            )
            for x in reductions
        )
        state = solution.chain.state
        return [full - x for x in reduced_models], block.call(
            compare_variance_models, state, shared=(nu_prior,)
        )

    results, by_member = [], runner.fetch(runner.map(measure_block, chains, runner.put(padded)))
    for dataset, dataset_extensions, reduced_models, (losses, variances) in zip(
        datasets, extensions, reductions, by_member, strict=True
    ):
        structure = dataset.layout.data.structure
        # Half a χ² with a degree of freedom for each entry of Σ: its mean plus three SDs.
        entry_counts = (
            np.array([x.is_removed.sum() for x in reduced_models[1:]]) * structure.effect_count
        )
        null_means = entry_counts * structure.count_copies("covariance") / 2
        gains = (
            x.mean() - bound
            for x, bound in zip(losses, null_means + 3 * np.sqrt(null_means), strict=False)
        )
        slopes = [[next(gains) for _ in extension.slopes] for extension in dataset_extensions]
        overdispersion = [next(gains) if x.overdispersion else -np.inf for x in dataset_extensions]
        results.append(ExtensionGains(slopes, overdispersion, variances.mean(0)))
    return results


def _list_reductions(
    dataset: PreparedDataset, extensions: Sequence[OutcomeExtension]
) -> list[_Reduction]:
    """Return the full model, then one without each slope, then one without each dispersion."""
    structure = dataset.layout.data.structure
    effects, coefficients = (
        np.arange(structure.effect_count),
        np.arange(structure.coefficient_count),
    )
    full, without_slope, without_dispersion = _Reduction(effects < 0, coefficients < 0), [], []
    for regression, slots, extension in zip(
        dataset.design.regressions, structure.outcomes, extensions, strict=True
    ):
        rows = dataset.select_observed_rows(regression).frame
        ends = [count_columns(extension.slopes[:k], rows) for k in range(len(extension.slopes) + 1)]
        effect_indices = np.array(slots.effects, int) - structure.coefficient_count
        copy_count = len(effect_indices) // max(len(regression.random.names), 1)
        for start, stop in pairwise(ends):
            is_removed = np.isin(effects, effect_indices[copy_count * start : copy_count * stop])
            without_slope.append(full._replace(is_removed=is_removed))
        if extension.overdispersion:
            is_poisson = coefficients == slots.coefficients[-1]
            without_dispersion.append(full._replace(is_poisson=is_poisson))
    return [full, *without_slope, *without_dispersion]


def prune_extensions(
    dataset: PreparedDataset,
    extensions: Sequence[OutcomeExtension],
    gains: ExtensionGains,
    *,
    may_vary_sigma: bool,
) -> tuple[list[OutcomeExtension], bool]:
    """Return the extensions that are needed, and whether σ should differ by cluster."""
    structure = dataset.layout.data.structure
    is_optional = np.array([extension.subject_variance for extension in extensions])
    has_subject_variance = np.array([slots.has_subject_variance for slots in structure.outcomes])
    base_evidence, extended_evidence = np.moveaxis(gains.variance_models, 1, 0)
    needs_subject_variance = np.where(
        is_optional[:, None],
        extended_evidence > base_evidence + _MIN_LOG_BAYES_FACTOR,
        has_subject_variance[:, None],
    )
    log_evidence = np.where(needs_subject_variance, extended_evidence, base_evidence)
    shared, varying = log_evidence[structure.has_sigma].sum(0)
    # Where variances differ within the clusters too, a cluster-specific σ would partition them.
    may_vary_sigma &= not (needs_subject_variance[:, 1] & structure.has_sigma).any()
    has_varying_sigma = "sigma" in structure.varying or (
        may_vary_sigma and varying > shared + _MIN_LOG_BAYES_FACTOR
    )
    pruned = []
    for index, extension in enumerate(extensions):
        # A term is kept with all before it, as a quadratic needs its linear term.
        slope_count = max(
            (k + 1 for k, gain in enumerate(gains.slopes[index]) if gain > 0), default=0
        )
        pruned.append(
            OutcomeExtension(
                extension.slopes[:slope_count],
                bool(is_optional[index] and needs_subject_variance[index, int(has_varying_sigma)]),
                bool(gains.overdispersion[index] > _MIN_LOG_BAYES_FACTOR),
            )
        )
    return pruned, bool(has_varying_sigma)


@jax.jit
def compare_variance_models(
    data: Data, hyper: PriorArrays, state: State, nu_prior: Float[Array, " 2"]
) -> Float[Array, "outcome 2 2"]:
    """Return `ExtensionGains.variance_models`, given the residuals of one state.

    ν is summed over a grid, and the log precision is integrated by Laplace's method.
    If a model is correct, the residuals of any one posterior draw follow it (Johnson 2007).
    """
    members = build_membership(data, state.labels)
    groups = jnp.vstack([members.sum(0), members])  # all subjects, and then each component
    nus = jnp.append(nu_prior[0] * jnp.exp(nu_prior[1] * _NU_GRID), _NORMAL_NU)

    def integrate_group(kernel: Array, counts: Array, weights: Array) -> Float[Array, " 2"]:
        """Return one group's log evidence without and with subject variances."""
        weights *= counts > 0
        subject_count = weights.sum() + 1e-9

        def integrate_precision(nu: Array) -> Array:
            def update_precision(_: Array, precision: Array) -> Array:  # EM
                shape, rate = subject_variance.compute_posterior(kernel, counts, precision, nu)
                return (weights @ counts + 1e-9) / (weights @ (-2 * kernel * shape / rate) + 1e-9)

            start = jnp.exp(
                weights @ jnp.log((counts + 1e-9) / (1e-30 - 2 * kernel)) / subject_count
            )
            precision = lax.fori_loop(0, _EM_ITERATION_COUNT, update_precision, start)
            information = weights @ (counts * nu / (nu + counts + 2)) / 2
            peak = weights @ subject_variance.compute_log_likelihood(kernel, counts, precision, nu)
            return peak - jnp.log1p(information * _LOG_PRECISION_PRIOR_SD**2) / 2

        values = lax.map(integrate_precision, nus)
        log_prior = jax.nn.log_softmax(-(_NU_GRID**2) / 2)
        return jnp.stack([values[-1], jax.nn.logsumexp(values[:-1] + log_prior)])

    def compare_outcome(outcome: tuple[Array, Array]) -> Float[Array, "2 2"]:
        values = lax.map(lambda weights: integrate_group(*outcome, weights), groups)
        return jnp.stack([values[0], values[1:].sum(0)], axis=1)

    kernels = jnp.where(
        data.structure.has_sigma[:, None], state.evaluation.unnormalized_log_prob, -1
    )
    return lax.map(compare_outcome, (kernels, data.counts))


def _apply_reduction(parameters: Parameters, reduction: _Reduction) -> Parameters:
    """Apply `reduction`, on the host and with any leading axes."""
    is_removed, is_poisson = (x[..., None, :] for x in reduction)
    removed_covariance = _REMOVED_EFFECT_VARIANCE * np.eye(is_removed.shape[-1])
    covariance = np.linalg.inv(parameters.random_precision)
    covariance = np.where(
        is_removed[..., None] | is_removed[..., None, :], removed_covariance, covariance
    )
    return parameters._replace(
        coefficients=np.where(is_poisson, _POISSON_LOG_DISPERSION, parameters.coefficients),
        random_precision=np.linalg.inv(covariance),
    )
