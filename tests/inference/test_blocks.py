"""Vectorized blocks, as an accelerator runs them, against one block per chain."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax._jax import devices
from clustglmm_jax._jax.fusion import jit_without_inlining, prevent_fusion
from clustglmm_jax.inference import blocks, initialization, quadrature_batches, runner
from clustglmm_jax.mixture import batches as mixtures
from clustglmm_jax.mixture import sampling
from clustglmm_jax.models.likelihood import add_by_doubling, add_by_scatter
from tests.support.reference import REPOSITORY_ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OUTCOMES = {"y": cg.Outcome("gaussian", cluster="time", random="0")}
MODEL = cg.Model(OUTCOMES, subject="id", clusters=2, varying=())
ONE_CLUSTER = cg.Model(OUTCOMES, subject="id", clusters=1)


def simulate_data(seed, slope_difference):
    rng, (ids, time) = np.random.default_rng(seed), np.indices((60, 4)).reshape(2, -1)
    return pd.DataFrame(
        {"id": ids, "time": time, "y": rng.normal(slope_difference * (ids % 3 == 0) * time)}
    )


DATASETS = {
    seed: simulate_data(seed, slope_difference)
    for seed, slope_difference in enumerate([2, 0.7, 1.5, 0.8])
}


@pytest.fixture
def vectorized(monkeypatch):
    """Treat the CPU as an accelerator that holds four data sets."""
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(mixtures, "_select_accelerator_width", lambda *_: 4)


def assert_same_quantiles(first, second):
    """Test the fractions of the first fit's draws below the second's 10%, 50% and 90% quantiles."""
    levels, z_scores = np.array([0.1, 0.5, 0.9]), []
    tables = first.summary(), second.summary()
    effective_sizes = np.array([table[["ess_bulk", "ess_tail"]].min(axis=None) for table in tables])
    for name, values in first.posterior.items():
        quantiles = second.posterior[name].quantile(levels, ["chain", "draw"])
        fractions = (values < quantiles).mean(["chain", "draw"]).transpose(..., "quantile")
        if values.std(["chain", "draw"]).min() > 0:
            errors = np.sqrt(levels * (1 - levels) * (1 / effective_sizes).sum())
            z_scores += ((fractions.to_numpy() - levels) / errors).ravel().tolist()
    assert np.abs(z_scores).max() < stats.norm.isf(1e-3 / 2 / len(z_scores))


def test_vectorized_members_match_posteriors_and_run_lengths_of_single_fits(request, monkeypatch):
    monkeypatch.setattr(sampling, "INITIAL_DRAW_COUNT", 120)
    single_fits = {key: MODEL.fit(data, progress=False) for key, data in DATASETS.items()}
    request.getfixturevalue("vectorized")
    fits = MODEL.fit_many(DATASETS, progress=False)
    assert len({fit.raw.sizes["draw"] * fit.thin for fit in fits.values()}) > 1
    assert any("collapsed" in fit.acceptance for fit in fits.values())
    for key, single in single_fits.items():
        assert fits[key].converged
        assert_same_quantiles(fits[key], single)
    # Distinct clusters amplify no rounding error, so even the draws agree.
    xr.testing.assert_allclose(fits[0].posterior, single_fits[0].posterior, atol=1e-6)


@pytest.mark.usefixtures("vectorized")
def test_device_calls_do_not_grow_with_the_batch(monkeypatch):
    def count_call(self, program, *arguments, **options):
        counts[-1][program.__name__] += 1
        return real_call(self, program, *arguments, **options)

    counts, real_call = [], blocks.Block.call
    monkeypatch.setattr(blocks.Block, "call", count_call)
    for member_count in (1, 4):
        counts.append(Counter())
        MODEL.fit_many(dict.fromkeys(range(member_count), DATASETS[0]), draws=200, progress=False)
    assert counts[0] == counts[1]
    assert counts[0]["run_loop"] > 0


@pytest.mark.usefixtures("vectorized")
def test_member_draws_are_independent_of_other_members():
    options = {"draws": 20, "progress": False}
    first = MODEL.fit_many({"a": DATASETS[0], "b": DATASETS[1]}, **options)
    second = MODEL.fit_many({"c": DATASETS[3], "bad": DATASETS[0][:0], "a": DATASETS[0]}, **options)
    assert list(second.errors) == ["bad"]
    xr.testing.assert_identical(first["a"].raw, second["a"].raw)


@pytest.mark.usefixtures("vectorized")
def test_an_exception_in_a_block_fails_only_the_member_that_causes_it(monkeypatch):
    def create_chain(data, *arguments, **options):
        if data.counts.sum() == len(short_data):
            raise ArithmeticError
        return initialize_chain(data, *arguments, **options)

    short_data, initialize_chain = DATASETS[1][:-1], initialization.initialize_chain
    monkeypatch.setattr(initialization, "initialize_chain", create_chain)
    fits = MODEL.fit_many(DATASETS | {1: short_data}, draws=20, progress=False)
    assert list(fits) == [0, 2, 3]
    assert isinstance(fits.errors[1], ArithmeticError)


def test_quadrature_on_the_device_equals_that_gathered_in_numpy(panel_fit, monkeypatch):
    expected = panel_fit.log_likelihood(thin=100, nodes=3)
    monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
    monkeypatch.setattr(quadrature_batches, "_ACCELERATOR_BATCH_SIZE", 1024)
    xr.testing.assert_allclose(panel_fit.log_likelihood(thin=100, nodes=3), expected, rtol=1e-6)


def measure_bytes_before_sampling(model, data, monkeypatch):
    """Return the bytes for each chain that pass between host and device, and a chain's size."""

    def record_bytes(tree, kind):
        byte_counts.extend(x.nbytes for x in jax.tree.leaves(tree) if isinstance(x, kind))
        return tree

    def record_call(self, program, *arguments, **options):
        return real_call(self, program, *record_bytes(arguments, np.ndarray), **options)

    def stop_sampling(executor, requests):
        (run, _), *_ = requests.values()
        raise SystemExit(sum(x.nbytes for x in jax.tree.leaves(run.chains[0])))

    byte_counts, real_call, device_get = [], blocks.Block.call, jax.device_get
    stack_padded = runner._stack_padded
    monkeypatch.setattr(blocks.Block, "call", record_call)
    monkeypatch.setattr(jax, "device_get", lambda x: device_get(record_bytes(x, jax.Array)))
    monkeypatch.setattr(
        runner, "_stack_padded", lambda *x: record_bytes(stack_padded(*x), np.ndarray)
    )
    monkeypatch.setattr(sampling, "extend_to_draw_counts", stop_sampling)
    with pytest.raises(SystemExit) as exit_info:
        model.fit_many(dict.fromkeys(range(4), data), progress=False)
    return sum(byte_counts) / 16, exit_info.value.code


@pytest.mark.usefixtures("vectorized")
def test_chains_and_traces_stay_on_the_device_before_sampling(monkeypatch):
    transferred, chain_size = measure_bytes_before_sampling(MODEL, DATASETS[0], monkeypatch)
    # Fetching a chain in each of the 17 rounds of warm-up alone would exceed this.
    assert chain_size < transferred < 17 * chain_size


@pytest.mark.slow
@pytest.mark.usefixtures("vectorized")
def test_survey_chain_transfers_under_one_megabyte_before_sampling(survey_model, monkeypatch):
    data = cg.datasets.survey(500)
    assert measure_bytes_before_sampling(survey_model, data, monkeypatch)[0] < 10**6


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_clusters": 5}], ids=["automatic", "sparse"])
def test_vectorized_search_finds_clusters_of_single_fits(request, options):
    model, datasets = (
        cg.Model(OUTCOMES, subject="id", **options),
        DATASETS | {1: simulate_data(1, 0)},
    )
    single_fits = {key: model.fit(data, progress=False) for key, data in datasets.items()}
    request.getfixturevalue("vectorized")
    for key, fit in model.fit_many(datasets, progress=False).items():
        assert fit.model == single_fits[key].model
        assert fit.n_clusters == single_fits[key].n_clusters
        assert_same_quantiles(fit, single_fits[key])


def test_data_sets_are_sharded_over_host_devices(tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run(
        [sys.executable, "-m", __name__, tmp_path],
        cwd=REPOSITORY_ROOT,
        env=environment,
        check=True,
        timeout=600,
    )
    for key in (0, 2):
        single = ONE_CLUSTER.fit(DATASETS[key], progress=False)
        assert_same_quantiles(cg.load(tmp_path / f"{key}.nc"), single)


@pytest.mark.parametrize(
    ("member_count", "free_bytes", "expected"), [(5, 10**12, 5), (300, 10**12, 150), (10, 1, 1)]
)
def test_block_width_depends_on_free_memory(monkeypatch, member_count, free_bytes, expected):
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: free_bytes)
    group = dict.fromkeys(range(member_count), MODEL.prepare_dataset(DATASETS[0]))
    assert mixtures._select_accelerator_width(group, 4, jax.local_devices()) == expected


@pytest.mark.parametrize("subject_indices", [[2], [1, 1, 1, 1, 1, 3, 4, 4], [0, 0, 0, 3, 0, 0]])
def test_chunk_sum_by_doubling_equals_sum_by_scatter(subject_indices, double):
    rng, subject_indices = np.random.default_rng(0), np.array(subject_indices)
    is_padding = subject_indices < np.maximum.accumulate(subject_indices)
    first_chunks, extra_chunks = (
        rng.normal(size=(2, 5)),
        rng.normal(size=(2, len(subject_indices))) * ~is_padding,
    )
    actual = jax.jit(add_by_doubling)(first_chunks, extra_chunks, subject_indices)
    np.testing.assert_allclose(
        actual, jax.jit(add_by_scatter)(first_chunks, extra_chunks, subject_indices), atol=1e-14
    )


@pytest.mark.parametrize(("device", "expected"), [("cpu", "inlineable"), ("gpu", "barrier")])
def test_only_a_cpu_program_has_calls_that_are_not_inlined(device, expected):
    with jax.default_device(device):
        traced = jax.jit(jit_without_inlining(prevent_fusion)).trace(1.0)
    text = traced.lower().as_text()
    assert [word for word in ("inlineable", "barrier") if word in text] == [expected]


def test_default_device_is_the_cpu_for_a_small_job_unless_overridden(monkeypatch):
    accelerator = SimpleNamespace(platform="gpu", process_index=0)
    monkeypatch.setattr(devices, "check_devices", lambda requested: requested or [accelerator])
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    assert devices.select_local_devices(None, 10**4) == jax.local_devices(backend="cpu")
    assert devices.select_local_devices(None, 10**6) == [accelerator]
    assert devices.select_local_devices([accelerator], 10**4) == [accelerator]


if __name__ == "__main__":

    def call_on_two_devices(self, *arguments, **options):
        result = real_call(self, *arguments, **options)
        shards = jax.tree.leaves(result)[0].addressable_shards
        assert {shard.data.shape[0] for shard in shards} == {1}
        return result

    devices.is_accelerator, real_call = lambda device: True, blocks.Block.call
    devices.get_free_bytes, blocks.Block.call = lambda device: 2**32, call_on_two_devices
    for key, fit in ONE_CLUSTER.fit_many({k: DATASETS[k] for k in (0, 2)}, progress=False).items():
        fit.save(Path(sys.argv[1], f"{key}.nc"))
