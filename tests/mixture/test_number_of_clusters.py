"""The sparse mixture finds the true number of clusters under the default priors."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import clustglmm_jax as cg

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning"),
]

MODEL = cg.Model(
    {
        "level": cg.Outcome("gaussian", cluster="time"),
        "count": cg.Outcome("poisson", cluster="time"),
        "flag": cg.Outcome("bernoulli", cluster="time"),
    },
    subject="id",
)
WEIGHTS = {f"{k} equal": [1 / k] * k for k in range(1, 7)} | {
    "one of 3%": [0.57, 0.4, 0.03],
    "6 decreasing": [0.3, 0.25, 0.18, 0.12, 0.09, 0.06],
}
CI_CASES = ("1 equal", "3 equal")


def build_visits(subject_count):
    return pd.DataFrame(
        {
            "id": np.arange(subject_count).repeat(6),
            "time": np.tile(np.linspace(-1, 1, 6), subject_count),
        }
    )


def build_parameters(weights, directions):
    return {
        "weights": weights,
        "beta_level": directions[0],
        "beta_count": [1, 0] + 0.4 * directions[1],
        "beta_flag": 0.3 * directions[0],
        "sigma_level": np.ones(len(weights)),
        "random_cov": np.diag([0.5, 0.1, 0.5]),
    }


def compute_bayes_error(params):
    data, _ = MODEL.simulate(build_visits(2000), params)
    single_cluster_params = [params | {"weights": unit} for unit in np.eye(len(params["weights"]))]
    likelihoods = np.array(
        [MODEL.log_likelihood(data, x, nodes=1) for x in single_cluster_params]
    ).T
    return 1 - special.softmax(likelihoods + np.log(params["weights"]), 1).max(1).mean()


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.ci] * (x in CI_CASES)) for x in WEIGHTS]
)
def test_true_cluster_count_is_found_for_nine_of_ten_seeds(case):
    weights = WEIGHTS[case]
    # The vertices of an octahedron, in the level, its slope and the counts' level.
    vertices = np.zeros((6, 3, 2))
    vertices[:, [0, 0, 1], [0, 1, 0]] = np.vstack([np.eye(3), -np.eye(3)])
    directions = vertices[: len(weights)].swapaxes(0, 1)

    def compute_excess_error(separation):
        return compute_bayes_error(build_parameters(weights, separation * directions)) - 0.02

    separation = optimize.brentq(compute_excess_error, 0.2, 5, xtol=0.02) if len(weights) > 1 else 1
    # At this overlap 15 subjects do not outweigh the prior of a cluster's seven parameters; 30 do.
    subject_count, cluster_counts = 1000 if min(weights) < 0.05 else 500, []
    for seed in range(10):
        data, _ = MODEL.simulate(
            build_visits(subject_count),
            build_parameters(weights, separation * directions),
            seed=seed,
        )
        cluster_counts.append(MODEL.fit(data, seed=seed, progress=False).n_clusters)
    assert cluster_counts.count(len(weights)) >= 9, cluster_counts


def test_given_cluster_count_with_empty_cluster_warns():
    data, _ = MODEL.simulate(build_visits(40), build_parameters([1], np.zeros((2, 1, 2))))
    with pytest.warns(UserWarning, match="is empty in .* of the draws"):
        cg.Model(MODEL.outcomes, subject="id", clusters=4).fit(data, draws=200, progress=False)
