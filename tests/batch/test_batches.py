"""Many data sets at once, and work that is spread over devices and hosts."""

import pickle
import socket
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.batch.batch import Batch, compute_fingerprint
from clustglmm_jax.inference.runner import Executor
from clustglmm_jax.mixture import sampling
from tests.support import panel, two_hosts
from tests.support.posteriors import assert_same_posterior

pytestmark = pytest.mark.filterwarnings("ignore::clustglmm_jax.ConvergenceWarning")
DATA = panel.simulate_data()[0]
LARGER = panel.simulate_data(220, seed=1)[0]  # pads as DATA does, so no other program is needed
SHORT_RUN = {"draws": 10, "warmup": 4, "progress": False}


def add_private_values(data):
    """Add an index, a category and columns that no model reads."""
    ids = pd.Categorical(data["id"], [*data["id"].unique(), "Private"])
    lists = pd.arrays.ArrowExtensionArray(pa.array([[1]] * len(data)))
    return data.assign(id=ids, name="Private", lists=lists).rename(index="Private {}".format)


def test_padding_does_not_change_log_likelihood(panel_fit):
    subset = DATA[DATA["id"] < 100].drop([1, 2, 7])
    fits = panel.build_model().fit_many({"small": subset, "large": LARGER}, **SHORT_RUN)
    padded = fits["small"].identified.dataset.layout
    unpadded = panel.build_model().prepare_dataset(subset).layout
    assert padded.padding.subject_count > unpadded.padding.subject_count
    assert list(fits["small"].probabilities.index) == list(range(100))
    expected = fits["small"].log_likelihood(subset, nodes=1)
    np.testing.assert_allclose(fits["small"].log_likelihood(nodes=1), expected, rtol=1e-6)


@pytest.mark.extended
def test_padded_member_matches_single_fit_and_resumes_after_load(panel_fit, tmp_path):
    datasets = {0: DATA, 1: panel.simulate_data(300)[0]}
    member = panel.build_model().fit_many(datasets, draws=500, progress=False)[0]
    assert member.identified.dataset.layout.padding.subject_count == 304
    assert_same_posterior(member.summary(), panel_fit.summary())
    member.save(tmp_path / "fit.nc")
    xr.testing.assert_identical(
        *(fit.resume(4, progress=False).raw for fit in (member, cg.load(tmp_path / "fit.nc")))
    )


def test_invalid_dataset_does_not_affect_other_fits():
    datasets = {"a": DATA, ("bad", 1): DATA.assign(count=-1), "none": None, "b": LARGER}
    with pytest.warns(UserWarning, match=r"\('bad', 1\): The count outcome 'count' is negative"):
        fits = panel.build_model().fit_many(datasets, **SHORT_RUN)
    assert list(fits) == ["a", "b"]
    assert list(fits.errors) == [("bad", 1), "none"]
    with pytest.raises(ValueError, match="dict of DataFrames"):
        panel.build_model().fit_many([DATA])


def test_restart_refits_only_changed_datasets(tmp_path, monkeypatch):
    datasets = {"../a": add_private_values(DATA), "b": LARGER}
    sample, fitted_keys = sampling.sample_datasets, []
    first = panel.build_model().fit_many(datasets, folder=tmp_path / "fits", **SHORT_RUN)
    monkeypatch.setattr(
        sampling, "sample_datasets", lambda *x: fitted_keys.extend(x[0].targets) or sample(*x)
    )
    changed = {"../a": datasets["../a"].assign(name="another"), "b": LARGER[1:]}
    second = panel.build_model().fit_many(changed, folder=tmp_path / "fits", **SHORT_RUN)
    assert fitted_keys == ["b"]
    xr.testing.assert_identical(first["../a"].posterior, second["../a"].posterior)
    pd.testing.assert_frame_equal(second["../a"].data, changed["../a"])
    contents = [path.read_bytes() for path in (tmp_path / "fits").iterdir()]
    assert [b"Private" in content for content in contents] == [False] * 3


def test_error_that_cannot_be_unpickled_is_replaced_by_its_message():
    class LocalError(Exception):
        pass

    def raise_error():
        raise LocalError("reason")

    batch = Batch(
        {"a": DATA}, repr, None, jax.devices(), progress=False, list_columns=list, load_fit=None
    )
    with pytest.warns(UserWarning, match="LocalError: reason"):
        fits = batch.run_fits(lambda batch, keys: batch.call_or_record_error(raise_error, *keys))
    assert str(pickle.loads(pickle.dumps(fits)).errors["a"]) == "LocalError: reason"


def test_corrupt_file_is_renamed_and_refitted(tmp_path):
    first = panel.build_model().fit_many({"a": DATA}, folder=tmp_path, **SHORT_RUN)
    (path,) = tmp_path.iterdir()
    path.write_bytes(truncated := path.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="'a' is fitted again"):
        panel.build_model().fit_many({"a": DATA}, folder=tmp_path, **SHORT_RUN)
    xr.testing.assert_identical(cg.load(path).raw, first["a"].raw)
    assert path.with_suffix(".unread").read_bytes() == truncated


def test_fingerprint_depends_on_dtypes():
    data = pd.DataFrame({"a": [0, 1], "b": [1, 0], "unused": [b"\xff", "\udc80"]})
    data["lists"] = pd.arrays.ArrowExtensionArray(pa.array([[1], [2, 3]]))
    types = int, bool, str, object, "category", pd.CategoricalDtype(ordered=True)
    frames = [*(data.astype({"a": dtype}) for dtype in types), data.astype({"b": "category"})]
    assert len({compute_fingerprint((), frame) for frame in frames}) == len(frames)
    assert compute_fingerprint((), data) == compute_fingerprint((), data.copy())


def test_device_error_in_one_group_does_not_affect_other_fits(monkeypatch):
    def create_runner(self, targets, width):
        if targets[0].subject_count == 220:
            raise RuntimeError("out of memory")
        return original(self, targets, width)

    original = Executor._create_runner
    monkeypatch.setattr(Executor, "_create_runner", create_runner)
    with pytest.warns(UserWarning, match="'b': out of memory"):
        assert list(panel.build_model().fit_many({"a": DATA, "b": LARGER}, **SHORT_RUN)) == ["a"]


def test_interrupt_keeps_finished_fits(monkeypatch):
    def sample_or_interrupt(executor, *args):
        if "second" in executor.targets:
            raise KeyboardInterrupt
        return original(executor, *args)

    original = sampling.sample_datasets
    monkeypatch.setattr(sampling, "sample_datasets", sample_or_interrupt)
    with pytest.raises(cg.Interrupted) as exception_info:
        panel.build_model().fit_many({"first": LARGER, "second": DATA}, **SHORT_RUN)
    assert list(exception_info.value.fit) == ["first"]


def test_location_scale_members_match_single_fits(tmp_path):
    model = cg.LocationScale("level ~ time", subject="id")
    datasets = {"a": add_private_values(DATA), "b": LARGER, "c": DATA[:3]}
    for run in range(2):  # the second time from the saved files
        datasets["a"]["name"] = f"Private {run}"
        with pytest.warns(UserWarning, match="'c': Only one subject"):
            fits = model.fit_many(datasets, folder=tmp_path, progress=False)
        pd.testing.assert_frame_equal(fits["b"].summary(), model.fit(LARGER).summary())
        assert fits["a"].ids.dtype == datasets["a"]["id"].dtype
    assert [b"Private" in path.read_bytes() for path in tmp_path.iterdir()] == [False] * 2


@pytest.mark.extended
def test_two_hosts_with_two_devices_each_match_single_host_draws(tmp_path):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    hosts = [
        subprocess.Popen([sys.executable, "-m", two_hosts.__name__, address, str(k), tmp_path])
        for k in range(2)
    ]
    try:
        assert [host.wait(600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    for name, fit in two_hosts.run_fits().items():
        for k in range(2):
            xr.testing.assert_identical(cg.load(tmp_path / f"{name}-{k}.nc").raw, fit.raw)


def test_devices_that_is_not_a_sequence_raises():
    with pytest.raises(ValueError, match=r"jax\.local_devices"):
        panel.build_model().fit(DATA, devices=jax.devices()[0])
