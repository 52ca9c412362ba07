"""One table of a batch's members, and bootstrap samples of subjects."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax.batch.fits import Fits
from clustglmm_jax.mixture.fits import MixtureFits
from tests.support import panel

ROOT = Path(__file__).parents[2]


def select_member(table, key):
    return table[table["dataset"].map(lambda x: x == key)].set_index("parameter")


def test_members_are_numbered_like_the_first(survey_fit):
    fits = MixtureFits({"a": survey_fit, ("b", 1): survey_fit.relabel([2, 3, 1])}.items())
    table, expected = fits.summary(level=0.8), survey_fit.summary(level=0.8)
    assert list(table) == ["dataset", "parameter", *expected, "converged", "n_clusters"]
    for key in fits:
        member = select_member(table, key)[expected.columns]
        pd.testing.assert_frame_equal(member, expected, check_names=False)


def test_members_are_numbered_like_a_reference_fit(survey_fit, panel_fit):
    reference = survey_fit.relabel([3, 1, 2])
    table = MixtureFits({1: survey_fit, 2: panel_fit}.items()).summary(reference)
    np.testing.assert_allclose(select_member(table, 1)["mean"], reference.summary()["mean"])
    np.testing.assert_allclose(select_member(table, 1)["reference"], reference.summary()["mean"])
    assert select_member(table, 2)["reference"].isna().all()


def test_members_are_numbered_like_true_parameters(panel_fit):
    true_params = {name: x if name == "random_cov" else x[::-1] for name, x in panel.TRUTH.items()}
    table = select_member(MixtureFits({0: panel_fit}.items()).summary(true_params), 0)
    assert table.loc["beta_level[1, Intercept]", "reference"] == 3
    assert table.loc["random_sd[count:Intercept]", "reference"] == pytest.approx(0.2**0.5)
    assert (abs(table["mean"] - table["reference"]) < 4 * table["sd"]).all()

    table = MixtureFits({0: panel_fit}.items()).summary(true_params | {"random_cov": [[1]]})
    assert table["reference"].isna().equals(table["parameter"].str.startswith("random"))


@pytest.mark.parametrize(
    ("reference", "message"),
    [([1], "must be a Fit"), ({"weights": [1, 0]}, "none of .*beta_level")],
)
def test_invalid_reference_raises(panel_fit, reference, message):
    with pytest.raises(ValueError, match=message):
        MixtureFits({0: panel_fit}.items()).summary(reference)


def test_location_scale_members_and_an_empty_batch():
    fit = cg.load(ROOT / "tests" / "formats" / "2-location-scale.nc")
    table = Fits({"a": fit, "b": ValueError()}.items()).summary()
    np.testing.assert_array_equal(table["mean"], fit.summary()["mean"])
    assert list(Fits().summary()) == list(table)


def test_terms_with_different_learned_centers_warn():
    fit, data = (
        cg.load(ROOT / "tests" / "formats" / "2-location-scale.nc"),
        panel.simulate_data()[0],
    )
    model = cg.LocationScale("level ~ scale(time)", subject="id")
    designs = [
        model._build_problem(rows)[0].design for rows in (data, data, data.query("time > 0"))
    ]
    fits = [replace(fit, design=design) for design in designs]
    assert len(Fits(enumerate(fits[:2])).summary()) == 2 * len(fit.summary())
    with pytest.warns(UserWarning, match=r"'scale\(time\)' are not comparable"):
        Fits(enumerate(fits)).summary()


def test_bootstrap_draws_whole_subjects_with_replacement(survey):
    data = survey.sample(frac=1, random_state=0).assign(original=lambda d: d["person"])
    samples = cg.resample_subjects(data.reindex([-1, *data.index]), 50, subject="person")
    row_counts, selected = data.groupby("person").size(), []
    for sample in samples.values():
        subjects = sample.groupby("person")["original"].agg(["first", "nunique", "size"])
        assert list(subjects.index) == list(range(1, 401))
        assert (subjects["nunique"] == 1).all()
        np.testing.assert_array_equal(subjects["size"], row_counts[subjects["first"]])
        selected += subjects["first"].astype(int).tolist()
    assert 1e-4 < stats.chisquare(np.bincount(selected)[1:]).pvalue < 1 - 1e-4
    same, other = (cg.resample_subjects(data, 1, subject="person", seed=k)[0] for k in (0, 1))
    assert same.index.equals(samples[0].index)
    assert not other.index.equals(same.index)


@pytest.mark.slow
def test_simulation_study_example():
    results = runpy.run_path(str(ROOT / "examples" / "simulation_study.py"))
    coverage_counts = results["study"].groupby("parameter")["covered"].sum()
    assert coverage_counts.min() >= stats.binom.ppf(0.001 / len(coverage_counts), 40, 0.95)
    # An SD from 40 replicates has a relative error of 1/√78.
    ratios = results["errors"]["bootstrap"] / results["errors"]["sd"]
    assert (abs(np.log(ratios)) < 4 / np.sqrt(78)).all()
