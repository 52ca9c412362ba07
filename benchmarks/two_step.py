"""Bias and coverage of `Fit.membership` and `Fit.distal`, beside regression on assigned labels.

    python benchmarks/two_step.py [--replications 200] [--subjects 1000]

Two clusters overlap so that the entropy is near 0.6. Two covariates predict the cluster, and five
distal outcomes depend on it, one of them on the random intercept too. Every effect is 1: as a log
odds ratio, a difference or a log ratio. Each replication is a full default fit. The exit status is
1 if an effect is off by more than 10% on average, or if its 95% intervals cover under 90% of runs.
"""

import argparse
import sys
import warnings

import numpy as np
import pandas as pd
from scipy import optimize, special
from tqdm import trange

import clustglmm_jax as cg

VISIT_COUNT, SLOPE = 4, 0.9
MODEL = cg.Model({"y": cg.Outcome("gaussian", cluster="time")}, subject="id", clusters=2)
# Each distal outcome's contrast, and the scale on which that is a difference of means.
DISTAL_CONTRASTS = {
    "normal": ("difference", np.positive),
    "follows the effect": ("difference", np.positive),
    "skewed": ("difference", np.positive),
    "binary": ("odds_ratio", special.logit),
    "overdispersed count": ("ratio", np.log),
}


def simulate_dataset(rng, subject_count):
    """Return the table of visits and the table of subjects."""
    age, male = rng.normal(size=subject_count), rng.integers(0, 2, subject_count)
    is_rising = rng.random(subject_count) < special.expit(-1 + age + male)
    subjects = {
        "age": age,
        "male": male,
        "normal": rng.normal(is_rising),
        "skewed": is_rising + rng.exponential(size=subject_count),
        "binary": rng.random(subject_count) < special.expit(-0.5 + is_rising),
        "overdispersed count": rng.poisson(rng.gamma(2, np.exp(0.5 + is_rising) / 2)),
    }
    ids, time = np.indices((subject_count, VISIT_COUNT)).reshape(2, -1)
    effects = rng.normal(size=subject_count)
    y = rng.normal(effects[ids] + SLOPE * is_rising[ids] * time)
    subjects |= {"effect": effects, "follows the effect": rng.normal(is_rising + effects)}
    return pd.DataFrame({"id": ids, "time": time, "y": y}), pd.DataFrame(subjects).rename_axis("id")


def estimate_two_step(fit, subjects):
    """Yield the name, estimate and interval bounds of each effect, on the link scale."""
    odds = fit.membership("age + male", data=subjects).set_index("term")
    for term in ("age", "male"):
        yield term, *np.log(odds.loc[term, ["odds_ratio", "lower", "upper"]].astype(float))
    for name, (contrast, _) in DISTAL_CONTRASTS.items():
        table = fit.distal(name, data=subjects, contrasts=True).set_index("contrast")
        values = table.loc[contrast, ["estimate", "lower", "upper"]].astype(float)
        yield name, *(values if contrast == "difference" else np.log(values))


def estimate_from_labels(fit, subjects):
    """Return the estimates that treat each subject's most probable cluster as known."""
    is_rising = fit.assignments["cluster"].to_numpy() == 2
    columns = subjects[["age", "male"]].assign(intercept=1).to_numpy()
    logit = optimize.root(
        lambda coefficients: (is_rising - special.expit(columns @ coefficients)) @ columns,
        np.zeros(3),
    )
    means = subjects.groupby(is_rising).mean()
    return [
        *logit.x[:2],
        *(np.diff(transform(means[name]))[0] for name, (_, transform) in DISTAL_CONTRASTS.items()),
    ]


def run_replication(seed, subject_count):
    visits, subjects = simulate_dataset(np.random.default_rng(seed), subject_count)
    with warnings.catch_warnings(action="ignore", category=cg.ConvergenceWarning):  # counted below
        fit = MODEL.fit(visits, seed=seed, progress=False)
    slopes = fit.posterior["beta_y"].sel(y_term="time").mean(("chain", "draw"))
    fit = fit.relabel(np.argsort(slopes.to_numpy()) + 1)
    table = pd.DataFrame(
        estimate_two_step(fit, subjects), columns=["effect", "estimate", "lower", "upper"]
    )
    return table.assign(
        on_labels=estimate_from_labels(fit, subjects),
        covered=(table["lower"] < 1) & (table["upper"] > 1),
        entropy=fit.quality()["entropy"].iloc[0],
        converged=fit.converged,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--subjects", type=int, default=1000)
    options = parser.parse_args()
    results = pd.concat(
        run_replication(seed, options.subjects) for seed in trange(options.replications)
    )
    summary = results.groupby("effect", sort=False).agg(
        mean=("estimate", "mean"),
        mean_se=("estimate", "sem"),
        coverage=("covered", "mean"),
        mean_on_labels=("on_labels", "mean"),
    )
    print(f"{options.replications} replications of {options.subjects} subjects; every effect is 1")
    print(f"Entropy {results['entropy'].mean():.3f}; {results['converged'].mean():.1%} converged")
    print(summary.round(3).to_string())
    return int((abs(summary["mean"] - 1) > 0.1).any() or (summary["coverage"] < 0.9).any())


if __name__ == "__main__":
    sys.exit(main())
