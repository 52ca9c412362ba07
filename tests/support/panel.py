"""A small panel whose variants all share one compiled program."""

import numpy as np
import pandas as pd

import clustglmm_jax as cg


def build_model(level="level", time="time", **options):
    outcomes = {
        level: cg.Outcome("gaussian", cluster=f"`{time}` + I(`{time}`**2)"),
        "count": cg.Outcome("poisson", cluster=f"`{time}`"),
        "flag": cg.Outcome("bernoulli"),
    }
    return cg.Model(outcomes, **{"subject": "id", "max_clusters": 5} | options)


TRUTH = {
    "weights": [0.6, 0.4],
    "beta_level": [[0, 1, 0], [3, -1, 0.2]],
    "sigma_level": [1, 1],
    "beta_count": [[1, 0], [0, 0.4]],
    "beta_flag": [[-1], [1]],
    "random_cov": np.diag([0.5, 0.2, 1]),
}


def simulate_data(subject_count=200, seed=0, **overrides):
    visits = pd.DataFrame(
        {"id": np.arange(subject_count).repeat(5), "time": np.tile(range(5), subject_count)}
    )
    return build_model().simulate(visits, TRUTH | overrides, seed=seed)
