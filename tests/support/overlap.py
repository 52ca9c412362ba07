"""The benchmark's two overlapping clusters, fitted once. The rising one is cluster 2."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np

_BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "two_step.py"))
MODEL = _BENCHMARK["MODEL"]
estimate_two_step = _BENCHMARK["estimate_two_step"]
estimate_from_labels = _BENCHMARK["estimate_from_labels"]
UNOBSERVED_IDS = [3, 500]

VISITS, SUBJECTS = _BENCHMARK["simulate_dataset"](np.random.default_rng(0), 1000)
VISITS = VISITS.join(SUBJECTS, on="id").assign(
    y=VISITS["y"].mask(VISITS["id"].isin(UNOBSERVED_IDS))
)


@cache
def get_fit():
    return MODEL.fit(VISITS, progress=False)
