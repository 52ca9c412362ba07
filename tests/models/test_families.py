"""The families' densities and means against SciPy, and a family from outside the package."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import t
from scipy import integrate, special, stats

import clustglmm_jax as cg
from clustglmm_jax._jax.precision import call_on_host
from clustglmm_jax.models.families import FAMILIES, Family, FamilyParameter, register_family


class ExternalStudentT(Family):
    name, support, has_scaled_response = "external_t", "real", True
    parameters = (
        FamilyParameter("scale", "positive", 0.5, 1.0, has_response_unit=True),
        FamilyParameter("df", "positive", 8.0, 1.0, varies_with="covariance"),
    )

    def compute_unnormalized_log_prob(self, y, eta):
        return t.logpdf(y, jnp.exp(eta[2]), eta[0], jnp.exp(eta[1]))

    def compute_mean(self, eta):
        return eta[0]

    def sample(self, rng, eta, sigma, trials):
        return eta[0] + np.exp(eta[1]) * rng.standard_t(np.exp(eta[2]))

    def estimate_predictors(self, y):
        return y


TRUTH = {
    "weights": [0.6, 0.4],
    "beta_y": [[500, 30], [400, -30]],
    "scale_y": [20, 40],
    "df_y": 5,
    "random_cov": [[30**2]],
}
VISITS = pd.DataFrame({"id": np.arange(150).repeat(6), "time": np.tile(np.arange(6), 150)})


@pytest.fixture(scope="module")
def model():
    register_family(ExternalStudentT())
    yield cg.Model({"y": cg.Outcome("external_t", cluster="time")}, subject="id", clusters=2)
    del FAMILIES["external_t"]


@pytest.mark.parametrize("name", ["bernoulli", "ordinal", "categorical", "negative_binomial"])
def test_marginal_mean_equals_numerical_integration(name):
    eta, sd = np.array([[1.5, -2.0], [0.3, -4.0]])[: 1 + (name != "bernoulli")], np.array([0.5, 3])

    def compute_integrand(z):
        shifted = eta + sd * z
        means = {
            "ordinal": -np.diff(special.expit(shifted), axis=0, prepend=1, append=0),
            "categorical": special.softmax(np.insert(shifted, 0, 0, axis=0), axis=0),
            "bernoulli": special.expit(shifted[0]),
            "negative_binomial": np.exp(shifted[0]),
        }
        return means[name] * stats.norm.pdf(z)

    actual = call_on_host(FAMILIES[name].compute_marginal_mean, eta, sd)
    expected, _ = integrate.quad_vec(compute_integrand, -12, 12)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "binomial", "ordinal", "categorical"])
def test_mean_and_normalizer_are_traceable_and_equal_on_the_host(name, double):
    family, eta = FAMILIES[name], np.array([[1.5, -2.0], [0.3, -4.0]])
    counts = np.array([0.0, 3.0]), np.array([2.0, 7.0])
    for method, arrays in ((family.compute_mean, [eta]), (family.compute_log_normalizer, counts)):
        on_host = method(*arrays)
        assert isinstance(on_host, np.ndarray)
        np.testing.assert_allclose(jax.jit(method)(*arrays), on_host, atol=1e-7)


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="'poisson' is already registered"):
        register_family(FAMILIES["poisson"])


def test_declared_parameters_are_printed_and_validated(model):
    assert "df: log-normal, median 8, log SD 1" in repr(model)
    with pytest.raises(ValueError, match=r"params\['df_y'\] must be positive"):
        model.simulate(VISITS, TRUTH | {"df_y": -1})


@pytest.mark.extended
def test_an_external_family_fits_predicts_and_classifies(model, tmp_path):
    data, labels = model.simulate(VISITS, TRUTH)
    fit = model.fit(data, progress=False)
    assert fit.converged
    for name in ("beta_y", "scale_y", "df_y"):
        draws = fit.posterior[name]
        z_scores = (draws.mean(["chain", "draw"]) - TRUTH[name]) / draws.std(["chain", "draw"])
        assert abs(z_scores).max() < stats.norm.isf(1e-3 / 2 / 7), name
    assert fit.classify(data).assignments["cluster"].tolist() == labels.tolist()

    predicted = fit.predict(pd.DataFrame({"time": [2]}), "y", draws=10**4)["estimate"]
    np.testing.assert_allclose(
        predicted, fit.posterior["beta_y"].mean(["chain", "draw"]).data @ [1, 2]
    )

    subject = data[data["id"] == 0]

    def compute_density(effect):
        means = np.array(TRUTH["beta_y"]) @ [np.ones(6), subject["time"]] + effect
        rows = stats.t.pdf(subject["y"].to_numpy(), 5, means, np.c_[TRUTH["scale_y"]])
        return rows.prod(1) @ TRUTH["weights"] * stats.norm.pdf(effect, 0, 30)

    expected = np.log(integrate.quad(compute_density, -300, 300, epsabs=0)[0])
    assert model.log_likelihood(subject, TRUTH, nodes=60).item() == pytest.approx(
        expected, abs=1e-4
    )
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(cg.load(tmp_path / "fit.nc").summary(), fit.summary())
