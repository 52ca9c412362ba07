"""Unit tests of the mode search and model selection, on inputs that need no sampler."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

import clustglmm_jax as cg
from clustglmm_jax.analysis.outliers import find_outliers
from clustglmm_jax.inference import modes, splits
from clustglmm_jax.mixture.selection.bimodality import compute_bimodality
from clustglmm_jax.mixture.selection.criterion import Candidate, tabulate_candidates
from clustglmm_jax.mixture.selection.extensions import OutcomeExtension
from clustglmm_jax.mixture.selection.plan import SelectionPlan
from clustglmm_jax.posterior import convergence
from clustglmm_jax.posterior.relabeling import ChainReport

pytestmark = pytest.mark.quick


def create_plan(outcome, visit_count=6, **options):
    rng, ids = np.random.default_rng(0), np.arange(30).repeat(visit_count)
    time = np.tile(np.arange(visit_count), 30)
    columns = {"id": ids, "t": time, "dose (mg)": rng.random(len(ids)), "arm": ids % 2}
    data = pd.DataFrame(columns | {"y": rng.integers(2, size=len(ids))})
    model = cg.Model({"y": outcome}, subject="id", **options)
    return SelectionPlan.create(model, model.prepare_dataset(data))


@pytest.mark.parametrize(
    ("family", "cluster", "visit_count", "expected"),
    [
        ("gaussian", "t + I(t^2)", 6, ("t", "I(t ** 2)")),
        ("gaussian", "t + I(t^2)", 3, ("t",)),
        ("gaussian", "t", 2, ()),
        ("gaussian", "t * arm", 6, ("t",)),
        ("gaussian", "C(t)", 6, ("t",)),
        ("gaussian", "bs(t, df=5)", 8, ("t",)),
        ("poisson", "`dose (mg)`", 6, ("`dose (mg)`",)),
        ("bernoulli", "t + I(t^2)", 6, ("t",)),
    ],
)
def test_possible_slopes(family, cluster, visit_count, expected):
    (extension,) = create_plan(cg.Outcome(family, cluster=cluster), visit_count).extensions
    assert extension == OutcomeExtension(expected, family == "gaussian", family == "poisson")


def test_explicit_options_are_not_extended():
    outcome = cg.Outcome("gaussian", cluster="t", random="1", subject_variance=False)
    plan = create_plan(outcome, varying="sigma")
    assert plan.extensions == [OutcomeExtension()]
    assert plan.dataset.design.regressions[0].outcome == outcome
    assert plan.dataset.design.varying == {"sigma"}


def test_explicit_cluster_count_keeps_the_released_defaults():
    model = cg.Model({"y": cg.Outcome("gaussian", cluster="t")}, subject="id", clusters=2)
    assert model.varying == ("sigma", "cutpoints")
    assert (model.outcomes["y"].random, model.outcomes["y"].subject_variance) == ("1", False)


def choose_cluster_count(*rows):
    """Each row is the log evidence, label entropy, bimodality and smallest size of 2, 3, ..."""
    candidates = [Candidate([500], 0, 0, np.nan, np.nan, True)]
    for count, (evidence, entropy, bimodality, size) in enumerate(rows, start=2):
        sizes = [100] * (count - 1) + [size]
        candidates.append(Candidate(sizes, evidence, entropy, bimodality, 0.75, True))
    return tabulate_candidates(candidates)["chosen"].idxmax()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param([(20, 30, 3, 30), (10, 60, 0, 9)], 2, id="clear peak waives the entropy"),
        pytest.param([(20, 30, 3, 30), (21, 60, 3, 9)], 1, id="plateau does not"),
        pytest.param([(-5, 90, 0, 90), (80, 20, 9, 90)], 3, id="criterion is not monotone"),
        pytest.param([(50, 5, 9, 90), (52, 6, 9, 90)], 2, id="near tie selects fewer clusters"),
        pytest.param([(50, 5, -9, 30)], 1, id="skew"),
        pytest.param([(50, 5, 9, 90), (900, 5, 9, 2)], 2, id="two subjects"),
    ],
)
def test_criterion(rows, expected):
    assert choose_cluster_count(*rows) == expected


@pytest.mark.usefixtures("double")
def test_bimodality_distinguishes_a_gap_from_skew():
    rng, jitted_bimodality = np.random.default_rng(0), jax.jit(compute_bimodality)

    def measure_bimodality(values, threshold):
        upper = special.expit(5 * (values - threshold))
        means = [np.average(values, weights=x) for x in (1 - upper, upper)]
        positions = (values - means[0]) / (means[1] - means[0])
        return jitted_bimodality(positions, np.ones(len(values)), np.array([1 - upper, upper]))

    assert measure_bimodality(rng.normal(size=400) + 5 * (np.arange(400) < 60), 2.8) > 10
    assert measure_bimodality(rng.lognormal(0, 0.7, 400), 3) < -10


@pytest.mark.usefixtures("double")
def test_bimodal_split_finds_a_gap_that_is_not_the_longest_axis():
    rng, group = np.random.default_rng(0), np.arange(300) % 4 == 0
    points = rng.normal(size=(5, 300)) * [[30], [20], [10], [10], [1]]
    points[4] += 10 * group
    is_member = np.arange(300) < 280
    points = np.where(is_member, np.linalg.qr(rng.normal(size=(5, 5)))[0] @ points, np.nan)
    split = splits.find_bimodal_split(points, is_member, rng.normal(size=(splits.START_COUNT, 5)))
    assert any((split.is_moved == (x & is_member)).all() for x in (group, ~group))


def test_chains_cover_comparable_modes_and_skip_negligible_ones():
    # A negligible mode; the best; the best, relabeled; and a second one.
    labels = [[0, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]]
    indices, comparable = modes.select_modes(np.array([-30, 0, -1, -3]), np.eye(2)[labels].mT, 4)
    assert comparable == [1, 2, 3]
    assert indices.tolist() == [1, 3, 2, 1]


def format_problems(sizes, entropy, *, draw_count, r_hat=1.05, modal_counts=None):
    count = len(sizes)
    reports = [
        ChainReport(k, modal, 1, 1, "used" if modal == count else "few draws")
        for k, modal in enumerate(modal_counts or [count] * 4)
    ]
    run = SimpleNamespace(
        is_finite=np.ones((4, 1), bool),
        draw_count=draw_count,
        chains=[None],
        settings=SimpleNamespace(thin=1),
        info=SimpleNamespace(timed_out=False),
    )
    selection = SimpleNamespace(reports=reports, cluster_count=count)
    table = pd.DataFrame({"ess_bulk": [50.0], "r_hat": [r_hat]}, ["weights[1]"])
    partition = convergence.Partition(np.array(sizes), entropy)
    result = convergence.assess_convergence(
        run, selection, table, partition, is_sparse=bool(modal_counts)
    )
    return " ".join(result.problems)


def test_convergence_problems_suggest_the_applicable_action():
    message = format_problems([50, 40, 2], 0.9, draw_count=500)
    assert "do not support 3 clusters" in message
    assert "clusters=2" in message
    assert "resume" not in message

    message = format_problems(
        [50, 40, 30, 20, 10, 1], 0.9, draw_count=500, modal_counts=[6, 6, 5, 7]
    )
    assert "clusters=5" in message
    assert "clusters=6" not in message

    assert "they overlap, with entropy 0.30" in format_problems([50, 40], 0.3, draw_count=4000)
    assert "resume" in format_problems([50, 40], 0.3, draw_count=100)
    assert "resume" in format_problems([50, 40], 0.9, draw_count=4000)


@pytest.mark.parametrize("visit_count", [1, 2, 6])
def test_outlier_detection_flags_sentinel_values_but_not_tails(visit_count):
    rng, ids = np.random.default_rng(0), np.arange(600) // visit_count
    time = rng.random((600, 1))
    normal = rng.normal(size=600)[ids] + 3 * time[:, 0] + rng.normal(size=600)
    for values in (normal, np.exp(normal / 3), np.round(normal / 4)):
        assert not len(find_outliers(values, time, ids))
    normal[[13, 400]] = -99, 999
    assert find_outliers(normal, time, ids).tolist() == [400, 13]
