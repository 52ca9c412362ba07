"""The marginal log posterior of a vector, and the example that maximizes it with optax."""

import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import clustglmm_jax as cg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OUTCOMES = {
    "salary": cg.Outcome("gaussian", cluster="years", subject_variance=True),
    "outlook": cg.Outcome("ordinal", cluster="years"),
}
MODEL = cg.Model(OUTCOMES, subject="person", clusters=1)


@pytest.fixture(scope="module")
def data():
    return cg.datasets.survey(100)


@pytest.fixture(scope="module")
def log_density(data):
    return MODEL.log_density(data, progress=False)


@pytest.mark.parametrize("options", [{}, {"max_clusters": 3}])
def test_log_density_without_cluster_count_raises(data, options):
    with pytest.raises(ValueError, match="clusters=K"):
        cg.Model(OUTCOMES, subject="person", **options).log_density(data)


@pytest.mark.extended
def test_to_vector_inverts_to_params(log_density):
    vector = np.random.default_rng(0).normal(log_density.initial_vector, 0.3)
    np.testing.assert_allclose(log_density.to_vector(log_density.to_params(vector)), vector)


@pytest.mark.extended
def test_wrong_vector_shape_and_float32_tracing_raise(log_density):
    with pytest.raises(ValueError, match=r"vector has shape \(2,\)"):
        log_density(np.zeros(2))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(log_density)(log_density.initial_vector)


@pytest.mark.extended
def test_gradient_has_mean_zero_under_the_samplers_posterior(data, log_density, double):
    """This identity holds only if the prior and the Jacobians are right too."""
    posterior = MODEL.fit(data, draws=2000, progress=False).posterior.thin(draw=4)
    vectors = [
        log_density.to_vector(dict(posterior.isel(chain=chain, draw=draw)))
        for chain, draw in np.ndindex(4, 500)
    ]
    gradients = np.array(jax.lax.map(jax.grad(log_density), np.array(vectors)))
    batch_means = gradients.reshape(40, 50, -1).mean(1)
    assert stats.ttest_1samp(batch_means, 0).pvalue.min() > 1e-3 / gradients.shape[1]


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of ArviZ 0.23
def test_example_finds_a_mode_and_its_hessian(double):
    try:
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/arviz_and_optax.py"))
    finally:
        jax.config.update("jax_enable_x64", False)  # the example sets it for the process
    plt.close("all")
    assert set(example["comparison"].index) == {"clusters=1", "clusters=2"}
    mode, compute_gradient = example["mode"], jax.jit(jax.grad(example["compute_loss"]))
    np.testing.assert_allclose(compute_gradient(mode), 0, atol=1e-5)
    differences = [
        (compute_gradient(mode + step) - compute_gradient(mode - step)) / 2e-5
        for step in 1e-5 * np.eye(len(mode))
    ]
    np.testing.assert_allclose(np.linalg.inv(example["covariance"]), differences, atol=1e-4)
