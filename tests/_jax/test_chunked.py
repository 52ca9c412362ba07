"""Data that are too large for the cache are processed in blocks, with the same results."""

import jax
import numpy as np
import pytest

import clustglmm_jax as cg
from clustglmm_jax._jax import chunked
from clustglmm_jax.inference.kernels.coefficients import _sum_outer_products
from clustglmm_jax.models.likelihood import (
    compute_predictors,
    evaluate_predictors,
    evaluate_vectors,
)

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("double")]


def test_blocked_evaluation_equals_unblocked_evaluation():
    visits = cg.datasets.survey(13_000)
    visits["person"] = visits["person"].where(visits["person"] % 100 > 5, visits["person"] // 100)
    model = cg.Model({"sick_days": cg.Outcome("poisson", cluster="years")}, subject="person")
    data = model.prepare_dataset(visits).layout.data
    chunk_count = data.stacks[0].weight.shape[-1]
    assert len(data.chunk_subject_indices)
    assert chunk_count > chunked._MAX_UNBLOCKED_SIZE
    assert chunk_count % chunked._BLOCK_SIZE

    vectors = np.random.default_rng(0).normal(size=(data.structure.size, data.counts.shape[1]))
    unblocked = jax.jit(lambda data, x: evaluate_predictors(data, compute_predictors(data, x)))(
        data, vectors
    )
    for actual, expected in zip(jax.jit(evaluate_vectors)(data, vectors), unblocked, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("subject_count", [1, 1000, 1001, 2560])
def test_blocked_sum_counts_each_subject_once(subject_count):
    rng = np.random.default_rng(0)
    x, membership = rng.normal(size=(2, 3, subject_count)), rng.random((4, subject_count))
    actual = chunked.sum_blocks(_sum_outer_products, x, membership, width=10_000)
    np.testing.assert_allclose(actual, np.einsum("epn,eqn,gn->pqg", x, x, membership), atol=1e-10)
