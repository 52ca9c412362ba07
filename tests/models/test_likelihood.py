"""Marginal log-likelihoods, against other packages' values and against brute force."""

import itertools

import jax
import jax.flatten_util
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import clustglmm_jax as cg
from clustglmm_jax.design.variables import from_data_scale
from clustglmm_jax.inference.quadrature import build_grid_rule
from clustglmm_jax.models.marginal import ClusterParameters, compute_log_marginal
from clustglmm_jax.posterior.classification import compute_cluster_posteriors
from clustglmm_jax.posterior.likelihood import build_new_data_layout
from tests.support.known import build_fit_at_parameters, get_raw_draw
from tests.support.oracle import Oracle, simulate_visits
from tests.support.reference import load_dataset, load_reference_results
from tests.support.small_models import OUTCOMES, PRIORS

TOLERANCE = 0.1  # of the total, at default settings
GLMMS = {  # the outcome, the subject, and the model
    "binary_pbc910": ("spiders", "id", cg.Outcome("bernoulli", cluster="month")),
    "binomial_cbpp": (
        "incidence",
        "herd",
        cg.Outcome("binomial", cluster="C(period)", trials="size"),
    ),
    "ordinal_respdis": ("y", "id", cg.Outcome("ordinal", cluster="trt + visit")),
    "ordinal_wine": ("rating", "judge", cg.Outcome("ordinal", cluster="temp + contact")),
    "poisson_epil": ("y", "subject", cg.Outcome("poisson", cluster="lbase * trt + lage + V4")),
    "poisson_epil_offset": (
        "y",
        "subject",
        cg.Outcome("poisson", cluster="trt + period", offset="log_base"),
    ),
    "poisson_epil_slope": (
        "y",
        "subject",
        cg.Outcome("poisson", cluster="lbase + trt + t", random="t"),
    ),
}


def mark_slow_except(names, *fast_names):
    """Each model takes seconds to compile, so the default suite has one of each kind."""
    return [
        pytest.param(name, marks=[] if name in fast_names else pytest.mark.slow) for name in names
    ]


@pytest.mark.parametrize(
    "name", mark_slow_except(GLMMS, "binary_pbc910", "ordinal_wine", "poisson_epil_slope")
)
def test_every_rule_matches_lme4_and_ordinal(name):
    reference, (y, subject, outcome) = load_reference_results(f"glmm_{name}"), GLMMS[name]
    data = load_dataset(reference["data"].removesuffix(".csv"))
    if "epil" in name:
        data = data.assign(log_base=np.log(data["base"] / 4), t=(data["period"] - 2.5) / 5)
    model = cg.Model({y: outcome}, subject=subject, clusters=1)
    for fit in reference.get("fits", [reference]):
        params = {
            "weights": [1],
            f"beta_{y}": [list(fit["beta"].values())],
            "random_cov": fit.get("Sigma") or [[fit["sd_intercept"] ** 2]],
        }
        if "thresholds" in fit:
            params[f"cutpoints_{y}"] = [list(fit["thresholds"].values())]
        totals, first_subjects = dict(fit["loglik_at_these_estimates"]), fit["first_five_subjects"]
        assert abs(model.log_likelihood(data, params).sum() - totals.pop("integrate")) < TOLERANCE
        for rule, total in totals.items():
            values = model.log_likelihood(data, params, nodes=int(rule.removeprefix("agq_")))
            assert values.sum() == pytest.approx(total, abs=1e-5)
            if rule in first_subjects:
                np.testing.assert_allclose(
                    values[first_subjects["id"]], first_subjects[rule], atol=1e-7
                )


@pytest.mark.parametrize("nodes", [None, 1, 5])
def test_gaussian_effects_are_integrated_exactly(nodes):
    reference = load_reference_results("glmm_gaussian_sleepstudy")
    outcome = cg.Outcome("gaussian", cluster="Days", random="Days")
    params = {
        "weights": [1],
        "beta_Reaction": [list(reference["beta"].values())],
        "sigma_Reaction": [reference["sigma"]],
        "random_cov": reference["Sigma"],
    }
    model = cg.Model({"Reaction": outcome}, subject="Subject", clusters=1)
    values = model.log_likelihood(load_dataset("sleepstudy"), params, nodes=nodes)
    np.testing.assert_allclose(values, reference["per_subject"]["loglik"], atol=1e-8)


@pytest.mark.parametrize("class_count", [1, 2, 3])
def test_likelihoods_and_class_probabilities_match_lcmm(class_count):
    fit, data = (
        load_reference_results("lcmm_paquid")["fits"][class_count - 1],
        load_dataset("paquid"),
    )
    data["a"], curve = (data["age"] - 65) / 10, "a + I(a**2)"
    outcome = cg.Outcome("gaussian", cluster=curve, fixed="CEP", random=curve)
    model = cg.Model({"normMMSE": outcome}, subject="ID", clusters=class_count, varying=())
    params = {
        "weights": fit["weights"],
        "beta_normMMSE": fit["beta"],
        "fixed_normMMSE": [fit["CEP"]],
        "sigma_normMMSE": fit["sigma"],
        "random_cov": fit["Sigma"],
    }
    total = model.log_likelihood(data, params).sum()
    assert total == pytest.approx(fit["loglik_recomputed"], abs=1e-5)
    if class_count == 2:
        design = model._resolve_design(data, params, None, observed_only=True)
        draws = from_data_scale(design, params).select_draws(None)
        probabilities, _ = compute_cluster_posteriors(
            build_new_data_layout(design, data), draws, build_grid_rule([])
        )
        expected = load_dataset("lcmm_paquid_probabilities", "reference")[["p1", "p2"]]
        np.testing.assert_allclose(probabilities[0], expected, atol=1e-6)


def simulate_example(outcomes, frame, clusters=2, **overrides):
    """Return an oracle, parameters from its prior, and data with every seventh value missing."""
    model = cg.Model(
        outcomes,
        subject="id",
        clusters=clusters,
        varying=("sigma", "cutpoints", "covariance"),
        priors=PRIORS["default"],
    )
    oracle, rng = Oracle(model, frame), np.random.default_rng(0)
    sample = oracle.draw_prior(rng, 1) | {
        name: np.array([value]) for name, value in overrides.items()
    }
    sample |= oracle.draw_subjects(rng, sample)
    data = frame.copy()
    for k, (name, values) in enumerate(oracle.draw_outcomes(rng, sample).items()):
        data[name] = np.where((frame.index + k) % 7 == 0, np.nan, values[0])
    latent = ("e0", "rate", "scale", "labels", "effects")
    return oracle, {name: x[0] for name, x in sample.items() if name not in latent}, data


def integrate_by_brute_force(oracle, params, data, points, weights):
    """Average the oracle's likelihood over standard normal points, with no adaptation."""
    sample = {name: np.broadcast_to(x, (len(points), *x.shape)) for name, x in params.items()}
    shape, terms = (len(points), oracle.ids.max() + 1), []
    for k, covariance in enumerate(params["random_cov"]):
        effects = points @ np.linalg.cholesky(covariance).T
        sample |= {"labels": np.full(shape, k), "effects": effects[:, None].repeat(shape[1], 1)}
        terms.append(params["weights"][k] * weights @ np.exp(oracle.log_likelihood(sample, data)))
    return np.log(np.sum(terms, axis=0))


def build_hermite_grid(nodes, effect_count):
    points, weights = special.roots_hermitenorm(nodes)
    index = np.array(list(itertools.product(range(nodes), repeat=effect_count)))
    return points[index], (weights / weights.sum())[index].prod(1)


def build_equicorrelated_covariances(effect_count, *sds):
    return [sd**2 * (0.7 * np.eye(effect_count) + 0.3) for sd in sds]


RANDOM_INTERCEPT_OUTCOMES = OUTCOMES | {
    "normal": cg.Outcome("gaussian", cluster="x", fixed="w"),
    "successes": cg.Outcome("binomial", trials="trials"),
}
BRUTE_FORCE_CASES = {  # outcomes, effect count, brute-force nodes, adaptive nodes
    "five families": (("normal", "count", "binary", "grade", "kind"), 5, 11, 7),
    "shapes and trials": (("spread", "successes", "jumpy"), 3, 24, 16),
    "effects by level": (("choice",), 2, 20, 9),
}


@pytest.mark.parametrize("case", mark_slow_except(BRUTE_FORCE_CASES, "shapes and trials"))
@pytest.mark.extended
def test_quadrature_matches_brute_force_integration(case):
    names, effect_count, nodes, adaptive_nodes = BRUTE_FORCE_CASES[case]
    oracle, params, data = simulate_example(
        {name: RANDOM_INTERCEPT_OUTCOMES[name] for name in names},
        simulate_visits(4, 3),
        random_cov=build_equicorrelated_covariances(effect_count, 0.3, 0.4),
    )
    coarse_exact, exact = (
        integrate_by_brute_force(oracle, params, data, *build_hermite_grid(n, effect_count))
        for n in (nodes - 2, nodes)
    )
    coarse, values = (
        oracle.model.log_likelihood(data, params, nodes=n)
        for n in (adaptive_nodes - 2, adaptive_nodes)
    )
    # On both sides, the step from a coarser grid bounds the error.
    error = abs(coarse_exact - exact).max() + abs(coarse - values).max()
    assert abs(values - exact).max() <= error + 1e-9 < 5e-3
    assert abs(oracle.model.log_likelihood(data, params).sum() - exact.sum()) < TOLERANCE


def simulate_independent_outcomes(
    family, outcome_count, sd, subject_count, rows_per_subject, **options
):
    """Give each outcome one independent effect, so the likelihood is a product of 1-D integrals."""
    outcome, frame = (
        cg.Outcome(family, cluster="x", **options),
        simulate_visits(subject_count, rows_per_subject),
    )
    names = [f"y{k}" for k in range(outcome_count)]
    shapes = {"sigma": [1.0], "nu": [3.0]} if options else {}
    outcome_params = {"beta": [[-1.0, 0.5]], **shapes}
    model = cg.Model(dict.fromkeys(names, outcome), subject="id", clusters=1)
    params = {f"{kind}_{name}": value for name in names for kind, value in outcome_params.items()}
    params |= {"weights": [1], "random_cov": sd**2 * np.eye(outcome_count)}
    data, _ = model.simulate(frame, params)

    oracle = Oracle(cg.Model({"y": outcome}, subject="id", clusters=1), frame)
    oracle_params = {f"{kind}_y": np.array(value) for kind, value in outcome_params.items()}
    oracle_params |= {"weights": np.ones(1), "random_cov": np.full((1, 1, 1), sd**2)}
    points = np.linspace(-7, 7, 561)
    rule = points[:, None], special.softmax(-(points**2) / 2)
    exact = sum(
        integrate_by_brute_force(oracle, oracle_params, {"y": data[name]}, *rule).sum()
        for name in names
    )
    return model, params, data, exact


def test_default_is_accurate_where_laplace_is_not():
    model, params, data, exact = simulate_independent_outcomes("bernoulli", 1, 4.0, 300, 4)
    assert abs(model.log_likelihood(data, params, nodes=1).sum() - exact) > 4
    assert abs(model.log_likelihood(data, params).sum() - exact) < TOLERANCE


def test_default_covers_the_heavy_tails_of_subject_variances():
    model, params, data, exact = simulate_independent_outcomes(
        "gaussian", 1, 3.0, 300, 2, subject_variance=True
    )
    assert abs(model.log_likelihood(data, params).sum() - exact) < TOLERANCE


@pytest.mark.slow
def test_default_is_accurate_with_ten_random_effects():
    model, params, data, exact = simulate_independent_outcomes("bernoulli", 10, 1.5, 40, 4)
    assert abs(model.log_likelihood(data, params, nodes=1).sum() - exact) > 1
    assert abs(model.log_likelihood(data, params).sum() - exact) < TOLERANCE
    with pytest.raises(ValueError, match=r"9,765,625 points.*Lower nodes="):
        model.log_likelihood(data, params, nodes=5)


@pytest.mark.slow
def test_coarse_rule_is_accurate_on_average_over_draws():
    model, params, data, exact = simulate_independent_outcomes("bernoulli", 10, 1.5, 40, 4)
    fit = build_fit_at_parameters(model, data, params)
    totals = -fit.classify(draws=400).deviance.to_numpy() / 2
    assert 0.02 < totals.std() < 0.3
    assert abs(totals.mean() - exact) < TOLERANCE


def test_likelihood_without_random_effects_is_exact():
    data = simulate_visits(5, 3).assign(y=np.arange(15))
    model = cg.Model({"y": cg.Outcome("poisson", random="0")}, subject="id", clusters=2)
    values = model.log_likelihood(data, {"weights": [0.3, 0.7], "beta_y": [[1], [2]]})
    likelihoods = stats.poisson.pmf(np.arange(15).reshape(5, 3, 1), np.exp([1, 2])).prod(1)
    np.testing.assert_allclose(values, np.log(likelihoods @ [0.3, 0.7]))


@pytest.mark.extended
def test_gradient_matches_finite_differences(double):
    names = ("normal", "grade", "spread", "jumpy")
    oracle, params, data = simulate_example(
        {name: RANDOM_INTERCEPT_OUTCOMES[name] for name in names}, simulate_visits(6, 3), 1
    )
    design = oracle.model._resolve_design(data, params, None, observed_only=True)
    layout, draw = build_new_data_layout(design, data), from_data_scale(design, params)
    rule, positions = build_grid_rule([2] * 3), np.arange(layout.data.counts.shape[1])

    @jax.jit
    @jax.value_and_grad
    def compute_total(cluster):
        precision = (cluster.random_precision + cluster.random_precision.swapaxes(0, 1)) / 2
        cluster = cluster._replace(random_precision=precision)
        return compute_log_marginal(layout.data, cluster, rule, positions)[
            : layout.subject_count
        ].sum()

    cluster = ClusterParameters(*(np.moveaxis(x, 0, -1) for x in draw[1:]))
    point, unravel = jax.flatten_util.ravel_pytree(cluster)
    steps = 1e-3 * np.eye(len(point))
    slopes = [
        (compute_total(unravel(point + h))[0] - compute_total(unravel(point - h))[0]) / 2e-3
        for h in steps
    ]
    gradient, _ = jax.flatten_util.ravel_pytree(compute_total(unravel(point))[1])
    np.testing.assert_allclose(gradient, slopes, atol=1e-4)  # h² / 6 times a third derivative


# ---- On the survey


def test_a_fit_uses_every_component_of_its_raw_draws(survey, survey_model, survey_fit):
    values = survey_fit.log_likelihood(thin=250, nodes=3)
    assert values.dims == ("chain", "draw", "subject")
    params = get_raw_draw(survey_fit, chain=2, draw=250)
    expected = survey_model.log_likelihood(survey, params, nodes=3, design=survey_fit.design)
    np.testing.assert_allclose(values.sel(chain=2, draw=250), expected, atol=1e-7)
    assert values["subject"].to_numpy().tolist() == expected.index.tolist()


@pytest.mark.extended
def test_default_is_accurate_in_every_draw(survey_fit):
    errors = survey_fit.log_likelihood() - survey_fit.log_likelihood(thin=50, nodes=9)
    assert abs(errors.sum("subject")).max() < TOLERANCE


@pytest.mark.extended
def test_loo_has_one_term_per_subject_and_penalty_near_parameter_count(survey_fit):
    loo = survey_fit.loo()
    terms, penalty = (loo.elpd_i, loo.p) if hasattr(loo, "elpd_i") else (loo.loo_i, loo.p_loo)
    assert terms.shape == (400,)
    # Weights, 9 parameters per cluster, one shared coefficient and a covariance. In a regular model
    # the penalty tends to their number.
    assert 0.75 < penalty / (2 + 3 * 9 + 1 + 6) < 1.25


@pytest.mark.slow
def test_subject_with_many_rows_does_not_affect_other_subjects(survey, survey_model, survey_fit):
    params, short_subjects = get_raw_draw(survey_fit), survey[survey["person"] <= 30]
    long_subject = short_subjects.sample(5000, replace=True, random_state=0).assign(person=0)

    def compute_log_likelihood(data):
        return survey_model.log_likelihood(data, params, nodes=3, design=survey_fit.design)

    combined = compute_log_likelihood(pd.concat([short_subjects, long_subject]))
    np.testing.assert_allclose(combined.iloc[1:], compute_log_likelihood(short_subjects))
    assert -9 * 5000 < combined[0] < -4 * 5000


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"weights": [0.5, 0.6]}, "sum 1"),
        ({"beta_y": [1, 2]}, r"shape \(2,\), but needs \(2, 1\)"),
        ({"sigma_y": [1, -1]}, "positive"),
        ({"random_cov": [[-1]]}, "positive definite"),
        ({"beta_y": [[np.nan], [0]]}, "finite"),
        ({"beta_y": [["a"], [0]]}, "beta_y"),
        ({"beta_z": [1]}, "beta_z"),
    ],
)
def test_invalid_parameters_raise(override, message):
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id")
    params = {"weights": [0.5, 0.5], "beta_y": [[0], [1]], "sigma_y": [1, 1], "random_cov": [[1]]}
    with pytest.raises(ValueError, match=message):
        model.log_likelihood(simulate_visits(2, 2).assign(y=1.0), params | override)
