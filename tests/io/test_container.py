"""Saved files round-trip their content, and invalid files raise."""

import datetime
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import dateutil.tz
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from clustglmm_jax.io import container, integrity
from clustglmm_jax.io.container import dataset_to_frame, frame_to_dataset, read_file, write_file

pytestmark = pytest.mark.quick

DATES = pd.to_datetime(["2020-01-01 10:00", None, "2021-06-01 12:30"])
LABELS = {
    "text": pd.Index(["007", "7", "é/$\x00<"]),
    "object text": pd.Index(["b", "a", ""], dtype=object),
    "mixed": pd.Index([1, "1", 2.5], dtype=object),
    "huge": pd.Index([2**70, 2**70 + 1, 3], dtype=object),
    "unsigned": pd.Index([2**63 + 1, 1, 2], dtype="uint64"),
    "boolean": pd.Index([True, False, True]),
    "categorical": pd.CategoricalIndex(["b", "a", "c"], ["c", "b", "a", "z"], ordered=True),
    "nullable": pd.Index([2**60 + 1, 1, 2], dtype="Int64"),
    "objects": pd.Index([uuid.UUID(int=1), (1, "a"), Decimal("1.10")], dtype=object),
}


def create_arrow_array(values, arrow_type=None):
    return pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit é.nc"


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_names_and_coordinates_round_trip(path, labels):
    dataset = xr.Dataset(
        {
            "z/é $x$": (("a/b", "."), np.arange(6.0).reshape(3, 2), {"unit": "µg"}),
            "flag": ("a/b", [True, False, True]),
            "key": ("pair", np.array([1, 2**32 - 1], dtype=np.uint32)),
            "scalar": np.nan,
            "empty": (("a/b", "none"), np.empty((3, 0))),
        },
        coords={"a/b": labels, ".": ["Intercept", "I(x / 2)"], "none": np.array([], dtype=str)},
        attrs={"note": [1, None]},
    )
    header = {"text": "é" * 100_000, "big": 2**70, "number": np.float32(0.5)}
    write_file(path, "kind", header, {"one/two": dataset, "bare": xr.Dataset()})
    kind, loaded_header, groups = read_file(path)
    assert (kind, loaded_header, list(groups)) == ("kind", header, ["one/two", "bare"])
    loaded = groups["one/two"]
    xr.testing.assert_identical(loaded, dataset)
    assert dict(loaded.dtypes) == dict(dataset.dtypes)
    assert list(loaded) == list(dataset)
    pd.testing.assert_index_equal(loaded.indexes["a/b"], dataset.indexes["a/b"])


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.Index(["a", "a", "b"], name="row"),
        pd.MultiIndex.from_arrays([DATES] * 2),
    ],
)
def test_frames_keep_their_dtypes(path, index):
    columns = {
        **{name: pd.Series(labels, dtype=labels.dtype) for name, labels in LABELS.items()},
        7: np.array([1, np.nan, 3], dtype=np.float32),
        "missing objects": pd.Series([None, np.nan, True], dtype=object),
        "missing": pd.array([None] * 3, dtype="Float64"),
        "dates": DATES,
        "zoned": DATES.tz_localize("Europe/Prague"),
        "spans": DATES - DATES[0],
        "days": [datetime.date(2020, 1, 1)] * 3,
        "hours": [datetime.time(8, 30), None, datetime.time(23, 0, 1)],
        "months": DATES.to_period("M"),
        "offset": DATES.tz_localize(datetime.timezone(datetime.timedelta(hours=5.5))),
        "sparse": pd.arrays.SparseArray([0, 2, 0]),
        "sparse text": pd.arrays.SparseArray(["a", np.nan, "b"]),
        "decimal": create_arrow_array([Decimal("1.10"), None, 2], pa.decimal128(5, 2)),
        "dictionary": create_arrow_array(["a", None, "b"], pa.dictionary(pa.int8(), pa.string())),
        "binary": create_arrow_array([b"ab", b"cd", None], pa.binary(2)),
        "bins": pd.cut([1, 5, np.nan], [0, 2, 6]),
        **{str(d): pd.array([1, None, 0], dtype=d) for d in ("boolean", "double[pyarrow]")},
        **{
            f"text {number}": pd.array(["a", None, "é"], dtype=dtype)
            for number, dtype in enumerate(["string[python]", "string", pd.ArrowDtype(pa.string())])
        },
    }
    frame = pd.DataFrame(columns).set_axis(index)
    write_file(path, "kind", {}, {"data": frame_to_dataset(frame)})
    pd.testing.assert_frame_equal(dataset_to_frame(read_file(path)[2]["data"]), frame)


@pytest.mark.parametrize(
    "values",
    [
        create_arrow_array([[1], [2, 3]]),
        DATES.tz_localize(dateutil.tz.tzoffset(None, 3600)),
        [[1], [2, 3]],
        [Fraction(1, 3)],
        pd.Categorical([Fraction(1, 3)]),
    ],
)
def test_values_that_would_not_round_trip_raise(values):
    with pytest.raises(ValueError, match="Cannot save the column 'odd'"):
        frame_to_dataset(pd.DataFrame({"odd": values}))


def test_arrow_nan_is_saved_as_missing_and_unused_dictionary_entries_are_omitted(path):
    columns = {
        "y": create_arrow_array([1.5, np.nan]),
        "name": create_arrow_array(pa.DictionaryArray.from_arrays([0, 2], ["a", "Excluded", "b"])),
    }
    write_file(path, "kind", {}, {"data": frame_to_dataset(pd.DataFrame(columns))})
    loaded = dataset_to_frame(read_file(path)[2]["data"])
    assert (list(loaded["y"].isna()), list(loaded["name"])) == ([False, True], ["a", "b"])
    assert b"Excluded" not in path.read_bytes()


def test_other_libraries_open_the_file(path):
    draws = xr.Dataset({"x": ("draw", np.arange(5.0))})
    write_file(path, "kind", {}, {"posterior": draws})
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["posterior/x"], draws["x"])
    xr.testing.assert_equal(xr.load_dataset(path, group="posterior"), draws)
    assert read_file(path)[0] == "kind"


def test_corrupt_file_raises_before_hdf5_parses_it(path, monkeypatch):
    write_file(path, "kind", {}, {"draws": xr.Dataset({"x": ("draw", np.arange(1e3))})})
    content, size = path.read_bytes(), path.stat().st_size
    damaged = [content + b"\0", content[:-1], content[:-4096] + bytes(4096)]
    for index in [*range(0, size, 211), *range(size - 60, size)]:
        flipped = bytes([content[index] ^ 1 << index % 8])
        damaged.append(content[:index] + flipped + content[index + 1 :])
    for start in range(0, size, 4096):
        damaged.append((content[:start] + bytes(4096) + content[start + 4096 :])[:size])
    monkeypatch.setattr(h5py, "File", lambda *_: pytest.fail("HDF5 parsed a damaged file."))
    for variant in damaged:
        path.write_bytes(variant)
        with pytest.raises(ValueError, match=r"fit é\.nc is truncated, damaged"):
            read_file(path)


def test_file_without_checksum_raises(path):
    write_file(path, "kind", {}, {})
    path.write_bytes(path.read_bytes()[: -len(integrity.compute_trailer(b""))])
    with pytest.raises(ValueError, match="truncated"):
        read_file(path)


def test_corrupt_format_1_heap_raises_before_hdf5_loops_on_it(path, monkeypatch):
    content = bytearray(
        (Path(__file__).parents[1] / "formats").joinpath("1-mixture.nc").read_bytes()
    )
    start = content.index(b"GCOL") + 16
    content[start : start + 512] = bytes(512)
    path.write_bytes(content)
    monkeypatch.setattr(h5py, "File", lambda *_: pytest.fail("HDF5 parsed a damaged file."))
    with pytest.raises(ValueError, match="damaged"):
        read_file(path)


def test_a_failed_write_keeps_the_older_file(path):
    write_file(path, "older", {}, {})
    with pytest.raises(TypeError):
        write_file(path, "newer", {}, {"bad": xr.Dataset(attrs={"x": object()})})
    assert read_file(path)[0] == "older"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.99])
def test_truncated_file_raises(path, fraction):
    write_file(path, "kind", {}, {"draws": xr.Dataset({"x": ("draw", np.arange(1e4))})})
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match="truncated"):
        read_file(path)


def test_foreign_newer_and_missing_files_raise(path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        read_file(path)
    xr.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ValueError, match="is not a saved fit"):
        read_file(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 3)
        write_file(path, "kind", {}, {})
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        read_file(path)


def test_xarray_reads_the_dimensions_of_a_saved_group(tmp_path):
    expected = xr.Dataset({"x": (("a", "b"), np.eye(2, 3)), "y": ("b", [1, 2, 3])}, {"a": [5, 6]})
    write_file(tmp_path / "fit.nc", "mixture", {}, {"arrays": expected})
    actual = xr.load_dataset(tmp_path / "fit.nc", group="arrays", engine="h5netcdf")
    xr.testing.assert_equal(actual, expected)
