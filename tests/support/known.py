"""Fits whose draws all equal known parameters, for exact tests of what is computed from a fit."""

import functools
from dataclasses import replace

import numpy as np
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax.design.variables import from_data_scale, list_variables
from clustglmm_jax.inference.gibbs import StepInfo, get_stage_names
from clustglmm_jax.inference.run import Run, RunInfo, Settings, Snapshots
from clustglmm_jax.models.parameters import Parameters
from clustglmm_jax.posterior.identified import IdentifiedPosterior
from tests.support.oracle import Oracle, simulate_visits
from tests.support.small_models import OUTCOMES

# Chains by draws. The product is the largest `draws` that a test can request.
_DRAW_SHAPE = (2, 10_000)


def _repeat_for_draws(x):
    return np.broadcast_to(x, (*_DRAW_SHAPE, *np.shape(x)))


def build_fit_at_parameters(model, data, params):
    """Return a `Fit` whose draws all equal `params`, with the clusters in their given order.

    It has no draws of labels or random effects. `assign_labels` adds labels.
    """
    dataset = model.prepare_dataset(data)
    weights, coefficients, precision, random_precision = map(
        _repeat_for_draws, from_data_scale(dataset.design, params)
    )
    unused = _repeat_for_draws(np.nan)
    parameters = Parameters(
        np.log(weights), unused, coefficients, precision, unused, random_precision, random_precision
    )
    sizes = weights * dataset.layout.observed.sum()
    stage_count = len(get_stage_names(dataset.layout.data.structure))
    stages = _repeat_for_draws(np.ones((stage_count, weights.shape[2])))
    step_info = StepInfo(
        parameters,
        sizes,
        _repeat_for_draws(0.0),
        unused,
        unused,
        stages,
        unused,
        _repeat_for_draws(np.zeros(0)),
    )
    # As in a user's NumPyro run with fixed labels, component k is cluster k + 1.
    settings = Settings(
        chains=_DRAW_SHAPE[0],
        warmup=0,
        thin=1,
        seed=0,
        keep=(),
        shared_start=False,
        sampler="numpyro",
    )
    no_snapshots = Snapshots(np.empty((_DRAW_SHAPE[0], 0, 0)), _DRAW_SHAPE[1] + 1)
    run = Run(settings, (), step_info, no_snapshots, no_snapshots, RunInfo(has_fixed_labels=True))
    return cg.Fit(model, IdentifiedPosterior.identify_clusters(dataset, run))


def assign_labels(fit, labels):
    """Return a copy of `fit` in which the subjects' sampled clusters are `labels`, from 1."""
    components = labels[fit.identified.dataset.layout.observed] - 1
    snapshots = Snapshots(np.tile(components, (_DRAW_SHAPE[0], 1, 1)), _DRAW_SHAPE[1])
    run = fit.identified.run._replace(labels=snapshots)
    return replace(fit, identified=replace(fit.identified, run=run))


def get_raw_draw(fit, chain=0, draw=0):
    """Return the parameters of a raw draw."""
    raw = fit.raw.isel(chain=chain, draw=draw)
    return {variable.name: raw[variable.name].to_numpy() for variable in list_variables(fit.design)}


MODEL = cg.Model(
    OUTCOMES | {"successes": cg.Outcome("binomial", trials="trials")}, subject="id", clusters=2
)
TRUTH = {
    "weights": [0.6, 0.4],
    "beta_normal": [[10, 1], [11, -1]],
    "fixed_normal": [0.5],
    "sigma_normal": [1, 1.5],
    "beta_count": [[1, 0.3], [0.6, -0.3]],
    "beta_binary": [[-1], [0]],
    "fixed_binary": [0.5],
    "beta_grade": [[1], [0]],
    "fixed_grade": [-0.5],
    "cutpoints_grade": [[-1, 0, 1.5], [-0.5, 1, 2]],
    "beta_kind": [[[0, -1], [1, 0]], [[0.5, 0], [0, -1]]],
    "beta_choice": [[[0, 1]], [[-0.5, 0]]],
    "fixed_choice": [[0.5, -0.5]],
    "beta_spread": [[2, 0.5], [1.6, 0]],
    "dispersion_spread": [2, 6],
    "beta_successes": [[0.5], [-0.3]],
    "beta_jumpy": [[-20, 2], [-19, 0]],
    "sigma_jumpy": [2, 3],
    "nu_jumpy": [5, 12],
    "random_cov": 0.36 * np.eye(11) + 0.13,
}


def simulate_from_oracle(frame, replicate_count=1, cluster=None, seed=0):
    """Return the oracle's draws of every outcome, by replicate and row, and the labels."""
    oracle, rng = Oracle(MODEL, frame), np.random.default_rng(seed)
    params = TRUTH if cluster is None else TRUTH | {"weights": np.eye(2)[cluster - 1]}
    sample = {name: np.array([x], float).repeat(replicate_count, 0) for name, x in params.items()}
    sample |= oracle.draw_subjects(rng, sample)
    return oracle.draw_outcomes(rng, sample), sample["labels"] + 1


@functools.cache
def build_all_families_case(subject_count=600):
    """Return complete data, the true labels, and a fit without each subject's last visit."""
    frame = simulate_visits(subject_count, 4)
    outcomes, labels = simulate_from_oracle(frame)
    complete = frame.assign(**{name: y[0] for name, y in outcomes.items()})
    data = complete.assign(**{name: complete[name].mask(frame.index % 4 == 3) for name in outcomes})
    return complete, labels[0], build_fit_at_parameters(MODEL, data, TRUTH)


def compute_randomized_ranks(draws, truth, seed=0):
    """Return the randomized probability integral transform: uniform if `draws` are calibrated."""
    draws, truth = np.asarray(draws, float), np.asarray(truth, float)[:, None]
    # The stream of `seed` alone generated the data, so it is not independent of them.
    ties = np.random.default_rng([seed, 1]).random(len(truth)) * ((draws == truth).sum(1) + 1)
    return ((draws < truth).sum(1) + ties) / (draws.shape[1] + 1)


def assert_uniform(values):
    """Each assertion has a false positive rate of 1e-4."""
    assert stats.kstest(values, "uniform").pvalue > 1e-4
    assert stats.binomtest(int((abs(values - 0.5) < 0.475).sum()), len(values), 0.95).pvalue > 1e-4
