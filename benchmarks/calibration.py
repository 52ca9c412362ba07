"""Simulation-based calibration (Talts et al. 2018) of end-to-end mixture fits.

    uv run benchmarks/calibration.py [replications]

Parameters come from fixed priors, and data from them by an independent SciPy model. The truth's
rank among the raw draws must then be uniform, for any function that ignores the labels.
"""

import sys
import warnings

import numpy as np
from common import describe_machine
from scipy import stats

import clustglmm_jax as cg
from tests.support.oracle import Oracle, simulate_visits
from tests.support.small_models import OUTCOMES, PRIORS

CHAIN_COUNT, DRAW_COUNT, THIN, BIN_COUNT = 2, 22, 12, 9  # 45 possible ranks, five per bin
OUTCOME_NAMES = ["normal", "count", "binary", "grade", "kind"]


def compute_label_invariants(draws):
    """Return the mixture's moments and shared parameters, from arrays with one leading axis."""
    weights = draws["weights"]
    values = {"e0": draws["e0"], "largest weight": weights.max(1)}
    for name, x in draws.items():
        if name.startswith(("beta", "sigma", "cutpoints")):
            x = x.reshape(*weights.shape, -1)
            mean = np.vecmat(weights, x)
            values[f"mean of {name}"] = mean
            values[f"spread of {name}"] = np.vecmat(weights, (x - mean[:, None]) ** 2).sum(1)
        elif name.startswith("fixed"):
            values[name] = x
    values["random_cov"] = draws["random_cov"][:, *np.triu_indices(draws["random_cov"].shape[1])]
    return {
        f"{name} {k}": column
        for name, x in values.items()
        for k, column in enumerate(x.reshape(len(x), -1).T)
    }


def check_calibration(replication_count, **cluster_options):
    outcomes = {name: OUTCOMES[name] for name in OUTCOME_NAMES}
    model = cg.Model(
        outcomes, subject="id", priors=PRIORS["default"], standardize=False, **cluster_options
    )
    rng, oracle = np.random.default_rng(0), Oracle(model, simulate_visits(40, 4))
    sample = oracle.draw_prior(rng, replication_count)
    values, truth = oracle.draw_outcomes(rng, sample), compute_label_invariants(sample)
    ranks = {name: [] for name in truth}
    for k in range(replication_count):
        data = oracle.frame.assign(**{name: y[k] for name, y in values.items()})
        raw = model.fit(
            data,
            chains=CHAIN_COUNT,
            draws=DRAW_COUNT,
            thin=THIN,
            warmup=100,
            seed=k,
            progress=False,
        ).raw
        statistics = compute_label_invariants(
            {
                name: x.values.reshape(CHAIN_COUNT * DRAW_COUNT, *x.shape[2:])
                for name, x in raw.items()
            }
        )
        for name in truth:
            ranks[name].append((statistics[name] < truth[name][k]).sum())
    bins = {
        name: np.bincount(
            np.array(x) * BIN_COUNT // (CHAIN_COUNT * DRAW_COUNT + 1), minlength=BIN_COUNT
        )
        for name, x in ranks.items()
    }
    p_values = {name: stats.chisquare(counts).pvalue for name, counts in bins.items()}
    worst = min(p_values, key=p_values.get)
    pooled = sum(bins.values())
    print(
        f"{cluster_options}: {len(bins)} functions, minimum p-value {p_values[worst]:.4f} ({worst})"
    )
    print("  fractions of all ranks in each ninth:", *(pooled / pooled.sum()).round(3), flush=True)
    return p_values[worst] * len(p_values) > 0.01


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # prior draws often have clusters that cannot be identified
    print(describe_machine())
    replication_count = int(sys.argv[1]) if sys.argv[1:] else 200
    passed = [
        check_calibration(replication_count, clusters=2),
        check_calibration(replication_count, max_clusters=3),
    ]
    sys.exit(
        0 if all(passed) else "The ranks are not uniform, at a level of 1% over all functions."
    )
