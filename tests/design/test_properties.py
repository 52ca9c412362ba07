"""Invariance properties of the conversion from a DataFrame to standardized arrays and back."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clustglmm_jax as cg
from clustglmm_jax.design.variables import from_data_scale, to_data_scale
from clustglmm_jax.models import subject_variance
from clustglmm_jax.models.parameters import Draws
from tests.support.oracle import Oracle, simulate_visits
from tests.support.small_models import OUTCOMES, PRIORS

property_settings = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32 - 1)
outcome_subsets = st.lists(st.sampled_from(list(OUTCOMES)), min_size=1, max_size=4, unique=True)
varying_subsets = st.lists(st.sampled_from(["sigma", "cutpoints", "covariance"]), unique=True)


def build_model(names, varying=(), **options):
    return cg.Model(
        {name: OUTCOMES[name] for name in names},
        subject="id",
        clusters=2,
        varying=varying,
        **options,
    )


def simulate_data(seed):
    """Simulate every family, with missing values and up to 20 rows per subject."""
    rng = np.random.default_rng(seed)
    oracle = Oracle(
        build_model(OUTCOMES, priors=PRIORS["default"]),
        simulate_visits(12, rng.integers(2, 20, 12), seed),
    )
    values = oracle.draw_outcomes(rng, oracle.draw_prior(rng, 1))
    return oracle.frame.assign(
        **{k: np.where(rng.random(y.size) < 0.2, np.nan, y[0]) for k, y in values.items()}
    )


def draw_standardized_point(dataset, seed):
    """Draw standardized parameters and effects, seeded by each outcome's name, not its index."""
    structure = dataset.layout.data.structure
    vectors, precision = (
        np.zeros((2, structure.size)),
        np.ones((structure.count_copies("sigma"), len(structure.outcomes))),
    )
    for k, (name, slots) in enumerate(zip(dataset.design.names, structure.outcomes, strict=True)):
        rng = np.random.default_rng([seed, *name.encode()])
        vectors[:, slots.columns] = rng.normal(0, 0.5, (2, len(slots.columns)))
        vectors[:, slots.cutpoints] = 0.1 * vectors[:, slots.cutpoints] + range(
            len(slots.cutpoints)
        )
        precision[:, k] = rng.uniform(1, 2, len(precision)) ** structure.has_sigma[k]
    vectors[1, structure.cluster_coefficient_count :] = vectors[
        0, structure.cluster_coefficient_count :
    ]
    coefficients, effects = np.split(vectors, [structure.coefficient_count], axis=1)
    identity = np.tile(np.eye(structure.effect_count), (structure.count_copies("covariance"), 1, 1))
    return Draws(np.array([0.5, 0.5]), coefficients, precision, identity), effects[0]


def iterate_outcome_rows(dataset, draw, effects):
    """Yield each outcome's responses and predictors at one length, so that JAX compiles once."""
    data, vector = dataset.layout.data, np.concatenate([draw.coefficients[0], effects, [0]])
    chunk_subject_indices = np.append(np.arange(data.counts.shape[1]), data.chunk_subject_indices)
    for stack, rows in zip(data.structure.stacks, data.stacks, strict=True):
        eta = rows.offset + np.einsum("kporc,ok->porc", rows.design, vector[stack.columns])
        for stack_index, k in enumerate(stack.outcomes):
            row, chunk = (np.resize(x, 256) for x in rows.weight[stack_index].nonzero())
            weights = rows.weight[stack_index, row, chunk] * (np.arange(256) < data.counts[k].sum())
            summation_matrix = (
                np.eye(dataset.layout.subject_count)[:, chunk_subject_indices[chunk]] * weights
            )
            yield (
                k,
                stack.family,
                rows.response[stack_index, row, chunk],
                eta[:, stack_index, row, chunk],
                summation_matrix.dot,
            )


def summarize_residuals(dataset, seed):
    """Return a statistic of the residuals by subject and outcome that ignores row order."""
    table = {
        dataset.design.names[k]: sum_by_subject(np.cos(y - eta).sum(0))
        for k, _, y, eta, sum_by_subject in iterate_outcome_rows(
            dataset, *draw_standardized_point(dataset, seed)
        )
    }
    return pd.DataFrame(table, dataset.layout.ids[dataset.layout.observed])


@property_settings
@given(seeds, outcome_subsets, st.sampled_from([str, float, lambda k: -k]))
def test_residuals_are_invariant_to_row_order_outcome_order_and_id_type(seed, names, rename):
    data, varying = simulate_data(seed), ["sigma", "cutpoints"]
    transformed = data.sample(frac=1, random_state=seed).assign(id=lambda d: d["id"].map(rename))
    expected = summarize_residuals(build_model(names, varying).prepare_dataset(data), seed).rename(
        rename
    )
    actual = summarize_residuals(
        build_model(names[::-1], varying).prepare_dataset(transformed), seed
    )
    np.testing.assert_allclose(actual.loc[expected.index, names], expected[names], atol=1e-8)


@property_settings
@given(seeds, outcome_subsets, st.floats(-5, 8), st.floats(-3000, 3000))
def test_residuals_are_invariant_to_units_and_origins(seed, names, log_unit, origin):
    data, unit = simulate_data(seed), 10**log_unit
    prepare_dataset = build_model(names, ["sigma", "cutpoints"]).prepare_dataset
    transformed = data.assign(
        **{name: (data[name] + origin) * unit for name in ("x", "w", "normal", "jumpy")}
    )
    pd.testing.assert_frame_equal(
        summarize_residuals(prepare_dataset(transformed), seed),
        summarize_residuals(prepare_dataset(data), seed),
        atol=1e-6,
    )


@pytest.mark.usefixtures("double")
@property_settings
@given(seeds, outcome_subsets, varying_subsets, st.sampled_from(list(PRIORS)))
def test_back_transformation_preserves_the_likelihood(seed, names, varying, priors):
    data, mixture = simulate_data(seed), build_model(names, varying, priors=PRIORS[priors])
    data = data.assign(x=3 * data["x"] + 2, normal=50 * data["normal"] - 200)
    dataset = mixture.prepare_dataset(data)
    draw, effects = draw_standardized_point(dataset, seed)
    parameters, layout = to_data_scale(dataset.design, draw), dataset.layout
    round_trip = to_data_scale(dataset.design, from_data_scale(dataset.design, parameters))
    for name, values in parameters.items():
        np.testing.assert_allclose(round_trip[name], values, atol=1e-8)

    oracle_state = {name: np.asarray(values)[None] for name, values in parameters.items()}
    oracle_state |= {
        "labels": np.zeros((1, 12), int),
        "effects": np.tile(dataset.design.effect_map @ effects, (1, 12, 1)),
    }
    expected = Oracle(mixture, data).log_likelihood(
        oracle_state, {name: data[name].to_numpy()[None] for name in names}
    )
    np.testing.assert_allclose(
        compute_standardized_log_likelihood(dataset, draw, effects),
        expected[0, layout.observed],
        atol=1e-7,
    )


def compute_standardized_log_likelihood(dataset, draw, effects):
    structure, result = dataset.layout.data.structure, dataset.layout.constants
    for k, family, y, eta, sum_by_subject in iterate_outcome_rows(dataset, draw, effects):
        precision, count = draw.precision[0, k], dataset.layout.data.counts[k, : len(result)]
        unnormalized_log_prob = sum_by_subject(
            np.asarray(family.compute_unnormalized_log_prob(y, eta))
        )
        if structure.outcomes[k].has_subject_variance:
            nu = np.exp(draw.coefficients[0, structure.outcomes[k].coefficients[-1]])
            result = result + np.asarray(
                subject_variance.compute_log_likelihood(unnormalized_log_prob, count, precision, nu)
            )
        else:
            result = result + precision * unnormalized_log_prob + count * np.log(precision) / 2
    return result
