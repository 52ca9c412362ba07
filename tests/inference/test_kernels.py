"""Each Metropolis-Hastings ratio and Gibbs block against the oracle's joint density."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from clustglmm_jax._jax.variates import GENERATOR, RandomVariatePool, offset_key
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.kernels import (
    coefficients,
    collapsed,
    conjugate,
    covariance,
    metropolis,
    subjects,
    variances,
)
from clustglmm_jax.models import mixture
from clustglmm_jax.models.coordinates import Coordinates
from clustglmm_jax.models.state import update_evaluation
from tests.support.small_models import SamplerAdapter, build_small_oracle

pytestmark = pytest.mark.usefixtures("double")


def build_case(oracle):
    """Return one draw from the prior with its data, as a sample and as a sampler state."""
    rng, adapter = np.random.default_rng(0), SamplerAdapter(oracle)
    samples = oracle.draw_prior(rng, 50)
    index = next(k for k, labels in enumerate(samples["labels"]) if len(set(labels)) == 3)
    sample = {name: x[[index]] for name, x in samples.items()}
    outcomes = adapter.draw_incomplete_outcomes(rng, sample)
    template = adapter.build_template_chain(adapter.build_data(outcomes))
    data, state = jax.tree.map(
        lambda x: x[0], (adapter.build_data(outcomes), adapter.to_state(template, sample))
    )
    tuning, state = adapter.prepare_sweep(template, data, state)
    return SimpleNamespace(
        oracle=oracle,
        adapter=adapter,
        sample=sample,
        outcomes=outcomes,
        data=data,
        tuning=tuning,
        state=state,
        hyper=adapter.hyper,
        to_sample=lambda state: adapter.to_sample(
            jax.tree.map(lambda x: np.asarray(x)[None], state)
        ),
        log_joint=lambda sample: oracle.log_joint(sample, outcomes),
    )


@pytest.fixture(scope="module", params=["default", "clustglmm"])
def case(request):
    with jax.enable_x64(True):
        return build_case(
            build_small_oracle(["normal", "grade"], ("sigma",), request.param, subject_count=24)
        )


def create_variate_pool(seed=0):
    return RandomVariatePool(jax.random.key(seed, impl=GENERATOR), 500, 500)


def test_log_joint_changes_as_the_oracles_does(case):
    samples = case.oracle.draw_prior(np.random.default_rng(1), 4)
    template, differences = (
        case.adapter.build_template_chain(case.adapter.build_data(case.outcomes)),
        [],
    )
    for index in range(4):
        sample = {name: x[[index]] for name, x in samples.items()}
        state = jax.tree.map(lambda x: x[0], case.adapter.to_state(template, sample))
        scale, rates = sample["scale"][0], sample["rate"][0]
        # From the oracle's measure to that of `log_prior`. The second outcome has no rate.
        log_jacobian = np.log(sample["weights"]).sum() + np.log(sample["e0"] * rates[0])
        log_jacobian += np.log(np.diff(sample["cutpoints_grade"])).sum()
        log_jacobian += np.linalg.slogdet(scale)[1] * (2 if case.hyper.is_scale_full else 1)
        if not case.hyper.precision_rate:
            log_jacobian -= case.oracle._build_rate_prior().logpdf(rates[1])
        actual = jax.jit(mixture.log_joint)(case.data, case.hyper, state)
        differences.append(actual - case.log_joint(sample) - log_jacobian)
    np.testing.assert_allclose(differences, [differences[0]] * 4, atol=1e-8)


def test_marginal_log_prior_is_the_mean_over_the_hyperprior(case):
    structure, hyper = case.data.structure, case.hyper
    samples = case.oracle.draw_prior(np.random.default_rng(1), 100_000)

    @jax.jit
    def compute_ratios(parameters):
        def compute_density(e0, rate, scale):
            given = parameters._replace(e0=e0, precision_rate=rate, random_scale=scale[None])
            conditional = mixture.compute_conditional_log_prior(structure, hyper, given)
            return conditional + mixture.compute_log_normalizer(structure, hyper, given)

        densities = jax.vmap(compute_density)(samples["e0"], samples["rate"], samples["scale"])
        return jnp.exp(densities - mixture.compute_marginal_log_prior(structure, hyper, parameters))

    first = case.state.parameters
    second = first._replace(
        log_weights=np.log([0.9, 0.09, 0.01]),
        precision=first.precision**0.5,
        random_precision=4 * np.eye(3)[None],
    )
    ratios = np.array([compute_ratios(first), compute_ratios(second)])
    ratios /= ratios.mean()
    error = np.std(ratios[0] - ratios[1]) / np.sqrt(ratios.shape[1])
    assert error < 0.03
    assert abs(np.mean(ratios[0] - ratios[1])) < 4 * error


def test_consecutive_sweeps_and_gamma_calls_are_independent():
    def draw_variates(sweep):
        pool = RandomVariatePool(offset_key(jax.random.key(0, impl=GENERATOR), sweep), 3, 1)
        first, second = (pool.log_gamma(jnp.array([5.0]))[0] for _ in range(2))
        return jnp.concatenate([pool.uniform(1), pool.normal(1), first, second])

    draws = np.asarray(jax.jit(jax.vmap(draw_variates))(jnp.arange(20_000)))
    correlations = np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(8)
    assert abs(correlations).max() < 4.5 / len(draws) ** 0.5


def always_accept(uniform, log_ratio, accept_if_improved):
    return metropolis.AcceptanceInfo(jnp.ones_like(log_ratio, bool), log_ratio)


def sum_log_gaps(sample):
    return np.log(np.diff(sample["cutpoints_grade"])).sum()


def test_subject_acceptance_ratios_match_oracle(case, monkeypatch):
    monkeypatch.setattr(subjects, "accept_proposal", always_accept)
    monkeypatch.setattr(subjects, "_FALLBACK_PROBABILITY", 0.3)

    @jax.jit
    def run_move(data, tuning, state):
        normal = surrogate.compute_conditional(data, tuning.surrogate, state.parameters)
        return *subjects.move_subjects(create_variate_pool(), data, tuning, state)[:2], normal

    state, acceptance, (log_odds, roots, centers) = jax.tree.map(
        np.asarray, run_move(case.data, case.tuning, case.state)
    )
    proposal_choice = np.asarray(create_variate_pool().uniform(25))[:-1]

    def compute_log_weight(sample):
        """Divide the posterior by the density under which the chosen proposal is reversible."""
        joint = case.oracle.subject_log_prior(sample) + case.oracle.log_likelihood(
            sample, case.outcomes
        )
        surrogate_terms = []
        for i, (k, effects) in enumerate(
            zip(sample["labels"][0], sample["effects"][0], strict=True)
        ):
            root = roots[:, :, k, i]
            normal = stats.multivariate_normal(root.T @ centers[:, k, i], root.T @ root)
            surrogate_terms.append(log_odds[k, i] + normal.logpdf(effects))
        prior_terms = np.log(sample["weights"][0, sample["labels"][0]])
        return joint[0] - np.select(
            [proposal_choice < 0.3, proposal_choice > 0.7], [prior_terms, 0], surrogate_terms
        )

    assert len(set(np.digitize(proposal_choice, [0.3, 0.7]))) == 3
    expected = compute_log_weight(case.to_sample(state)) - compute_log_weight(case.sample)
    np.testing.assert_allclose(acceptance.log_ratio[:-1], expected, atol=1e-8)


def iterate_stages(case, module, move, monkeypatch):
    """Yield for each stage alone the sample after a step, and the change in its log-density."""

    def probe_stage(data, state, target, stage, accept_if_improved):
        def evaluate_at_length(length):
            shift = length * direction
            return target.log_density(shift, update_evaluation(data, target.apply_shift(shift)))

        normal = jnp.where(stage.is_pooled, stage.normal[0], stage.normal)
        direction = stage.step_size[:, None] * jnp.matvec(stage.basis, normal)
        densities, gradients = jax.lax.map(evaluate_at_length, jnp.array([0, 1, 1 + 1e-6]))
        slope_error = (densities[2] - densities[1]).sum() / 1e-6 - jnp.vdot(gradients[1], direction)
        results = (densities[1] - densities[0]).sum(), slope_error
        return update_evaluation(data, target.apply_shift(direction)), metropolis.AcceptanceInfo(
            *(jnp.full(3, x) for x in results)
        )

    monkeypatch.setattr(module, "take_newton_step", probe_stage)
    compiled = jax.jit(lambda *arguments: move(create_variate_pool(), *arguments))
    for steps in 0.5 * np.eye(len(case.tuning.step_sizes))[..., None].repeat(3, 2):
        state, (changes, slope_errors) = compiled(
            case.data, case.hyper, case.tuning._replace(step_sizes=steps), case.state
        )
        np.testing.assert_allclose(np.nan_to_num(slope_errors), 0, atol=1e-4)
        if change := np.nansum(changes[:, 0]):
            yield case.to_sample(state), change


def test_coefficient_moves_target_the_posterior(case, monkeypatch):
    stages = list(iterate_stages(case, coefficients, coefficients.move_coefficients, monkeypatch))
    assert len(stages) == 2
    for sample, change in stages:
        expected = (
            case.log_joint(sample)
            + sum_log_gaps(sample)
            - case.log_joint(case.sample)
            - sum_log_gaps(case.sample)
        )
        np.testing.assert_allclose(change, expected, atol=1e-8)


def test_coefficient_curvature_matches_dense_computation():
    """For a Gaussian outcome it is the prior precision plus Σᵢ Xᵢ'(σ²I + ZᵢΣZᵢ')⁻¹Xᵢ."""
    case = build_case(build_small_oracle(["normal"], ("sigma", "covariance"), subject_count=24))
    curvature, effects_jacobian = jax.jit(coefficients.compute_geometry)(
        case.data, case.hyper, case.tuning, case.state
    )

    priors = case.oracle.model.priors
    # Each of the three components has a third of the shared coefficient's prior precision.
    prior_variances = [priors.gaussian_cluster_sd**2] * 2 + [3 * priors.gaussian_fixed_sd**2]
    expected = np.tile(np.diag(np.reciprocal(prior_variances)), (3, 1, 1))
    observed = case.oracle.frame[~np.isnan(case.outcomes["normal"][0])].assign(intercept=1.0)
    for subject, rows in observed.groupby("id"):
        label = case.sample["labels"][0, subject]
        x, z = rows[["intercept", "x", "w"]].to_numpy(), rows[["intercept", "x"]].to_numpy()
        random_cov = case.sample["random_cov"][0, label]
        sigma = case.sample["sigma_normal"][0, label]
        weighted = np.linalg.solve(sigma**2 * np.eye(len(x)) + z @ random_cov @ z.T, x)
        expected[label] += x.T @ weighted
        np.testing.assert_allclose(
            effects_jacobian[..., subject], -random_cov @ z.T @ weighted, atol=1e-10
        )
    np.testing.assert_allclose(curvature, expected, atol=1e-10)


def test_covariance_moves_target_the_posterior_times_jacobian_and_haar_measure(case, monkeypatch):
    stages = list(iterate_stages(case, covariance, covariance.move_covariance, monkeypatch))
    assert len(stages) == (3 if case.oracle.model.priors.diagonal_scale else 2)
    for sample, change in stages:
        matrix = np.linalg.lstsq(case.sample["effects"][0], sample["effects"][0])[0].T
        (n, d), entries = sample["effects"][0].shape, abs(matrix.ravel()) > 1e-9
        power = n - (d + 1)  # the effects and Σ⁻¹
        if not np.allclose(sample["scale"], case.sample["scale"]):
            power += 2 if case.oracle.model.priors.diagonal_scale else d + 1
        left_multiplication = np.kron(matrix, np.eye(d))[entries][:, entries]
        measure = power * np.linalg.slogdet(matrix)[1] - np.linalg.slogdet(left_multiplication)[1]
        expected = case.log_joint(sample) - case.log_joint(case.sample) + measure
        np.testing.assert_allclose(change, expected, atol=1e-8)


def test_newton_acceptance_ratio_matches_dense_computation(case, monkeypatch):
    monkeypatch.setattr(metropolis, "accept_proposal", always_accept)
    rng, start = np.random.default_rng(0), case.state.parameters.coefficients
    basis, step = rng.normal(0, 0.3, (*start.shape, start.shape[1])), np.array([0.2, 1, 1.5])

    def compute_log_density(shift, _=None):
        return -((shift - 0.3) ** 4).sum(1), -4 * (shift - 0.3) ** 3

    def run_step(data, state):
        def apply_shift(shift):
            return state._replace(parameters=state.parameters._replace(coefficients=start + shift))

        return metropolis.take_newton_step(
            data, state, metropolis.ShiftTarget(apply_shift, compute_log_density), stage, False
        )

    def compute_log_proposal(old, new):
        slope, max_norm = np.vecmat(compute_log_density(old)[1], basis), 4 + start.shape[1] ** 0.5
        drift = (step * np.minimum(1, max_norm / np.linalg.norm(slope, axis=1)))[:, None] * slope
        whitened = np.matvec(np.linalg.inv(basis), new - old)
        return stats.norm.logpdf(whitened, drift, np.sqrt(step * (2 - step))[:, None]).sum(1)

    stage = metropolis.NewtonStage(
        basis, False, step, rng.normal(0, 0.5, start.shape), np.ones((2, 3))
    )
    state, acceptance = jax.jit(run_step)(case.data, case.state)
    old, new = np.zeros(start.shape), np.asarray(state.parameters.coefficients - start)
    expected = (
        compute_log_density(new)[0]
        - compute_log_density(old)[0]
        + compute_log_proposal(new, old)
        - compute_log_proposal(old, new)
    )
    np.testing.assert_allclose(acceptance.log_ratio, expected, atol=1e-8)


def test_collapsed_density_marginalizes_labels(case):
    rng, coordinates = np.random.default_rng(0), Coordinates(case.data.structure)
    z, start = rng.normal(size=(3, 1, 25)), np.asarray(coordinates.pack(case.state.parameters))
    compiled = jax.jit(lambda *arguments: collapsed._evaluate_point(*arguments))

    def evaluate_point(x, z=z):
        return jax.tree.map(
            np.asarray, compiled(case.data, case.hyper, case.tuning, case.state, z, x)
        )

    def flatten_parameters(x):
        sample = case.to_sample(case.state._replace(parameters=evaluate_point(x).parameters))
        coefficient_values = [
            sample[k].ravel() for k in sample if k.startswith(("beta", "fixed", "cutpoints"))
        ]
        precision = np.linalg.inv(sample["random_cov"][0])[np.tril_indices(3)]
        return np.concatenate(
            [
                sample["weights"][0, 1:],
                *coefficient_values,
                sample["sigma_normal"][0] ** -2,
                precision,
            ]
        )

    def compute_expected_density(x):
        point = evaluate_point(x)
        sample, terms = case.to_sample(case.state._replace(parameters=point.parameters)), []
        slopes = np.array(
            [
                evaluate_point(x, z + unit[:, None, None]).effects - point.effects
                for unit in np.eye(3)
            ]
        )
        for k in range(3):
            assigned = sample | {
                "labels": np.full((1, 24), k),
                "effects": point.effects[:, k, :-1].T[None],
            }
            joint = case.oracle.subject_log_prior(assigned) + case.oracle.log_likelihood(
                assigned, case.outcomes
            )
            terms.append(joint[0] + np.linalg.slogdet(slopes[:, :, k, :-1].T)[1])
        jacobian = [
            (flatten_parameters(x + h) - flatten_parameters(x - h)) / 2e-5
            for h in 1e-5 * np.eye(len(x))
        ]
        return (
            case.oracle.log_prior(sample)[0]
            + special.logsumexp(terms, 0).sum()
            + np.linalg.slogdet(jacobian)[1]
        )

    other = start + rng.normal(0, 0.2, len(start))
    assert evaluate_point(other).log_density - evaluate_point(start).log_density == pytest.approx(
        compute_expected_density(other) - compute_expected_density(start), abs=1e-6
    )
    slopes = [
        evaluate_point(other + h).log_density - evaluate_point(other - h).log_density
        for h in 1e-5 * np.eye(len(other))
    ]
    np.testing.assert_allclose(evaluate_point(other).gradient, np.divide(slopes, 2e-5), atol=1e-5)


def test_shape_acceptance_ratio_matches_oracle(monkeypatch):
    case = build_case(build_small_oracle(["jumpy"], ("sigma",), "clustglmm", subject_count=24))
    ratios = []

    def record_ratio(uniform, log_ratio, accept_if_improved):
        jax.debug.callback(ratios.append, log_ratio.sum())
        return always_accept(uniform, log_ratio, accept_if_improved)

    def compute_log_density(sample):
        return (
            case.log_joint(sample) + np.log(sample["nu_jumpy"] / sample["sigma_jumpy"] ** 2).sum()
        )

    monkeypatch.setattr(variances, "accept_proposal", record_ratio)
    state = jax.jit(lambda *x: variances.move_shapes(create_variate_pool(), *x))(
        case.data, case.hyper, case.state
    )
    expected = compute_log_density(case.to_sample(state)) - compute_log_density(case.sample)
    jax.effects_barrier()
    np.testing.assert_allclose(np.sum(ratios), expected, atol=1e-8)


def test_gibbs_blocks_and_e0_acceptance_ratio_match_oracle(case, monkeypatch):
    """Under a full conditional, the score has mean 0 and the Fisher information as variance."""
    monkeypatch.setattr(conjugate, "accept_proposal", always_accept)
    move = jax.vmap(
        lambda seed, *x: conjugate.move_conjugate(create_variate_pool(seed), *x),
        (0, None, None, None),
    )
    states, acceptance = jax.jit(move)(np.arange(3000), case.data, case.hyper, case.state)
    new, old = (
        case.adapter.to_sample(states),
        {k: x.repeat(3000, 0) for k, x in case.sample.items()},
    )

    priors, sizes = case.oracle.model.priors, np.bincount(case.sample["labels"][0])

    def compute_e0_log_density(e0):
        prior = stats.gamma.logpdf(e0, priors.e0_shape, scale=1 / priors.e0_rate) + np.log(e0)
        return prior + stats.dirichlet_multinomial.logpmf(sizes, e0[:, None].repeat(3, 1), 24)

    np.testing.assert_allclose(
        acceptance.log_ratio,
        compute_e0_log_density(new["e0"]) - compute_e0_log_density(old["e0"]),
        atol=1e-8,
    )

    # Each block, what it was conditioned on, and a flow through it with its log Jacobian.
    def tilt_weights(weights, t):
        tilted = weights * np.exp([t, 0, 0])
        tilted /= tilted.sum(1, keepdims=True)
        return tilted, np.log(tilted / weights).sum(1)

    def apply_congruence(matrix, t, row, column):
        change = np.eye(3)
        change[row, column] += np.expm1(t) if row == column else t
        return change @ matrix @ change.T

    is_diagonal = priors.diagonal_scale
    flows = [
        ("weights", new, tilt_weights),
        ("sigma_normal", new, lambda x, t: (x * np.exp([0, t, 0]), -2 * t)),
        ("random_cov", new, lambda x, t: (apply_congruence(x, t, 0, 0), -4 * t)),
        ("random_cov", new, lambda x, t: (apply_congruence(x, t, 2, 0), 0)),
        ("scale", old, lambda x, t: (apply_congruence(x, t, 1, 1), (2 if is_diagonal else 4) * t)),
        ("rate", old, lambda x, t: (x * np.exp([t, 0]), t))
        if is_diagonal
        else ("scale", old, lambda x, t: (apply_congruence(x, t, 0, 2), 0)),
    ]
    for name, given, flow in flows:
        moved = [flow(new[name], t) for t in (-1e-3, 0, 1e-3)]
        below, center, above = (
            case.log_joint(given | {name: x}) + jacobian for x, jacobian in moved
        )
        score, second_derivative = (above - below) / 2e-3, (above - 2 * center + below) / 1e-6
        for statistic in (score, score**2 + second_derivative):
            assert abs(statistic.mean()) < stats.norm.isf(1e-3 / 48) * stats.sem(statistic), name
