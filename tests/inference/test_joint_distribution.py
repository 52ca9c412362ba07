"""Geweke's (2004) test: sweeps that alternate with fresh data must leave the prior invariant.

Independent short chains start from the prior, so their variance gives exact standard errors.
"""

import jax
import numpy as np
import pytest
from scipy import stats

from clustglmm_jax._jax.variates import GENERATOR
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.kernels import collapsed, covariance, rescale
from clustglmm_jax.inference.tuning import ModeApproximations
from tests.support.small_models import SamplerAdapter, build_small_oracle

pytestmark = pytest.mark.extended

REPLICATE_COUNT, STEP_COUNT = 1500, 16
FALSE_POSITIVE_RATE = 1e-3  # of one test, over all its statistics

CASES = {
    "sigma and cutpoints vary": (
        ["normal", "count", "grade", "kind"],
        ("sigma", "cutpoints"),
        "default",
    ),
    "nothing varies": (["jumpy", "binary", "sloped_grade", "spread"], (), "clustglmm"),
    "covariance varies": (["jumpy", "spread", "successes"], ("sigma", "covariance"), "default"),
    "scale varies": (
        ["normal", "choice"],
        ("sigma", "covariance", "covariance_scale"),
        "clustglmm",
    ),
}


def add_jumps(hmc_parameters, structure):
    """Any modes leave the posterior invariant. These are close enough for jumps to be accepted."""
    size = len(hmc_parameters.basis)
    means = np.random.default_rng(0).normal(0, 0.1, (3, size))
    roots = np.array([0.93, 1, 1.08])[:, None, None] * np.eye(size) + 0.01 * np.tri(size, k=-1)
    return hmc_parameters._replace(modes=ModeApproximations(means, roots, np.linalg.inv(roots)))


def restrict_to_two_components(hmc_parameters, structure):
    """As in a sparse mixture: the move runs only while exactly two components are filled."""
    return hmc_parameters._replace(basis=0.3 * np.eye(collapsed.count_coordinates(structure, 2)))


COLLAPSED_VARIANTS = {
    "sigma and cutpoints vary": add_jumps,
    "nothing varies": restrict_to_two_components,
}


def compute_statistics(oracle, sample, outcomes):
    """Return names and values of statistics of the parameters, latent variables and densities."""
    statistics = {
        name: np.arcsinh(sample[name].reshape(len(sample["e0"]), -1))
        for name in sorted(sample.keys() - {"labels", "effects"})
    }
    sizes = (sample["labels"][..., None] == range(oracle.component_count)).sum(1)
    statistics |= {
        "log determinant": np.linalg.slogdet(sample["random_cov"])[1].reshape(len(sizes), -1),
        "sizes": sizes,
        "filled": (sizes > 0).sum(1, keepdims=True),
        "effects": np.arcsinh(sample["effects"]).mean(1),
        "size of effects": np.arcsinh(abs(sample["effects"])).mean(1),
        "prior": oracle.log_prior(sample)[:, None].clip(-200, 200),
        "subjects": oracle.subject_log_prior(sample).mean(1, keepdims=True),
        "likelihood": np.arcsinh(oracle.log_likelihood(sample, outcomes)).mean(1, keepdims=True),
    }
    names = [f"{name} {k}" for name, x in statistics.items() for k in range(x.shape[1])]
    values = np.hstack(list(statistics.values()))
    return names + [f"square of {name}" for name in names], np.hstack([values, values**2])


def find_drifted_statistics(oracle, replicate_count=REPLICATE_COUNT, modify_hmc_parameters=None):
    """Return the z-scores of the statistics whose means differ from those under the prior."""
    rng, adapter = np.random.default_rng(0), SamplerAdapter(oracle)
    prior = oracle.draw_prior(rng, 20 * replicate_count)
    names, expected = compute_statistics(
        oracle, prior, adapter.draw_incomplete_outcomes(rng, prior)
    )
    sample = oracle.draw_prior(rng, replicate_count)
    template = adapter.build_template_chain(
        adapter.build_data(adapter.draw_incomplete_outcomes(rng, sample))
    )
    if modify_hmc_parameters:
        template = template.replace_tuning(
            hmc=modify_hmc_parameters(template.tuning.hmc, adapter.structure)
        )

    @jax.jit
    @jax.vmap
    def run_sweep(seed, data, state):
        key = jax.random.wrap_key_data(seed, impl=GENERATOR)
        tuning, state = adapter.prepare_sweep(template, data, state)
        # With no leapfrog steps, the shear moves run instead.
        hmc_parameters = tuning.hmc._replace(step_count=3 * (seed[0] % 2).astype(int))
        return gibbs.run_sweep(key, data, adapter.hyper, tuning._replace(hmc=hmc_parameters), state)

    state, actual, acceptance_rates = adapter.to_state(template, sample), 0, []
    for _ in range(STEP_COUNT):
        outcomes = adapter.draw_incomplete_outcomes(rng, sample)
        seeds = rng.integers(2**32, size=(replicate_count, 2), dtype=np.uint32)
        state, step_info = run_sweep(seeds, adapter.build_data(outcomes), state)
        sample = adapter.to_sample(state)
        actual += compute_statistics(oracle, sample, outcomes)[1] / STEP_COUNT
        rates = (
            step_info.subjects_accepted,
            step_info.collapsed_accepted,
            *step_info.stages_accepted.swapaxes(0, 1),
        )
        acceptance_rates.append(
            [
                np.mean(rate[np.isfinite(rate)])
                for rate in map(np.asarray, rates)
                if np.isfinite(rate).any()
            ]
        )
    assert np.mean(acceptance_rates, axis=0).min() > 0.2, (
        "a move that is never accepted is not tested"
    )

    standard_errors = np.hypot(stats.sem(actual), stats.sem(expected)) + 1e-9
    z_scores = (actual.mean(0) - expected.mean(0)) / standard_errors
    limit = stats.norm.isf(FALSE_POSITIVE_RATE / 2 / len(z_scores))
    return {
        name: round(score, 1)
        for name, score in zip(names, z_scores, strict=True)
        if not abs(score) < limit
    }


@pytest.mark.parametrize("case", CASES)
def test_sweeps_preserve_joint_distribution(case, double, monkeypatch):
    monkeypatch.setattr(rescale, "_MIN_EFFECT_SIZE", -2)  # so that small effects are rescaled too
    assert (
        find_drifted_statistics(
            build_small_oracle(*CASES[case]), modify_hmc_parameters=COLLAPSED_VARIANTS.get(case)
        )
        == {}
    )


@pytest.mark.slow
@pytest.mark.parametrize("priors", ["default", "clustglmm"])
@pytest.mark.parametrize("case", CASES)
def test_sweeps_preserve_joint_distribution_with_more_replicates(case, priors, double):
    assert (
        find_drifted_statistics(
            build_small_oracle(*CASES[case][:2], priors), replicate_count=10 * REPLICATE_COUNT
        )
        == {}
    )


def test_missing_jacobian_is_detected(double, monkeypatch):
    monkeypatch.setattr(covariance, "_compute_haar_exponents", lambda group: 0)
    assert any(
        "log determinant" in name
        for name in find_drifted_statistics(build_small_oracle(["binary"], ()))
    )
