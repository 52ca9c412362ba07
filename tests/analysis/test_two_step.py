"""Membership and distal analyses. `benchmarks/two_step.py` measures their coverage."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import optimize, special, stats

from clustglmm_jax.analysis import distal, membership
from clustglmm_jax.analysis.two_step import FirstStep
from tests.support import overlap
from tests.support.overlap import SUBJECTS

pytestmark = pytest.mark.extended

TAILS, Z_CRITICAL = (0.025, 0.975), special.ndtri(0.975)
ODDS_COLUMNS = ["odds_ratio", "lower", "upper"]


@pytest.fixture(scope="module")
def fit():
    return overlap.get_fit()


def simulate_first_step(rng, labels, separation=2.0):
    """Simulate a first step with known parameters: each cluster shifts one normal coordinate."""
    weights = np.bincount(labels) / len(labels)
    signal = rng.normal(separation * np.eye(len(weights))[:, labels])
    probabilities = special.softmax(np.log(weights)[:, None] + separation * signal, axis=0)
    return FirstStep(
        pd.RangeIndex(len(labels)), np.stack([weights] * 2), np.stack([probabilities] * 2)
    )


def simulate_three_clusters(rng, subject_count):
    design = pd.DataFrame(
        {
            "Intercept": 1.0,
            "x": rng.normal(size=subject_count),
            "z": rng.integers(0, 2, subject_count),
        }
    )
    truth = np.array([[0, 0, 0], [-0.5, 1, -1], [0, -1, 1]])
    labels = (design.to_numpy() @ truth.T + rng.gumbel(size=(subject_count, 3))).argmax(1)
    return design, truth[1:].ravel(), labels


def assert_covers(table, truth, max_standard_errors=3.5):
    """Assert that `truth` is within `max_standard_errors`, as implied by the 95% intervals."""
    estimate, lower, upper = np.asarray(table, float).T
    assert (abs(estimate - truth) < max_standard_errors * (upper - lower) / (2 * Z_CRITICAL)).all()


# ---- The second step alone


def test_membership_is_the_mode_and_curvature_of_the_mixture_likelihood():
    rng = np.random.default_rng(0)
    design, _, labels = simulate_three_clusters(rng, 500)
    first_step, x = simulate_first_step(rng, labels), design.to_numpy()

    def compute_loss(b):
        eta = np.vstack([np.zeros(3), b.reshape(2, 3)]) @ x.T
        prior = ((eta - eta.mean(0)) ** 2).mean(1).sum() / membership.PRIOR_SD**2
        return (
            prior
            - np.log((special.softmax(eta, 0) * first_step.compute_likelihoods(0)).sum(0)).sum()
        )

    mode, steps = optimize.minimize(compute_loss, np.zeros(6)).x, 1e-3 * np.eye(6)
    hessian = [
        [
            sum(s * t * compute_loss(mode + s * a + t * b) for s in (1, -1) for t in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    sd = np.sqrt(np.diag(np.linalg.inv(np.divide(hessian, 4e-6))))
    table = membership.compute_odds_ratios(first_step, design, 0, TAILS)
    expected = mode[:, None] + np.outer(sd, [0, -Z_CRITICAL, Z_CRITICAL])
    np.testing.assert_allclose(np.log(table[ODDS_COLUMNS]), expected, atol=1e-4)


def test_estimates_are_unbiased_with_100000_subjects():
    rng = np.random.default_rng(0)
    design, truth, labels = simulate_three_clusters(rng, 100_000)
    first_step = simulate_first_step(rng, labels)
    assert_covers(
        np.log(membership.compute_odds_ratios(first_step, design, 0, TAILS)[ODDS_COLUMNS]), truth
    )

    means = np.array([0.2, 0.5, 0.7])
    outcomes = {
        "real": means[labels] + (rng.lognormal(size=len(labels)) - np.exp(0.5)) * (labels + 1),
        "count": rng.poisson(rng.gamma(0.5, 2 * means[labels])),
        "binary": rng.random(len(labels)) < means[labels],
    }
    for support, values in outcomes.items():
        # Half of the last cluster drops out, so the fitted weights do not hold for the rest.
        values = np.where((labels == 2) & (rng.random(len(labels)) < 0.5), np.nan, values)
        outcome = distal.DistalOutcome("z", values, support, None)
        assert_covers(
            distal.compute_distal_table(first_step, outcome, TAILS, contrasts=False).iloc[:, 1:],
            means,
        )


@pytest.mark.parametrize("support", ["real", "count", "binary"])
def test_intervals_have_nominal_coverage_for_small_cluster_and_rare_event(support):
    rng, labels, replication_count = np.random.default_rng(0), np.repeat([0, 1], [185, 15]), 300
    means, coverage_counts = np.array([0.03, 0.4]), 0
    for _ in range(replication_count):
        sample = {"real": rng.normal, "count": rng.poisson, "binary": lambda p: rng.binomial(1, p)}
        outcome = distal.DistalOutcome("z", 1.0 * sample[support](means[labels]), support, None)
        table = distal.compute_distal_table(
            simulate_first_step(rng, labels), outcome, TAILS, contrasts=False
        )
        coverage_counts += (table["lower"] < means) & (means < table["upper"])
    assert coverage_counts.min() >= stats.binom.ppf(0.001, replication_count, 0.95)


def test_cluster_without_values_has_nan_mean():
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    values = np.where(labels == 1, np.nan, labels + rng.poisson(1, 90))
    for support in ("real", "count"):
        outcome, first_step = (
            distal.DistalOutcome("z", values, support, None),
            simulate_first_step(rng, labels, separation=10),
        )
        with pytest.warns(UserWarning, match=r"Clusters \[2\] have fewer than two members"):
            table = distal.compute_distal_table(first_step, outcome, TAILS, contrasts=False)
        np.testing.assert_allclose(
            table["estimate"], pd.Series(values).groupby(labels).mean(), atol=0.6 / 30
        )
        with pytest.warns(UserWarning, match="fewer than two"):
            table = distal.compute_distal_table(first_step, outcome, TAILS, contrasts=True)
        has_empty_cluster = (table[["cluster", "reference"]] == 2).any(axis=1)
        assert (table["lower"].isna() == has_empty_cluster).all()


@pytest.mark.parametrize("support", ["real", "count", "binary"])
def test_covariate_that_predicts_cluster_and_outcome_is_adjusted_for(support):
    rng = np.random.default_rng(0)
    design, _, labels = simulate_three_clusters(rng, 20_000)
    inverse_link, sample = {
        "real": (np.positive, rng.normal),
        "count": (np.exp, rng.poisson),
        "binary": (special.expit, lambda p: rng.binomial(1, p)),
    }[support]
    means = inverse_link(np.array([[0], [0], [0.5]]) + (0.6 * design["x"] - design["z"]).to_numpy())
    outcome = distal.DistalOutcome("z", 1.0 * sample(means[labels, design.index]), support, None)
    first_step = simulate_first_step(rng, labels)
    table = distal.compute_distal_table(
        first_step, outcome, TAILS, contrasts=False, covariates=design
    )
    assert_covers(table.iloc[:, 1:], means.mean(1))
    assert distal.compute_distal_table(first_step, outcome, TAILS, contrasts=True)["lower"][0] > 0


def test_cluster_means_use_cluster_specific_effect_variances():
    rng, labels = np.random.default_rng(0), np.arange(20_000) % 2
    effects = rng.normal(0, np.array([0.3, 1.2])[labels])
    outcome = distal.DistalOutcome("z", 1.0 * rng.poisson(np.exp(effects)), "count", None)
    options = {"effects": np.tile(effects[:, None], (2, 2, 1, 1)), "has_cluster_covariances": True}
    table = distal.compute_distal_table(
        simulate_first_step(rng, labels, 10), outcome, TAILS, contrasts=False, **options
    )
    assert_covers(table.iloc[:, 1:], np.exp(np.array([0.3, 1.2]) ** 2 / 2))


# ---- Full fits


@pytest.mark.parametrize("name", ["real", "count", "binary"])
def test_outcome_driven_by_random_effect_has_equal_cluster_means(fit, name):
    rng, effects = np.random.default_rng(0), SUBJECTS["effect"]
    columns = {
        "real": rng.normal(effects, 0.5),
        "count": rng.poisson(np.exp(1 + 0.7 * effects)),
        "binary": rng.random(len(effects)) < special.expit(3 * effects),
    }
    table = pd.DataFrame(columns, SUBJECTS.index)
    adjusted, unadjusted = (
        fit.distal(name, data=table, contrasts=True, adjust_effects=adjust).iloc[:1, -3:]
        for adjust in (True, False)
    )
    assert_covers(adjusted, 0)
    assert unadjusted["lower"][0] > 0


def test_missing_covariates_of_a_distal_outcome_are_dropped_only_on_request(fit):
    table = SUBJECTS.assign(age=SUBJECTS["age"].mask(SUBJECTS.index.isin([7, 9])))
    with pytest.raises(ValueError, match="'age' is missing for 2 subjects"):
        fit.distal("normal", covariates="age", data=table)
    means = fit.distal("normal", covariates="age + male", data=table, dropna=True, draws=20)
    assert means.attrs["subjects"] == 996
    assert_covers(means.iloc[:, 1:], [0, 1])


def test_effects_are_recovered_and_exceed_those_on_assigned_labels(fit):
    actual = pd.DataFrame(overlap.estimate_two_step(fit, SUBJECTS)).set_index(0)
    assert_covers(actual, 1)
    # Assigned labels follow the random effect too, which offsets their attenuation for one outcome.
    assert (
        (overlap.estimate_from_labels(fit, SUBJECTS) / actual[1] < 0.9)
        .drop("follows the effect")
        .all()
    )


def test_intervals_include_first_step_uncertainty(fit):
    # Treating the weights as known would give a narrower interval than the posterior's.
    odds = np.log(fit.membership("1")[ODDS_COLUMNS].iloc[0].to_numpy())
    draws = special.logit(fit.posterior["weights"].sel(cluster=2).to_numpy())
    assert odds[0] == pytest.approx(draws.mean(), abs=4 * draws.std() / np.sqrt(200))
    assert (odds[2] - odds[0]) / Z_CRITICAL == pytest.approx(draws.std(), rel=4 / np.sqrt(2 * 200))


def test_reference_cluster_only_changes_contrasts(survey_fit):
    first, third = (survey_fit.membership("city", reference=k) for k in (1, 3))
    assert third.columns.tolist() == ["cluster", "term", *ODDS_COLUMNS]
    assert third["cluster"].tolist() == [1, 1, 2, 2]
    assert third["term"].tolist() == ["Intercept", "city"] * 2
    first, third = (table[ODDS_COLUMNS].to_numpy() for table in (first, third))
    np.testing.assert_allclose(third[:2], 1 / first[2:, [0, 2, 1]])
    np.testing.assert_allclose(third[2:, 0], first[:2, 0] / first[2:, 0])


def test_contrasts_agree_with_the_means(fit):
    means = fit.distal("binary")
    assert means.columns.tolist() == ["cluster", "estimate", "lower", "upper"]
    (p, q), table = means["estimate"], fit.distal("binary", contrasts=True)
    assert table[["cluster", "reference"]].drop_duplicates().to_numpy().tolist() == [[2, 1]]
    assert table.set_index("contrast")["estimate"].to_dict() == pytest.approx(
        {"difference": q - p, "ratio": q / p, "odds_ratio": q / (1 - q) * (1 - p) / p}
    )
    # Uncertain labels make the errors of the two means negatively correlated.
    assert (table["upper"] - table["lower"])[0] > np.hypot(*(means["upper"] - means["lower"]))
    narrow = fit.distal("binary", level=0.5)
    assert (narrow["lower"] > means["lower"]).all()


def test_results_are_invariant_to_table_layout(fit):
    long_table = fit.data
    tables = [
        SUBJECTS,
        SUBJECTS.reset_index().sample(frac=1, random_state=0).set_axis([0] * 1000),
        SUBJECTS.reset_index().astype({"id": "category"}).convert_dtypes(),
        SUBJECTS.reset_index().convert_dtypes(dtype_backend="pyarrow"),
        pd.concat([SUBJECTS, SUBJECTS.iloc[:1].rename({0: 5000})]),
        SUBJECTS.drop(overlap.UNOBSERVED_IDS),
        long_table.assign(age=long_table["age"].where(long_table["time"] == 2)).reindex(
            range(-1, len(long_table))
        ),
        long_table.set_index(["id", "time"]),
    ]
    expected = fit.membership("age + male", draws=4), fit.distal("binary", draws=4)
    for table in tables:
        before = table.copy()
        assert_frame_equal(fit.membership("age + male", data=table, draws=4), expected[0])
        assert_frame_equal(fit.distal("binary", data=table, draws=4), expected[1])
        assert_frame_equal(table, before)
    assert expected[0].attrs["subjects"] == 998


def test_results_are_equivariant_to_units_names_and_labels(fit):
    table = pd.DataFrame(
        {
            "born in $": 2000 + SUBJECTS["age"],
            "sex": SUBJECTS["male"].map({0: "f", 1: "m"}),
            "shifted": 1e9 + SUBJECTS["normal"],
            "tiny": 1e-9 * SUBJECTS["normal"],
            "large": 10**7 * SUBJECTS["overdispersed count"],
            "status": SUBJECTS["binary"].map({False: "alive", True: "dead"}),
        }
    )
    actual = fit.membership("sex + `born in $` + I(`born in $`^2)", data=table).set_index("term")
    expected = fit.membership("male + age + I(age**2)").set_index("term")
    np.testing.assert_allclose(actual.iloc[[1, 3]], expected.iloc[[1, 3]], rtol=1e-4)
    assert actual.index[1:3].tolist() == ["sex[T.m]", "born in $"]

    def compute_means(name, data=table):
        return fit.distal(name, data=data).iloc[:, 1:]

    assert_frame_equal(compute_means("shifted") - 1e9, compute_means("normal", None), atol=1e-5)
    assert_frame_equal(compute_means("tiny") * 1e9, compute_means("normal", None))
    # Only the prior's half event, among more than 500, does not scale.
    assert_frame_equal(
        compute_means("large") / 1e7, compute_means("overdispersed count", None), rtol=2e-3
    )
    assert_frame_equal(compute_means("status"), compute_means("binary", None))
    assert fit.distal("status", data=table).attrs["event"] == "dead"


def test_missing_covariates_are_dropped_only_on_request(fit):
    incomplete = SUBJECTS.assign(age=SUBJECTS["age"].mask(SUBJECTS.index.isin([7, 9])))
    for table in (incomplete, incomplete.dropna()):
        with pytest.raises(ValueError, match=r"'age' is missing for 2 subjects \(7, 9\).*dropna"):
            fit.membership("age", data=table)
        assert fit.membership("age", data=table, dropna=True).attrs["subjects"] == 996
        assert fit.distal("age", data=table).attrs["subjects"] == 996


def test_separation_gives_finite_results(fit):
    is_certain = fit.probabilities[2] > 0.9
    table = pd.DataFrame({"marker": is_certain, "count": is_certain * 3})
    with pytest.warns(UserWarning, match="'marker' almost completely separates clusters 2 and 1"):
        odds = fit.membership("marker", data=table)
    assert np.isfinite(odds[ODDS_COLUMNS]).all(axis=None)
    assert odds["odds_ratio"][1] > 100
    for name in table:
        means = fit.distal(name, data=table)
        assert 0 <= means["lower"][0] < means["upper"][0] < 0.05
        assert np.isfinite(fit.distal(name, data=table, contrasts=True)["upper"]).all()


INVALID_COLUMNS = SUBJECTS.assign(
    one=1,
    empty=np.nan,
    twice=2 * SUBJECTS["age"],
    infinite=SUBJECTS["age"].mask(SUBJECTS.index == 5, np.inf),
    commas=SUBJECTS["age"].round(1).astype(str).str.replace(".", ","),
    misspelled=np.resize(["Yes", "yes ", "no"], 1000),
    three=np.resize(["a", "b", "c"], 1000),
    date=pd.date_range("2020-01-01", periods=1000),
)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("time", {"data": None}, "'time' varies within 998 of the subjects: 0 has 0, 1, 2"),
        ("agee", {}, "Did you mean 'age'"),
        ("one", {}, "'one' is constant"),
        ("empty", {}, "'empty' has no value"),
        ("age + twice", {}, "'age', 'twice' are collinear"),
        ("infinite", {}, "'infinite' is missing or infinite"),
        ("commas", {}, "'commas' holds text"),
        ("misspelled", {}, "'Yes' and 'yes '"),
        ("date", {}, "'date' holds dates"),
        ("age^2", {}, r"I\(age\*\*2\)"),
        ("(1 | id)", {}, r"has a '\|'"),
        ("cluster ~ age", {}, "left-hand side"),
        ("0 + age", {}, "no intercept"),
        (["age"], {}, "A formula is text"),
        ("age", {"reference": 0}, "reference must be an integer from 1 to 2"),
        ("age", {"level": 95}, "level must be between"),
        ("age", {"draws": 1}, "draws must be"),
        ("age", {"dropna": "no"}, "dropna must be"),
        ("age", {"data": SUBJECTS["age"]}, "must be a pandas DataFrame"),
        ("age", {"data": SUBJECTS.rename(index=str)}, "match none of the fitted ones"),
        ("age", {"data": SUBJECTS.rename_axis(None)}, "subject id 'id' is not a column"),
    ],
)
def test_membership_rejects_invalid_arguments(fit, formula, options, message):
    with pytest.raises(ValueError, match=message):
        fit.membership(formula, **{"data": INVALID_COLUMNS} | options)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("y", {"data": None}, "outcome 'y' varies within"),
        ("died", {}, "'died' is not a column"),
        (SUBJECTS["age"], {}, "pass their table as data="),
        ("empty", {}, "'empty' has no value"),
        ("one", {"family": "gaussian"}, "'one' is constant"),
        ("infinite", {}, "'infinite' is inf"),
        ("commas", {}, "'commas' holds text"),
        ("three", {}, "'three' has more than two labels"),
        ("three", {"family": "bin"}, "'three' has more than two labels"),
        ("date", {}, "'date' holds dates"),
        ("age", {"family": "poisson"}, "negative or fractional"),
        ("age", {"family": "ordinal"}, "family must be one of"),
    ],
)
def test_distal_rejects_invalid_arguments(fit, column, options, message):
    with pytest.raises(ValueError, match=message):
        fit.distal(column, **{"data": INVALID_COLUMNS} | options)
