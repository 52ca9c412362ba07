"""The default priors of ordinal and categorical outcomes do not depend on the order of levels."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import clustglmm_jax as cg
from clustglmm_jax.design.variables import to_data_scale
from clustglmm_jax.models.parameters import Draws, constrain
from clustglmm_jax.posterior.rows import OutcomeRows
from tests.support.oracle import simulate_visits

DATA = simulate_visits(50, 4).assign(y=np.repeat(list("abcd"), [20, 100, 40, 40]))


def prepare_level_dataset(family, levels, **options):
    outcome = cg.Outcome(family, cluster="x", fixed="w", levels=list(levels), **options)
    return cg.Model({"y": outcome}, subject="id", clusters=1).prepare_dataset(DATA)


def compute_probabilities(levels, **options):
    """Return each level's probability at arbitrary standardized coefficients and effects."""
    dataset, rng = (
        prepare_level_dataset("categorical", levels, random="x", **options),
        np.random.default_rng(0),
    )
    structure, rows = (
        dataset.design.build_structure(1),
        OutcomeRows.from_frame(dataset.design, "y", DATA),
    )
    coefficients = rng.normal(size=structure.coefficient_count)
    effects = rng.normal(size=structure.effect_count)
    draws = Draws(None, coefficients[None, None], None, None)
    eta = rows.compute_eta(draws, np.array(0), np.tile(effects[:, None, None], len(DATA)))
    design, offset = dataset.design.regressions[0].build_predictors(DATA)
    sampler_eta = np.tensordot(np.append(coefficients, effects), design, 1) + offset
    np.testing.assert_allclose(eta[:, 0], sampler_eta, atol=1e-12)
    return pd.DataFrame(rows.compute_mean(eta)[:, 0], list(levels)).sort_index()


@pytest.mark.parametrize("levels", ["bcda", "dcba", "cabd"])
def test_standardized_categorical_model_is_invariant_to_level_order(levels):
    pd.testing.assert_frame_equal(compute_probabilities(levels), compute_probabilities("abcd"))
    shared_effect_probabilities = [
        compute_probabilities(x, random_by_level=False) for x in (levels, "abcd")
    ]
    assert not np.allclose(*shared_effect_probabilities, atol=0.01)


def test_every_pair_of_categories_has_the_same_prior_sd():
    _, matrix = prepare_level_dataset("categorical", "abcd").design.regressions[0].coefficient_map
    slopes = np.vstack([np.zeros(9), matrix[-3:]])
    distances = np.linalg.norm(slopes[:, None] - slopes, axis=2)[np.triu_indices(4, 1)]
    np.testing.assert_allclose(distances, distances[0])


def sample_prior_cutpoints(levels, standard_normals):
    dataset = prepare_level_dataset("ordinal", levels)
    structure, hyper = dataset.design.build_structure(1), dataset.hyper
    deviations = np.zeros(structure.coefficient_count)
    deviations[structure.is_cutpoint] = standard_normals
    unconstrained = hyper.coefficient_mean + deviations / np.sqrt(hyper.coefficient_precision)
    coefficients = np.asarray(constrain(structure, unconstrained[None]))
    draw = Draws(np.ones(1), coefficients, np.ones((1, 1)), np.ones((1, 1, 1)))
    return to_data_scale(dataset.design, draw)["cutpoints_y"][0]


@pytest.mark.usefixtures("double")
def test_cutpoint_prior_is_centered_on_the_data_and_symmetric_under_reversal():
    cumulative = special.expit(sample_prior_cutpoints("xabycd", 0))
    np.testing.assert_allclose(cumulative, [0, 0.1, 0.6, 0.6, 0.8], atol=1 / len(DATA))
    ascending = sample_prior_cutpoints("xabycd", [0.5, 1, -1, 2, 0.3])
    descending = sample_prior_cutpoints("dcybax", [-0.5, 0.3, 2, -1, 1])
    np.testing.assert_allclose(ascending, -descending[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cutpoints", "scores"),
    [
        (np.linspace(-7, 1.5, 10), np.arange(20, 31)),
        (np.linspace(0.4, 7, 10), np.arange(11)),
        (np.linspace(-4, 4, 6), np.arange(0, 31, 5)),
    ],
)
def test_unobserved_ordinal_levels_do_not_bias_the_fit(cutpoints, scores):
    rng, data = np.random.default_rng(0), simulate_visits(100, 6)
    latent = rng.logistic(rng.normal(0, 3, 100)[data["id"]])
    data["y"] = scores[np.digitize(latent, cutpoints)]
    model = cg.Model({"y": cg.Outcome("ordinal", levels=range(31))}, subject="id", clusters=1)
    fit = model.fit(data, progress=False)
    assert fit.converged
    table, frequencies = fit.predict(data[:1], "y"), np.bincount(data["y"], minlength=31) / 600
    # After no event in 600 rows, three expected events is the 95% limit.
    assert table["estimate"][frequencies == 0].sum() < 3 / 600
    assert ((table["lower"] < frequencies) & (frequencies < table["upper"]))[frequencies > 0].all()
    random_sd = fit.summary(kind="random_sd").iloc[0]
    assert abs(random_sd["mean"] - 3) < 3.5 * random_sd["sd"]
