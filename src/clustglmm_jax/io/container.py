"""Results as one netCDF file: a JSON header and groups of labeled arrays. Nothing is pickled."""

import io
import json
import os
import struct
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
import pandas as pd
import xarray as xr

from clustglmm_jax.io.atomic import write_atomically
from clustglmm_jax.io.encoding import (
    create_index,
    decode_array,
    encode_array,
    from_json,
    is_equal,
    to_json,
)
from clustglmm_jax.io.integrity import compute_trailer, verify_file
from clustglmm_jax.io.migrations import migrate_header

Result = TypeVar("Result")

FORMAT_VERSION = 2

_VERSION_ATTRIBUTE = "clustglmm_jax_format"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."  # as netCDF-4 specifies


def write_file(
    path: str | os.PathLike[str], kind: str, header: dict[str, Any], groups: dict[str, xr.Dataset]
) -> None:
    """Write a result. The write is atomic: an existing file survives a failure."""
    import h5py

    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: the directory {path.parent} does not exist."
        )
    # HDF5 crashes the process after a failed write, so it only ever writes to memory.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs[_VERSION_ATTRIBUTE] = FORMAT_VERSION
        file.attrs["contents"] = _serialize_json(
            {"kind": kind, "header": header, "groups": [*groups]}
        )
        for name, dataset in groups.items():
            _write_group(file.create_group(_escape_name(name)), dataset)
    image = buffer.getvalue()  # shares the buffer's memory
    write_atomically(path, [image, compute_trailer(image)])


def read_file(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any], dict[str, xr.Dataset]]:
    """Read what `write_file` wrote: the kind, the header in the current format, and the groups."""
    import h5netcdf
    import h5py

    path = Path(path).expanduser()
    with path.open("rb") as stream:
        try:
            has_checksum = verify_file(stream)
            # h5netcdf prints a second traceback if it fails on the root group, so h5py goes first.
            with h5py.File(stream, "r") as root:
                version = int(np.asarray(root.attrs.get(_VERSION_ATTRIBUTE, 0)).item())
            if 1 <= version <= FORMAT_VERSION:
                if version > 1 and not has_checksum:
                    raise ValueError("The checksum is missing.")
                with h5netcdf.File(stream, "r") as file:
                    contents = json.loads(file.attrs["contents"])
                    groups = {
                        name: _read_group(file[_escape_name(name)]) for name in contents["groups"]
                    }
                kind = contents["kind"]
                return kind, migrate_header(kind, contents["header"], version), groups
        except (OSError, RuntimeError, LookupError, TypeError, ValueError, struct.error) as error:
            raise ValueError(
                f"{path} is truncated, damaged, altered or not a saved fit. Copy or save it again."
            ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade clustglmm_jax."
        )
    raise ValueError(f"{path} is not a saved fit. Load a file that a fit's save() wrote.")


def load_file(
    path: str | os.PathLike[str], builders: Mapping[str, Callable[..., Result]]
) -> Result:
    """Read a file, and pass its header and groups to the builder of its kind."""
    kind, header, groups = read_file(path)
    try:
        return builders[kind](header, groups)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged or has been altered, and was not loaded: {error}"
        ) from error


def arrays_to_dataset(arrays: Mapping[str, Any]) -> xr.Dataset:
    """Pack unrelated arrays as a group for `write_file`. None is left out.

    Equal axes share a dimension, since each dimension takes HDF5 a millisecond.
    """
    return xr.Dataset(
        {
            name: ([f"axis_{k}_of_{size}" for k, size in enumerate(np.shape(array))], array)
            for name, array in arrays.items()
            if array is not None
        }
    )


def dataset_to_arrays(dataset: xr.Dataset) -> dict[Any, Any]:
    """Invert `arrays_to_dataset`."""
    return {name: array.to_numpy()[()] for name, array in dataset.items()}


def frame_to_dataset(frame: pd.DataFrame) -> xr.Dataset:
    """Pack a frame as a group for `write_file`. Raise if its values would not round-trip."""
    variables = {}
    for key, values in split_frame(frame).items():
        try:
            numbers, encoding = encode_array(values)
            if not is_equal(decode_array(numbers, json.loads(_serialize_json(encoding))), values):
                raise ValueError("The decoded values differ.")
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"Cannot save the {key.partition('_')[0]} {values.name!r}: its values, of dtype "
                f"{values.dtype}, would not be read back unchanged. Leave it out of save() if the "
                "model does not read it, or convert it to numbers, text or dates with a named "
                "time zone before fitting."
            ) from error
        variables[key] = ("row", numbers, {"name": to_json(values.name), "recipe": encoding})
    return xr.Dataset(variables)


def split_frame(frame: pd.DataFrame) -> dict[str, pd.Index | pd.Series]:
    """Return each index level and column under its name in a file."""
    levels = {f"index_{k}": frame.index.get_level_values(k) for k in range(frame.index.nlevels)}
    return levels | {f"column_{k}": column for k, (_, column) in enumerate(frame.items())}


def dataset_to_frame(dataset: xr.Dataset) -> pd.DataFrame:
    """Invert `frame_to_dataset`."""
    levels, columns = [], {}
    for key, variable in dataset.data_vars.items():
        name = from_json(variable.attrs["name"])
        values = decode_array(variable.to_numpy(), variable.attrs["recipe"])
        if str(key).startswith("index"):
            levels.append(create_index(values, name))
        else:
            columns[name] = pd.Series(values, dtype=values.dtype)
    index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    return pd.DataFrame(columns, index=range(len(index))).set_axis(index)


def _write_group(group: Any, dataset: xr.Dataset) -> None:
    """Write netCDF's dimensions as HDF5 dimension scales. h5netcdf takes four times as long."""
    variables, arrays = [], {}
    for name, variable in dataset.variables.items():
        is_index = name in dataset.indexes and variable.dtype.kind != "U"
        numbers, encoding = encode_array(dataset.indexes[name] if is_index else variable.data)
        arrays[name] = group.create_dataset(_escape_name(name), data=numbers)
        variables.append(
            {
                "name": to_json(name),
                "dims": [to_json(dim) for dim in variable.dims],
                "is_coordinate": name in dataset.coords,
                "recipe": encoding,
                "attrs": variable.attrs,
            }
        )
    scales = {}
    for dim, size in dataset.sizes.items():
        scales[dim] = (
            arrays[dim] if dim in arrays else group.create_dataset(_escape_name(dim), size, "f")
        )
        scales[dim].make_scale(
            _escape_name(dim) if dim in arrays else f"{_BARE_DIMENSION}{size:10}"
        )
    for name in (name for name in arrays if name not in scales):
        for axis, dim in enumerate(dataset.variables[name].dims):
            arrays[name].dims[axis].attach_scale(scales[dim])
    group.attrs["contents"] = _serialize_json({"variables": variables, "attrs": dataset.attrs})


def _read_group(group: Any) -> xr.Dataset:
    contents = json.loads(group.attrs["contents"])
    coordinates: dict[Hashable, Any] = {}
    variables: dict[Hashable, Any] = {}
    for entry in contents["variables"]:
        name, dims = from_json(entry["name"]), tuple(map(from_json, entry["dims"]))
        values = decode_array(group[_escape_name(name)][...], entry["recipe"])
        if dims == (name,) and values.dtype.kind != "U":
            values = create_index(values)
        (coordinates if entry["is_coordinate"] else variables)[name] = dims, values, entry["attrs"]
    return xr.Dataset(variables, coordinates, contents["attrs"])


def _escape_name(name: Hashable) -> str:
    """Escape a name for HDF5, where slashes and dots are paths."""
    return quote(str(name), safe="", errors="surrogatepass").replace(".", "%2E") or "%"


def _serialize_json(value: Any) -> str:
    def convert_to_list(array: Any) -> Any:
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f"Cannot save {array!r} in a header.")
        return array.tolist()

    return json.dumps(value, default=convert_to_list)
