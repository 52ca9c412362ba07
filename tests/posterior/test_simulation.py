"""Simulated data, against the SciPy model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import clustglmm_jax as cg
from tests.support.known import MODEL, TRUTH, simulate_from_oracle
from tests.support.oracle import simulate_visits

pytestmark = pytest.mark.quick


def test_every_family_matches_the_oracle_distribution():
    single_subject, subject_count = simulate_visits(1, 2), 20_000
    frame = single_subject.iloc[np.tile([0, 1], subject_count)].assign(
        id=np.arange(subject_count).repeat(2)
    )
    data, labels = MODEL.simulate(frame, TRUTH)
    outcomes, expected = simulate_from_oracle(single_subject, subject_count)
    assert stats.binomtest(int((labels == 1).sum()), subject_count, 0.6).pvalue > 1e-4
    actual = {name: data[name].to_numpy(float).reshape(subject_count, 2) for name in outcomes}
    # Differences show the noise, and sums with another outcome the correlation of the effects.
    for name in outcomes:
        for cluster in (1, 2):
            samples = [
                np.c_[y[name], np.diff(y[name]), y[name].sum(1) + y["count"].sum(1)][
                    sample_labels == cluster
                ]
                for y, sample_labels in ((actual, labels.to_numpy()), (outcomes, expected[:, 0]))
            ]
            assert stats.ks_2samp(*samples, method="asymp").pvalue.min() > 1e-6, name


def test_seed_determines_the_data():
    first, repeated, other = (
        MODEL.simulate(simulate_visits(5, 2), TRUTH, seed=k)[0] for k in (1, 1, 2)
    )
    pd.testing.assert_frame_equal(first, repeated)
    assert not first.equals(other)


def test_levels_come_from_the_outcome_or_the_parameters():
    outcomes = {
        "named": cg.Outcome("ordinal", random="0", levels=["low", "mid", "high"]),
        "plain": cg.Outcome("ordinal", random="0"),
    }
    params = {"weights": [1], "cutpoints_named": [[-1, 1]], "cutpoints_plain": [[-1, 0, 1]]}
    data, _ = cg.Model(outcomes, subject="id").simulate(simulate_visits(100, 2), params)
    assert list(data["named"].cat.categories) == ["low", "mid", "high"]
    assert data["named"].cat.ordered
    assert set(data["plain"]) == {0, 1, 2, 3}


def test_overflowing_counts_raise():
    model = cg.Model({"y": cg.Outcome("poisson", random="0")}, subject="id")
    with pytest.raises(ValueError, match="'y' is too large in 4 rows"):
        model.simulate(simulate_visits(2, 2), {"weights": [1], "beta_y": [[260]]})
