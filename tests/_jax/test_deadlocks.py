"""Conditions under which XLA would deadlock are absent, or raise an error."""

import multiprocessing
import sys

import jax
import numpy as np
import pytest

import clustglmm_jax as cg
from clustglmm_jax._jax import linalg
from clustglmm_jax._jax.variates import GENERATOR
from clustglmm_jax.inference import gibbs
from tests.support.small_models import SamplerAdapter, build_small_oracle


@pytest.mark.usefixtures("double")
def test_sweep_calls_no_lapack_routine():
    adapter = SamplerAdapter(
        build_small_oracle(["normal", "grade"], ("sigma", "cutpoints", "covariance"))
    )
    rng = np.random.default_rng(0)
    data = adapter.build_data(
        adapter.draw_incomplete_outcomes(rng, adapter.oracle.draw_prior(rng, 1))
    )
    chain, data = adapter.build_template_chain(data), jax.tree.map(lambda x: x[0], data)
    arguments = jax.random.key(0, impl=GENERATOR), data, adapter.hyper, chain.tuning, chain.state
    assert "lapack" not in jax.jit(gibbs.run_sweep).lower(*arguments).as_text()
    assert "lapack" in jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2)).as_text()


@pytest.mark.usefixtures("double")
@pytest.mark.parametrize("size", [3, 80])
def test_cholesky_factors_and_determinants_match_lapack(size):
    factors = np.random.default_rng(0).normal(0, 1e5, (2, size, 2 * size))
    matrices = factors @ factors.mT
    expected = np.linalg.cholesky(matrices)
    np.testing.assert_allclose(linalg.compute_cholesky_factors(matrices), expected, atol=1e-6)
    log_determinants = 2 * linalg.compute_half_log_det(matrices)
    np.testing.assert_allclose(log_determinants, np.linalg.slogdet(matrices)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_raises_an_error_that_names_spawn(survey, survey_model, survey_fit, tmp_path):
    location_scale = cg.LocationScale("salary ~ years", subject="person")
    calls = [
        (survey_model.fit, survey),
        (survey_model.fit_many, {"a": survey}),
        (survey_fit.resume, 10),
        (survey_fit.classify, survey),
        (location_scale.fit, survey),
        (location_scale.fit_many, {"a": survey}),
    ]

    def run_calls():
        for function, argument in calls:
            with pytest.raises(RuntimeError, match="spawn"):
                function(argument)
        survey_fit.save(tmp_path / "fit.nc")  # these calls need no JAX backend
        cg.load(tmp_path / "fit.nc").predict(survey[:3], "outlook")

    worker = multiprocessing.get_context("fork").Process(target=run_calls)
    worker.start()
    worker.join(timeout=120)
    worker.kill()
    assert worker.exitcode == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fit_with_many_cluster_parameters_returns():
    rng, data = np.random.default_rng(0), cg.datasets.survey(100)
    model = cg.Model(
        {"y": cg.Outcome("ordinal", cluster="years")}, subject="person", max_clusters=10
    )
    fit = model.fit(data.assign(y=rng.integers(31, size=len(data))), draws=100, progress=False)
    assert fit.raw["cutpoints_y"].shape == (4, 100, 10, 30)
