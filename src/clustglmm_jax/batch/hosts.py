"""Exchange fits between hosts, as saved files in an archive. Nothing is pickled."""

import io
import tempfile
import zipfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from clustglmm_jax._jax.devices import gather_bytes

Loader = Callable[[Path, pd.DataFrame], Any]  # reads the saved fit of a data set

_ERROR_TYPES = {"ValueError": ValueError, "RuntimeError": RuntimeError}


def exchange_results(
    local_results: Mapping[Hashable, Any],
    datasets: Mapping[Hashable, pd.DataFrame],
    load_fit: Loader,
) -> dict[Hashable, Any]:
    """Return the fit or the exception of each data set of the other hosts.

    All hosts must call this together. An exception keeps its message, and is a ValueError if it
    was one and otherwise a RuntimeError.
    """
    keys, buffer, results = list(datasets), io.BytesIO(), dict[Hashable, Any]()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit.nc")
        with zipfile.ZipFile(buffer, "w") as archive:
            for index, key in enumerate(keys):
                if key in local_results:
                    kind, content = _serialize_result(local_results[key], path)
                    archive.writestr(f"{index}.{kind}", content)
        messages = gather_bytes(buffer.getvalue())
        del messages[jax.process_index()]
        for archive in (zipfile.ZipFile(io.BytesIO(message)) for message in messages):
            for name in archive.namelist():
                key_index, kind = name.split(".")
                key, content = keys[int(key_index)], archive.read(name)
                if kind in _ERROR_TYPES:
                    results[key] = _ERROR_TYPES[kind](content.decode())
                else:
                    path.write_bytes(content)
                    results[key] = load_fit(path, datasets[key])
    return results


def _serialize_result(result: Any, path: Path) -> tuple[str, bytes]:
    if not isinstance(result, Exception):
        try:
            result.save(path)
            return "nc", path.read_bytes()
        except (OSError, ValueError) as error:  # the other hosts wait, so this one must not raise
            result = error
    kind = "ValueError" if isinstance(result, ValueError) else "RuntimeError"
    return kind, str(result).encode(errors="replace")
