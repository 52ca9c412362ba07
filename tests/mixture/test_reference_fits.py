"""Default runs on public data, against lme4, ordinal, mixAK, clustGLMM and known truth."""

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from tests.support.published_models import PUBLISHED_MODELS
from tests.support.recovery import count_misclassified, match_clusters
from tests.support.reference import load_dataset, load_reference_results

# The platelet and seizure counts are overdispersed, but the reference fits are Poisson.
pytestmark = [
    pytest.mark.extended,
    pytest.mark.filterwarnings("ignore:'(platelet|y)' is overdispersed"),
]


def fit_published_model(name, seed=0):
    model, dataset_name = PUBLISHED_MODELS[name]
    return model.fit(load_dataset(dataset_name), seed=seed, progress=False)


def test_psurvey_clusters_are_recovered():
    fit = fit_published_model("psurvey")
    assert fit.converged
    assert fit.n_clusters == 3
    assert (
        count_misclassified(fit, load_dataset("psurvey_latent").groupby("i")["g"].first())
        <= 0.026 * 500
    )
    assert fit.posterior["sigma_income"].mean() == pytest.approx(10.55, abs=0.06)


def test_mixed_type_parameters_are_recovered():
    fit, truth = (
        fit_published_model("mixed_type"),
        load_reference_results("mixed_type_truth")["truth"],
    )
    groups = fit.data.groupby("i")["g"].first()
    assert fit.converged
    assert count_misclassified(fit, groups) <= 3

    effects = truth["random_intercepts"]
    values = {f"beta_y{k}": truth[f"beta_{k}"]["by_group"] for k in ("num", "poi", "bin", "ord")}
    values |= {
        "beta_ycat": np.swapaxes(truth["beta_cat"]["by_group"], 1, 2),
        "sigma_ynum": truth["sd_num"],
        "cutpoints_yord": truth["c_ord"]["by_group"],
        "weights": truth["group_probabilities"],
        "random_sd": effects["sd"],
        "random_corr": effects["correlation"],
    }
    bounds = fit.relabel(match_clusters(fit, groups)).posterior.quantile(
        [0.025, 0.975], ["chain", "draw"]
    )
    is_covered = {
        k: (bounds[k][0].values <= x) & (bounds[k][1].values >= x) for k, x in values.items()
    }
    is_covered["random_corr"] = is_covered["random_corr"][np.triu_indices(5, 1)]
    assert np.concatenate([x.ravel() for x in is_covered.values()]).mean() >= 0.85


def test_pbc910_agrees_with_mixak():
    fit, reference = (
        fit_published_model("pbc910"),
        load_reference_results("mixak_pbc910")["posterior"],
    )
    assert fit.converged
    means = fit.posterior.mean(["chain", "draw"])
    for k in (1, 2):
        cluster_means = means.sel(cluster=k)
        actual = {f"w{k}": cluster_means["weights"]}
        for name in ("lbili", "platelet", "spiders"):
            terms = zip(["intercept", "month"], cluster_means[f"beta_{name}"], strict=False)
            actual |= {f"mean{k}.{name}_{term}": value for term, value in terms}
        for key, value in actual.items():
            assert float(value) == pytest.approx(
                reference[key]["mean"], abs=reference[key]["sd"]
            ), key
    clusters = load_dataset("mixak_pbc910_probabilities", "reference").set_index("id")["cluster"]
    assert (fit.assignments["cluster"] == clusters).mean() >= 0.95


def load_epil():
    return load_dataset("epil").assign(
        progabide=lambda d: (d["trt"] == "progabide") * 1,
        t=lambda d: (d["period"] - 2.5) / 5,
        exposure=lambda d: np.log(d["base"] / 4),
    )


GLMMS = {
    "gaussian_sleepstudy": ("Subject", "Reaction", {"fixed": "Days", "random": "Days"}),
    "poisson_epil_offset": ("subject", "y", {"fixed": "progabide + period", "offset": "exposure"}),
    "poisson_epil_slope": ("subject", "y", {"fixed": "lbase + progabide + t", "random": "t"}),
    "ordinal_respdis": ("id", "y", {"fixed": "trt + visit"}),
    "ordinal_wine": ("judge", "rating", {"cluster": "temp + contact"}),
    "binary_pbc910": ("id", "spiders", {"cluster": "month"}),
}


@pytest.mark.parametrize("case", GLMMS)
def test_one_cluster_is_within_half_a_standard_error_of_maximum_likelihood(case):
    (family, dataset_name, *_), (subject, name, formulas) = case.split("_"), GLMMS[case]
    reference = load_reference_results(f"glmm_{case}")
    reference = reference.get("fits", [reference])[-1]
    outcome = cg.Outcome(family.replace("binary", "bernoulli"), **formulas)
    data = load_epil() if dataset_name == "epil" else load_dataset(dataset_name)
    fit = cg.Model({name: outcome}, subject=subject, clusters=1).fit(data, progress=False)
    assert fit.converged

    means = fit.posterior.mean(["chain", "draw"])
    kinds = [k for kind in ("beta", "fixed", "cutpoints") if (k := f"{kind}_{name}") in means]
    actual = np.concatenate([means[kind].values.ravel() for kind in kinds])
    estimates = pd.Series(reference["beta"] | reference.get("thresholds", {}))
    standard_errors = pd.Series(reference["beta_se"] | reference.get("thresholds_se", {}))
    assert (abs(actual - estimates) / standard_errors).max() < 0.5
    if family == "gaussian":
        assert float(means[f"sigma_{name}"][0]) == pytest.approx(25.6, rel=0.05)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning")
@pytest.mark.parametrize("name", ["psurvey", "pbc910", "mixed_type"])
def test_default_runs_converge_for_nearly_every_seed(name):
    assert sum(fit_published_model(name, seed).converged for seed in range(20)) >= 19
