"""The pure JAX layer, against SciPy and against what losmix computes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpyro.distributions import biject_to
from numpyro.infer.util import log_density
from scipy import stats

from clustglmm_jax import mnix
from tests.support.location_scale_data import (
    LAM,
    OMEGA,
    assert_close,
    compute_multivariate_t_log_density,
    simulate_lines,
)
from tests.support.reference import load_dataset, load_reference_results

HYPER = mnix.Hyperparameters(LAM, OMEGA, 7.0, 0.6)


@pytest.fixture(scope="module")
def rows():
    data = simulate_lines(0, [1, 2, 5, 30])[0].sample(frac=1, random_state=0)
    return data["y"].to_numpy(), np.column_stack([np.ones(38), data["x"]]), data["id"].to_numpy()


def load_losmix_rows(name):
    if name == "example":
        data = load_dataset("mnix_example")
        return data["y"].to_numpy(), data[["x1", "x2", "x3"]].to_numpy(), data["id"].to_numpy()
    data = load_dataset("sleepstudy")
    X = np.column_stack([np.ones(len(data)), data["Days"]])
    return data["Reaction"].to_numpy(), X, data["Subject"].to_numpy()


def build_extension_objective():
    data = load_dataset("mnix_extension")
    y, t, ids = (data[name].to_numpy() for name in ("y", "t", "id"))
    x = data.groupby("id")["x"].first().to_numpy()

    def compute_objective(psi):
        X = jnp.column_stack([np.ones(len(t)), jnp.exp(-psi[0] * t)])
        hyper = mnix.from_psi(psi[1:])
        statistics = mnix.sufficient_statistics(y, X, ids)
        total = mnix.log_marginal(hyper._replace(nu=hyper.nu * x), statistics).sum()
        return -total - len(t) / 2 * np.log(2 * np.pi) - mnix.log_cholesky_prior(psi[3:-2])

    return compute_objective


@pytest.mark.parametrize("name", ["example", "sleepstudy", "extension"])
def test_objective_gradient_and_hessian_match_losmix(name):
    reference = load_reference_results(f"losmix_{name}")
    objective = (
        build_extension_objective()
        if name == "extension"
        else mnix.objective(*load_losmix_rows(name))
    )

    @jax.jit
    def compute_derivatives(psi):
        def compute_gradient(psi):
            value_and_gradient = jax.value_and_grad(objective)(psi)
            return value_and_gradient[1], value_and_gradient

        return jax.jacfwd(compute_gradient, has_aux=True)(psi)

    with jax.enable_x64(True):
        for point in reference["objective"]:
            hessian, (value, gradient) = compute_derivatives(np.array(point["psi"], dtype=float))
            assert_close(value, point["fn"], 1e-8)
            assert_close(value, point["independent_multivariate_t"]["fn"], 1e-8)
            assert_close(gradient, point["gr"], 1e-8)
            assert_close(hessian, point["he"], 1e-8)
        optimum = reference["local_optimum"]
        hessian, (value, gradient) = compute_derivatives(np.array(optimum["psi"]))
    assert_close(value, optimum["fn"], 1e-8)
    assert_close(np.linalg.inv(hessian), optimum["inverse_hessian"], 1e-8)
    assert np.abs(np.linalg.solve(hessian, gradient)).max() < 1e-8


@pytest.mark.parametrize("name", ["example", "sleepstudy"])
def test_transforms_and_updates_match_losmix(name):
    reference, (y, X, ids) = (
        load_reference_results(f"losmix_{name}")["basic_functions"],
        load_losmix_rows(name),
    )
    keys = ("lambda", "Omega", "nu", "tau")
    hyper = mnix.from_psi(reference["psi"])
    for value, key in zip(hyper, keys, strict=True):
        assert_close(value, reference["ivec_phi"][key], 1e-8)
    assert_close(mnix.to_psi(hyper), reference["vec_phi"], 1e-8)
    assert_close(mnix.to_log_cholesky(hyper.omega), reference["log_chol"], 1e-8)
    assert_close(mnix.from_log_cholesky(reference["log_chol"]), reference["ilog_chol"], 1e-8)
    assert_close(mnix.log_normaliser(hyper), reference["mnix_zeta"], 1e-8)
    assert mnix.log_cholesky_prior(reference["log_chol"]) == pytest.approx(reference["lchol_prior"])

    posterior = mnix.update(hyper, mnix.sufficient_statistics(y, X, ids))
    for subject in reference["mnix_post"]:
        index = np.searchsorted(np.unique(ids), subject["id"])
        for value, key in zip(posterior, keys, strict=True):
            assert_close(value[index], subject[key], 1e-8)
        assert_close(mnix.log_normaliser(posterior)[index], subject["zeta"], 1e-8)


@pytest.mark.slow
def test_optax_finds_the_optimum_of_losmix_on_the_objective():
    objective, solver = mnix.objective(*load_losmix_rows("example")), optax.lbfgs()

    def run_step(carry, _):
        psi, state = carry
        value, grad = optax.value_and_grad_from_state(objective)(psi, state=state)
        updates, state = solver.update(grad, state, psi, value=value, grad=grad, value_fn=objective)
        return (psi + updates, state), None

    with jax.enable_x64(True):
        (psi, _), _ = jax.lax.scan(run_step, (jnp.zeros(11), solver.init(jnp.zeros(11))), length=50)
    assert_close(psi, load_reference_results("losmix_example")["local_optimum"]["psi"], 1e-5)


@pytest.mark.parametrize("nu", [0.05, 7.0, 3000.0])
def test_marginal_is_multivariate_t(rows, nu):
    y, X, ids = rows
    hyper = HYPER._replace(nu=nu)
    expected = [
        compute_multivariate_t_log_density(y[ids == i], X[ids == i], *hyper) for i in range(4)
    ]
    assert_close(mnix.log_marginal(hyper, mnix.sufficient_statistics(*rows)), expected, 1e-10)


def test_marginal_is_accurate_for_extreme_parameters(rows):
    y, X, ids = rows
    statistics = mnix.sufficient_statistics(*rows)
    pooled = np.bincount(ids, stats.norm(X @ LAM, np.sqrt(0.6)).logpdf(y))
    limit = HYPER._replace(nu=1e20, omega=1e20 * OMEGA)
    assert_close(mnix.log_marginal(limit, statistics), pooled, 1e-10)
    # Adding 1e9 rounds y by 1e-7; y'y would have no digits left.
    shifted = mnix.sufficient_statistics(y + 1e9, X, ids)
    shifted_hyper = HYPER._replace(lam=LAM + np.array([1e9, 0]))
    assert_close(
        mnix.log_marginal(shifted_hyper, shifted), mnix.log_marginal(HYPER, statistics), 1e-6
    )


def test_update_obeys_bayes_rule(rows):
    y, X, _ = rows
    statistics, value = mnix.sufficient_statistics(y, X), np.array([0.3, -0.2, 1.7])
    likelihood = stats.norm(X @ value[:2], np.sqrt(value[2])).logpdf(y).sum()
    expected = mnix.MNIX(*HYPER).log_prob(value) + likelihood - mnix.log_marginal(HYPER, statistics)
    assert_close(mnix.MNIX(*mnix.update(HYPER, statistics)).log_prob(value), expected, 1e-10)


def test_predictive_is_the_ratio_of_marginals(rows):
    y, X, _ = rows
    posterior = mnix.update(HYPER, mnix.sufficient_statistics(y[:-1], X[:-1]))
    expected = compute_multivariate_t_log_density(
        y, X, *HYPER
    ) - compute_multivariate_t_log_density(y[:-1], X[:-1], *HYPER)
    assert_close(stats.t(*mnix.predictive(posterior, X[-1])).logpdf(y[-1]), expected, 1e-10)


def test_nix_accepts_scalars(rows):
    y, (lam, kappa, nu, tau) = rows[0], (0.5, 2.0, 4.0, 1.5)
    n = len(y)
    posterior = mnix.update(
        mnix.Hyperparameters(lam, kappa, nu, tau), mnix.sufficient_statistics(y)
    )
    squares = nu * tau + n * y.var() + n * kappa / (n + kappa) * (y.mean() - lam) ** 2
    expected = (kappa * lam + y.sum()) / (n + kappa), n + kappa, n + nu, squares / (n + nu)
    assert_close([field.item() for field in posterior], expected, 1e-12)
    assert mnix.MNIX(lam, kappa, nu, tau).event_shape == (2,)


def test_density_is_normal_times_inverse_gamma_for_each_of_a_batch():
    nus, value = np.array([0.7, 3.0, 40.0]), np.array([0.3, -0.2, 1.7])
    distribution = mnix.MNIX(LAM, OMEGA, nus, 0.6)
    expected = stats.invgamma(nus / 2, scale=nus * 0.6 / 2).logpdf(value[2])
    expected += stats.multivariate_normal(LAM, value[2] * np.linalg.inv(OMEGA)).logpdf(value[:2])
    assert distribution.batch_shape == (3,)
    assert_close(distribution.log_prob(value), expected, 1e-12)


def test_draws_follow_the_distribution():
    key, shape = jax.random.key(0), (20_000,)
    beta, sigma = mnix.simulate(key, HYPER, shape)
    standard = (beta - LAM) / sigma[:, None] @ np.linalg.cholesky(OMEGA)
    assert stats.kstest(7 * 0.6 / sigma**2, stats.chi2(7).cdf).pvalue > 1e-3
    for direction in ([1, 0], [0, 1], [0.6, 0.8]):
        assert stats.kstest(standard @ direction, "norm").pvalue > 1e-3
    assert_close(mnix.MNIX(*HYPER).sample(key, shape), np.column_stack([beta, sigma**2]), 1e-12)


def test_support_maps_to_unconstrained_values():
    transform, unconstrained = biject_to(mnix.MNIX.support), jnp.array([-1.0, 2.0, -3.0])
    assert mnix.MNIX.support(transform(unconstrained))
    assert not mnix.MNIX.support(unconstrained)
    assert_close(transform.inv(transform(unconstrained)), unconstrained, 1e-6)
    expected = np.linalg.slogdet(jax.jacfwd(transform)(unconstrained))[1]
    assert_close(
        transform.log_abs_det_jacobian(unconstrained, transform(unconstrained)), expected, 1e-6
    )


def test_marginal_is_a_factor_in_a_single_precision_numpyro_model(rows):
    y, X, ids = rows
    statistics = mnix.sufficient_statistics(*rows)

    def model(tau):
        numpyro.factor("y", mnix.log_marginal(HYPER._replace(tau=tau), statistics).sum())

    def compute_expected(tau):
        return sum(
            compute_multivariate_t_log_density(y[ids == i], X[ids == i], *HYPER[:3], tau)
            for i in range(4)
        )

    value_and_gradient = jax.jit(
        jax.value_and_grad(lambda tau: log_density(model, (tau,), {}, {})[0])
    )
    value, gradient = value_and_gradient(0.9)
    assert value.dtype == np.float32
    assert_close(value, compute_expected(0.9), 1e-5)
    assert_close(
        gradient, (compute_expected(0.9 + 1e-5) - compute_expected(0.9 - 1e-5)) / 2e-5, 1e-4
    )


def test_concrete_calls_use_float64_without_changing_config(rows):
    assert mnix.objective(*rows)(np.zeros(7)).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mnix.sufficient_statistics([1, 2], [[1]]), r"y has shape \(2,\), X \(1, 1\)"),
        (lambda: mnix.sufficient_statistics([1, np.nan]), "y is missing .* row 1"),
        (lambda: mnix.sufficient_statistics([1, 2], None, [1, None]), "id 'subject' is missing"),
        (lambda: mnix.objective([1, 2], [[1], [1]], [1, 2])([0] * 5), "need 4 entries"),
        (lambda: mnix.from_psi([0] * 5), "psi has 5 entries"),
        (lambda: mnix.MNIX(LAM, np.eye(3), 1, 1), r"must end in \(p,\) and \(p, p\)"),
        (lambda: mnix.MNIX(LAM, -OMEGA, 1, 1), "positive definite"),
        (lambda: mnix.log_normaliser(HYPER._replace(nu=0)), "nu must be positive"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
