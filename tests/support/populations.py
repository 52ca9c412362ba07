"""Simulated panels of one outcome. All have one shape, so they share compiled programs."""

import jax
import numpy as np
import pandas as pd

import clustglmm_jax as cg
from clustglmm_jax._progress import show_progress
from clustglmm_jax._threads import limit_blas_threads
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.runner import create_executor
from clustglmm_jax.mixture.selection.choice import SEARCH_COUNT
from clustglmm_jax.mixture.selection.plan import SelectionPlan, run_plans

SUBJECT_COUNT, VISIT_COUNT = 220, 6
IDS = np.arange(SUBJECT_COUNT).repeat(VISIT_COUNT)
TIME = np.tile(np.linspace(-0.5, 0.5, VISIT_COUNT), SUBJECT_COUNT)


def create_model(family="gaussian", **options):
    return cg.Model({"y": cg.Outcome(family, cluster="time")}, subject="id", **options)


def simulate_population(kind, seed=0):
    """Return one population with continuous variation of this `kind`, or clusters."""
    rng = np.random.default_rng(seed)
    level, second_effect = rng.normal(size=(2, SUBJECT_COUNT))[:, IDS]
    noise = rng.normal(size=len(IDS))
    outcomes = {
        "normal": level + noise,
        "slopes": level + 4 * second_effect * TIME + 0.7 * noise,
        "variances": level + np.exp(0.5 * second_effect) * noise,
        "skewed outcome": np.exp(0.7 * level + 0.3 * noise),
        "skewed levels": 2 * rng.exponential(size=SUBJECT_COUNT)[IDS] + noise,
        "long-tailed levels": rng.standard_t(4, SUBJECT_COUNT)[IDS] + 0.5 * noise,
        "uniform levels": rng.uniform(0, 10, SUBJECT_COUNT)[IDS] + noise,
        "five-point scale": np.clip(np.round(3 + 0.7 * level + 0.35 * noise), 1, 5),
        "overdispersion": rng.poisson(np.exp(2 + 0.5 * level) * rng.gamma(3, 1 / 3, len(IDS))),
        "two slopes": level + 7 * (IDS % 3 == 0) * TIME + noise,
        "two levels": level + 6 * (IDS % 3 == 0) + noise,
        "unequal spreads": np.where(IDS % 3 == 0, 12 + 2.5 * level, 0.3 * level) + 0.5 * noise,
        "zeros": np.where(IDS % 3 == 0, 0, 8 + level + 1.5 * noise),
        "ceiling": np.where(IDS % 3 == 0, 30, np.round(20 + level + 1.5 * noise)),
    }
    return pd.DataFrame({"id": IDS, "time": TIME, "y": outcomes[kind]})


def get_true_labels():
    """Return the labels of the kinds that have two clusters."""
    return pd.Series(np.arange(SUBJECT_COUNT) % 3 == 0)


def choose_model(model, data):
    """Run the choice alone, which avoids compiling the chosen model's sampler."""
    plan = SelectionPlan.create(model, model.prepare_dataset(data))
    with limit_blas_threads(), show_progress(False) as bar:
        executor = create_executor(
            plan.dataset.target, SEARCH_COUNT, jax.local_devices(), RunControl(bar)
        )
        return executor.map_groups(run_plans, {None: plan})[None]
