"""`assert_same_posterior` on synthetic draws."""

import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

from clustglmm_jax.posterior.diagnostics import summarize_posterior
from tests.support.posteriors import assert_same_posterior

pytestmark = pytest.mark.quick

DISTRIBUTIONS = {
    "normal": stats.norm(),
    "exponential": stats.expon(),
    "log-normal": stats.lognorm(1),
    "student": stats.t(4),
}


def summarize_chains(rng, distribution, *, scale=1, shift=0, parameter_count=1):
    """Summarize four AR(1) chains with this marginal, standardized and then scaled and shifted."""
    noise = rng.normal(0, np.sqrt(1 - 0.5**2), (4, 2050, parameter_count))
    normal = signal.lfilter([1], [1, -0.5], noise, axis=1)[:, 50:]
    draws = (distribution.ppf(stats.norm.cdf(normal)) - distribution.mean()) / distribution.std()
    return summarize_posterior(
        xr.Dataset({"x": (("chain", "draw", "index"), shift + scale * draws)})
    )


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_equal_posteriors_pass(name):
    rng = np.random.default_rng(0)
    assert_same_posterior(
        *(summarize_chains(rng, DISTRIBUTIONS[name], parameter_count=20) for _ in range(2))
    )


@pytest.mark.parametrize(
    ("first", "second", "options", "statistic"),
    [
        ("normal", "normal", {"scale": 1.5}, "log_sd"),
        ("exponential", "exponential", {"scale": 1.5}, "log_sd"),
        ("normal", "normal", {"shift": 0.3}, "mean"),
        ("normal", "exponential", {}, "lower"),  # equal means and SDs
    ],
)
def test_different_posteriors_fail(first, second, options, statistic):
    rng = np.random.default_rng(0)
    reference = summarize_chains(rng, DISTRIBUTIONS[first])
    other = summarize_chains(rng, DISTRIBUTIONS[second], **options)
    with pytest.raises(AssertionError, match=statistic):
        assert_same_posterior(reference, other)
