"""A saved mixture round-trips, omits private data, and runs no code when loaded."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import clustglmm_jax as cg
from clustglmm_jax.batch.fits import Fits
from clustglmm_jax.io import container
from clustglmm_jax.io.saved_data import select_saved_data
from tests.io.test_formats import FORMATS_DIRECTORY


@pytest.fixture(scope="module")
def small_fit():
    """A fit of format 1, whose frame has columns that the model does not read."""
    return cg.load(FORMATS_DIRECTORY / "1-collapsed.nc")


def replace_data(fit, data):
    dataset = replace(fit.identified.dataset, frame=data)
    return replace(fit, identified=replace(fit.identified, dataset=dataset))


@pytest.fixture
def round_trip(tmp_path):
    """Save and load a fit, and assert that the word "Private" is not in the file."""

    def save_and_load(fit, **options):
        fit.save(tmp_path / "fit.nc", **options)
        assert b"Private" not in (tmp_path / "fit.nc").read_bytes()
        return cg.load(tmp_path / "fit.nc")

    return save_and_load


@pytest.fixture
def saved_path(survey_fit, tmp_path):
    survey_fit.save(tmp_path / "fit.nc", columns=survey_fit.data.columns)
    return tmp_path / "fit.nc"


def test_loaded_fit_matches_the_original(survey_fit, saved_path):
    loaded, rows = cg.load(saved_path), survey_fit.data[:20]
    assert loaded.model == survey_fit.model
    assert repr(loaded) == repr(survey_fit)
    for get_dataset in (lambda fit: fit.posterior, lambda fit: fit.resume(20, progress=False).raw):
        xr.testing.assert_identical(get_dataset(loaded), get_dataset(survey_fit))
    for get_table in (
        lambda fit: fit.data,
        lambda fit: fit.probabilities,
        lambda fit: fit.random_effects(),
        lambda fit: fit.predict(rows, "outlook"),
        lambda fit: fit.classify(rows, draws=20).probabilities,
    ):
        pd.testing.assert_frame_equal(get_table(loaded), get_table(survey_fit), check_exact=True)


def test_new_labels_are_saved(survey_fit, tmp_path):
    relabeled = survey_fit.relabel([3, 1, 2])
    relabeled.save(tmp_path / "fit.nc")
    xr.testing.assert_identical(cg.load(tmp_path / "fit.nc").posterior, relabeled.posterior)


@pytest.mark.parametrize("occurrence", ["I(years**2)", "I(years ** 2)"])
def test_code_in_a_file_is_never_run(saved_path, tmp_path, occurrence):
    marker = tmp_path / "marker"
    kind, header, groups = container.read_file(saved_path)
    text = json.dumps(header)
    assert occurrence in text
    code = json.dumps(f"I(open('{marker}', 'w'))")[1:-1]
    container.write_file(saved_path, kind, json.loads(text.replace(occurrence, code)), groups)
    with pytest.raises(ValueError, match="altered"):
        cg.load(saved_path)
    assert not marker.exists()


def test_truncated_file_raises(saved_path):
    saved_path.write_bytes(saved_path.read_bytes()[:100_000])
    with pytest.raises(ValueError, match="truncated"):
        cg.load(saved_path)


def test_only_model_columns_and_listed_columns_are_saved(small_fit, round_trip):
    data = small_fit.data
    assert {"w", "trials", "exposure"} < set(data)
    data = data.assign(
        Private="Private name",
        sparse=pd.arrays.SparseArray(np.zeros(len(data)), fill_value=0.0),
        lists=pd.arrays.ArrowExtensionArray(pa.array([[1]] * len(data))),
    )
    data.attrs["source"] = data.columns.name = "Private registry"
    data.index = [f"Private {row}" for row in data.index]
    fit = replace_data(small_fit, data)
    assert list(round_trip(fit).data) == ["id", "x", "normal"]
    loaded = round_trip(fit, columns=["sparse", "w"]).data
    assert list(loaded) == ["id", "x", "w", "normal", "sparse"]
    pd.testing.assert_frame_equal(
        loaded, data[list(loaded)].reset_index(drop=True), check_names=False
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["trails"]}, "'trails' is not a column.*Did you mean 'trials'"),
        ({"columns": "visit"}, "in the index. Pass index=True"),
        ({"columns": [["w"]]}, "columns must be"),
        ({"columns": ["lists"]}, "Cannot save the column 'lists'"),
        ({"index": "yes"}, "index must be one of"),
    ],
)
def test_invalid_save_arguments_write_nothing(small_fit, tmp_path, options, message):
    data = small_fit.data.assign(lists=lambda data: [[1]] * len(data)).rename_axis("visit")
    with pytest.raises(ValueError, match=message):
        replace_data(small_fit, data).save(tmp_path / "fit.nc", **options)
    assert not list(tmp_path.iterdir())


def test_omitted_column_raises_with_advice_after_any_number_of_saves(small_fit, round_trip):
    fit = round_trip(round_trip(small_fit))
    for use_column in (
        lambda: fit.distal("w"),
        lambda: fit.membership("w"),
        lambda: fit.check("normal", "w"),
        lambda: cg.plots.trajectories(fit, x="w"),
        lambda: round_trip(fit, columns="w"),
    ):
        with pytest.raises(ValueError, match=r"'w' is not a column.*save\(path, columns="):
            use_column()


def test_index_is_saved_only_if_it_adds_no_information_or_on_request(small_fit, round_trip):
    data, row_count = small_fit.data, len(small_fit.data)
    row_numbers, names = pd.Index(7 * np.arange(row_count)), "Private " + data["id"].astype(str)
    for index, expected in [
        (row_numbers, row_numbers),
        (pd.MultiIndex.from_arrays([data["id"], row_numbers]),) * 2,
        (pd.Index(names.to_numpy()), range(row_count)),
        (pd.Index(names, name="id"), range(row_count)),
        (pd.MultiIndex.from_arrays([row_numbers, names.rename("name")]), range(row_count)),
        (row_numbers.rename("record_number"), range(-row_count, 0)),
    ]:
        saved_data = select_saved_data(data.set_axis(index), small_fit.design, (), keep_index=False)
        assert list(saved_data.index) == list(expected)
    index = pd.CategoricalIndex(["a"] * row_count, ["a", "Private"], name="site")
    loaded = round_trip(replace_data(small_fit, data.set_axis(index)), index=True)
    pd.testing.assert_index_equal(loaded.data.index, index.remove_unused_categories())


def test_unused_categories_are_saved_only_as_levels_of_a_scale(round_trip):
    fit = cg.load(FORMATS_DIRECTORY / "1-mixture.nc")
    data, levels = fit.data, fit.design.get_regression("grade").levels
    data = data.assign(
        id=pd.Categorical(data["id"], [*data["id"].unique(), "Private"], ordered=True),
        grade=pd.Categorical([levels[0]] * len(data), [*levels, "Private"]),
        site=pd.Categorical(["a"] * len(data), ["Private", "a"]),
        stage=pd.Categorical(["I"] * len(data), ["I", "II"], ordered=True),
    )
    loaded = round_trip(replace_data(fit, data), columns=["id", "site", "stage"]).data
    assert tuple(loaded["grade"].cat.categories) == levels
    assert loaded["stage"].dtype == data["stage"].dtype

    fit = cg.load(FORMATS_DIRECTORY / "1-location-scale.nc")
    ids = pd.CategoricalIndex(fit.ids, [*fit.ids, "Private"], name="id")
    assert list(round_trip(replace(fit, ids=ids)).ids) == list(fit.ids)


def test_interrupted_fits_and_their_errors_survive_pickling(small_fit):
    other = cg.load(FORMATS_DIRECTORY / "1-location-scale.nc")
    fits = Fits([("mixture", small_fit), ("other", other), ("bad", ValueError("reason"))])
    original = cg.Interrupted(fits, "2 fits")
    original.add_note("from a worker")
    restored = pickle.loads(pickle.dumps(original))
    assert (str(restored), restored.__notes__) == (str(original), ["from a worker"])
    assert repr(restored.fit.errors) == "{'bad': ValueError('reason')}"
    for key, fit in fits.items():
        xr.testing.assert_identical(restored.fit[key].posterior, fit.posterior)
