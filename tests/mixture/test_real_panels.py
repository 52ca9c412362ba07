"""Default fits, and fits of two and three clusters, on public panels."""

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import clustglmm_jax as cg
from tests.support.posteriors import assert_same_posterior
from tests.support.published_models import PUBLISHED_MODELS
from tests.support.real_panels import PANELS, load_panel, plant_cluster
from tests.support.recovery import count_misclassified, match_clusters
from tests.support.reference import REPOSITORY_ROOT, load_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
CI_PANELS = ("sleepstudy", "epil", "ChickWeight", "pbcseq")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.ci] * (x in CI_PANELS)) for x in PANELS]
)
def test_default_fit_converges_to_same_cluster_count_for_three_seeds(name):
    model, data = load_panel(name)
    fits = [model.fit(data, seed=seed, progress=False) for seed in range(3)]
    assert [fit.problems for fit in fits] == [()] * 3
    assert len({fit.n_clusters for fit in fits}) == 1
    assert min(fit.quality()["size"].min() for fit in fits) >= 3


@pytest.mark.parametrize("clusters", [2, 3])
@pytest.mark.parametrize("name", PANELS)
def test_given_cluster_count_converges_or_is_reported_as_unsupported(name, clusters):
    model, data = load_panel(name, clusters=clusters)
    fit = model.fit(data, progress=False)
    if not fit.converged:
        assert fit.quality()["entropy"].iloc[0] <= 0.6
        assert "do not support" in fit.problems[0]


@pytest.mark.parametrize(
    ("name", "outcome", "time"),
    [("Milk", "protein", "Time"), ("Sitka", "size", "Time"), ("PSID", "log_wage", "year")],
)
def test_planted_cluster_is_recovered(name, outcome, time):
    model, data = load_panel(name)
    planted_data, is_planted = plant_cluster(data, model.subject, outcome, time)
    before, after = (model.fit(x, progress=False) for x in (data, planted_data))
    assert after.converged
    assert after.n_clusters <= before.n_clusters + 1
    table = pd.crosstab(after.assignments["cluster"], is_planted)
    assert table.max(axis=1).sum() >= 0.97 * len(is_planted)


@pytest.mark.ci
def test_default_fit_recovers_psurvey_clusters():
    model, _ = PUBLISHED_MODELS["psurvey"]
    outcomes = {name: cg.Outcome(x.family, cluster=x.cluster) for name, x in model.outcomes.items()}
    fit = cg.Model(outcomes, subject="i").fit(load_dataset("psurvey"), progress=False)
    assert (fit.n_clusters, fit.converged) == (3, True)
    assert (
        count_misclassified(fit, load_dataset("psurvey_latent").groupby("i")["g"].first())
        <= 0.026 * 500
    )


@pytest.mark.ci
def test_first_readme_example_converges_to_two_clusters():
    readme, namespace = (REPOSITORY_ROOT / "README.md").read_text("utf-8"), {}
    exec(readme.split("```python")[1].split("```")[0], namespace)
    plt.close("all")
    assert (namespace["fit"].n_clusters, namespace["fit"].converged) == (2, True)


def test_negligible_modes_are_excluded():
    model, data = load_panel("gapminder", clusters=2)
    fits = [model.fit(data, seed=seed, progress=False) for seed in range(3)]
    assert all("negligible evidence" in " ".join(repr(fit).split()) for fit in fits)
    assert len({tuple(fit.quality()["size"]) for fit in fits}) == 1


def test_mode_jumps_preserve_posterior_and_are_saved(tmp_path):
    model, data = load_panel("ChickWeight", clusters=3)
    fit = model.fit(data, progress=False)
    assert "jumps between the modes" in " ".join(repr(fit).split())
    long_fit = model.fit(data, draws=1500, thin=10, progress=False)
    matched = long_fit.relabel(match_clusters(long_fit, fit.assignments["cluster"]))
    assert_same_posterior(fit.summary(), matched.summary())
    fit.save(tmp_path / "fit.nc")
    resumed = [x.resume(20, progress=False).raw for x in (fit, cg.load(tmp_path / "fit.nc"))]
    assert resumed[0].identical(resumed[1])
