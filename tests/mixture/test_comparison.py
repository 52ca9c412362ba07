"""`compare`, and the analyses of a fit with one cluster."""

import warnings

import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax.posterior.diagnostics import import_arviz
from tests.support import overlap

pytestmark = pytest.mark.extended

ONE_CLUSTER_MODEL = cg.Model(overlap.MODEL.outcomes, subject="id", clusters=1)


def run_short_fit(data, model=ONE_CLUSTER_MODEL):
    with warnings.catch_warnings(action="ignore", category=cg.ConvergenceWarning):
        return model.fit(data, draws=10, warmup=4, progress=False)


@pytest.fixture(scope="module")
def one_cluster_fit():
    return ONE_CLUSTER_MODEL.fit(overlap.VISITS.sample(frac=1, random_state=0), progress=False)


@pytest.fixture(scope="module")
def table(one_cluster_fit):
    return cg.compare({"one": one_cluster_fit, "two": overlap.get_fit()})


def test_true_cluster_count_has_highest_elpd(table):
    assert table.index.tolist() == ["one", "two"]
    assert table["clusters"].tolist() == [1, 2]
    assert table["converged"].all()
    assert table.loc["two", ["elpd_diff", "diff_se"]].tolist() == [0, 0]
    assert table.loc["one", "elpd_diff"] < -4 * table.loc["one", "diff_se"]
    # These regular models have 4 and 8 parameters.
    assert table["p_loo"].round().tolist() == [4, 8]


def test_columns_match_arviz_and_fit(table, one_cluster_fit):
    two_cluster_fit = overlap.get_fit()
    row, quality, loos = (
        table.loc["two"],
        two_cluster_fit.quality(),
        [one_cluster_fit.loo(), two_cluster_fit.loo()],
    )
    terms = np.array([loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i for loo in loos])
    np.testing.assert_allclose(table["elpd"], terms.sum(1))
    # ArviZ 0 divides the variance by n, and ArviZ 1 by n − 1.
    np.testing.assert_allclose(table["elpd_se"], [loo.se for loo in loos], rtol=1 / 998)
    differences = terms[0] - terms[1]
    assert table.loc["one", "elpd_diff"] == pytest.approx(differences.sum())
    assert table.loc["one", "diff_se"] == pytest.approx(np.sqrt(998 * differences.var(ddof=1)))
    assert row["deviance"] == pytest.approx(
        -2 * float(two_cluster_fit.log_likelihood().sum("subject").mean())
    )
    assert row["entropy"] == quality["entropy"][1]
    assert row["smallest_size"] == quality["size"][2]


@pytest.mark.parametrize("scale", ["deviance", "negative_log"])
def test_table_does_not_depend_on_the_arviz_scale(table, one_cluster_fit, scale):
    with import_arviz().rc_context({"stats.ic_scale": scale}):
        assert_frame_equal(cg.compare({"one": one_cluster_fit, "two": overlap.get_fit()}), table)


def test_list_of_fits_is_indexed_by_position(table, one_cluster_fit):
    list_table = cg.compare([overlap.get_fit(), one_cluster_fit])
    assert list_table.index.tolist() == [0, 1]
    np.testing.assert_array_equal(list_table["elpd"], table["elpd"][::-1])
    assert cg.compare([one_cluster_fit])["elpd_diff"].tolist() == [0]


def test_fits_of_different_data_raise(one_cluster_fit, survey_fit):
    visits = overlap.VISITS
    changed = visits.assign(y=visits["y"].mask(visits.index == 31, 0.0))
    with pytest.raises(ValueError, match=r"'a' and 'b' cannot be compared.*'y' differ.*subject 7"):
        cg.compare({"a": one_cluster_fit, "b": run_short_fit(changed)})
    with pytest.raises(ValueError, match="3992 and 3991 values of 'y'"):
        cg.compare([one_cluster_fit, run_short_fit(visits.iloc[1:])])
    with pytest.raises(ValueError, match="values of 'y' differ"):
        cg.compare([one_cluster_fit, run_short_fit(visits.assign(id=np.roll(visits["id"], 1)))])
    with pytest.raises(ValueError, match=r"outcomes are \['y'\] and \['salary'"):
        cg.compare([one_cluster_fit, survey_fit])


@pytest.mark.slow
def test_continuous_and_discrete_families_raise():
    counts = overlap.VISITS.assign(y=overlap.VISITS["y"].abs().round())
    poisson = cg.Model({"y": cg.Outcome("poisson")}, subject="id", clusters=1)
    with pytest.raises(ValueError, match="'y' has a density under one family"):
        cg.compare([run_short_fit(counts), run_short_fit(counts, poisson)])


def test_high_pareto_k_warning_names_the_fit():
    visits = overlap.VISITS
    with pytest.warns(UserWarning, match="1 outlier: 200 for subject 0"):
        fit = ONE_CLUSTER_MODEL.fit(
            visits.assign(y=visits["y"].mask(visits.index == 0, 200)), progress=False
        )
    with pytest.warns(UserWarning, match="elpd of 'outlier' is biased upward"):
        assert cg.compare({"outlier": fit})["pareto_k"].item() > 0.7


@pytest.mark.parametrize("fits", [[], {}, [ONE_CLUSTER_MODEL], {"a": None}, 3])
def test_invalid_fits_argument_raises(fits):
    with pytest.raises(ValueError, match="a dict or a list of"):
        cg.compare(fits)


def test_one_cluster_fit_has_trivial_quality_and_no_contrasts(one_cluster_fit):
    row = one_cluster_fit.quality().loc[1]
    assert row[["size", "share", "mean_probability", "entropy"]].tolist() == [998, 1, 1, 1]
    assert np.isnan(row["odds_correct"])
    with pytest.raises(ValueError, match="only one cluster"):
        one_cluster_fit.membership("age")
    with pytest.raises(ValueError, match="only one cluster"):
        one_cluster_fit.distal("normal", contrasts=True)


def test_known_labels_give_closed_form_intervals(one_cluster_fit):
    subset = overlap.SUBJECTS.iloc[10:22].assign(never=0)
    subject_count, tails, total = len(subset), [0.025, 0.975], subset.sum()
    expected = {
        ("normal", None): stats.t(
            subject_count - 1, subset["normal"].mean(), subset["normal"].sem()
        ),
        ("binary", None): stats.beta(total["binary"] + 0.5, subject_count - total["binary"] + 0.5),
        ("never", "bernoulli"): stats.beta(0.5, subject_count + 0.5),
        ("never", "poisson"): stats.gamma(0.5, scale=1 / subject_count),
    }
    for (name, family), distribution in expected.items():
        row = one_cluster_fit.distal(name, family=family, data=subset, adjust_effects=False).iloc[0]
        assert row["estimate"] == pytest.approx(distribution.mean(), rel=1e-3)
        if family != "poisson":  # whose sandwich adds a little for overdispersion
            np.testing.assert_allclose(row[["lower", "upper"]], distribution.ppf(tails), rtol=2e-3)
        assert distribution.ppf(0.97) < row["upper"] < distribution.ppf(0.98)
