"""The shapes that a batch is padded to."""

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from clustglmm_jax.design.padding import pad_datasets

pytestmark = pytest.mark.quick

MODEL = cg.Model({"count": cg.Outcome("poisson", cluster="time")}, subject="id")


def prepare_datasets(subject_counts, draw_row_counts):
    rng, datasets = np.random.default_rng(0), {}
    for key, subject_count in enumerate(subject_counts):
        ids = np.arange(subject_count).repeat(draw_row_counts(rng, subject_count))
        columns = {"id": ids, "time": rng.random(len(ids)), "count": rng.poisson(3, len(ids))}
        datasets[key] = MODEL.prepare_dataset(pd.DataFrame(columns))
    return datasets


def test_sizes_that_differ_a_hundredfold_take_two_programs():
    datasets = prepare_datasets(
        np.geomspace(30, 3000, 40).astype(int),
        lambda rng, size: rng.geometric(rng.uniform(0.1, 0.5), size),
    )
    members = [dataset for group in pad_datasets(datasets) for dataset in group.values()]
    assert len(members) == len(datasets)
    assert len({dataset.layout.padding for dataset in members}) == 2


def test_similar_sizes_take_one_program():
    (group,) = pad_datasets(prepare_datasets(range(490, 510), lambda rng, size: 5))
    assert len({dataset.layout.padding for dataset in group.values()}) == 1
