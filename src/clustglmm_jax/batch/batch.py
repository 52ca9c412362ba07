"""The bookkeeping of `fit_many`, for either model: hosts, saved fits, failures and Ctrl-C."""

import hashlib
import os
import pickle
import queue
import re
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from clustglmm_jax._jax.devices import Device, gather_bytes, is_accelerator, is_local
from clustglmm_jax._progress import create_bar
from clustglmm_jax._threads import WORKER_COUNT, limit_blas_threads, map_in_threads
from clustglmm_jax.batch.fits import Fits
from clustglmm_jax.batch.hosts import Loader, exchange_results
from clustglmm_jax.design.frames import check_frame, convert_to_pandas, format_values
from clustglmm_jax.exceptions import ConvergenceWarning, Interrupted
from clustglmm_jax.io.container import split_frame
from clustglmm_jax.io.encoding import encode_array, to_json
from clustglmm_jax.io.saved_data import select_columns


@dataclass
class Batch:
    """One call of `fit_many`.

    Attributes
    ----------
    get_fit_inputs
        Returns all that the fit of a data set depends on, apart from the data.
    list_columns
        Returns the columns of a data set that the model reads. Only they count in a file's name.
    load_fit
        Reads the saved fit of a data set, and restores what files omit.
    """

    datasets: Mapping[Hashable, pd.DataFrame]
    get_fit_inputs: Callable[[pd.DataFrame], Any]
    output_directory: str | os.PathLike[str] | None
    devices: Sequence[Device]
    progress: bool
    list_columns: Callable[[pd.DataFrame], Collection[Hashable]]
    load_fit: Loader
    result_type: type[Fits] = Fits
    stop_event: threading.Event = field(default_factory=threading.Event)
    _results: dict[Hashable, Any] = field(default_factory=dict)
    _paths: dict[Hashable, Path] = field(default_factory=dict)

    def run_fits(self, fit_members: Callable[["Batch", list[Hashable]], None]) -> Fits:
        """Call `fit_members` on this host's data sets that have no saved fit."""
        if not isinstance(self.datasets, Mapping):
            raise ValueError(
                "datasets must be a dict of DataFrames, such as dict(iter(data.groupby('site'))), "
                f"not a {type(self.datasets).__name__}."
            )
        self.datasets = {key: convert_to_pandas(data) for key, data in self.datasets.items()}
        keys = list(self.datasets)
        check_same_on_every_host(lambda: repr([*map(self._describe_member, keys)]), self.devices)
        if self.output_directory is not None:
            Path(self.output_directory).expanduser().mkdir(parents=True, exist_ok=True)
        local_keys = [
            key for k, key in enumerate(keys) if is_local(self.devices[k % len(self.devices)])
        ]
        self._local_count = len(local_keys)
        self._bar = create_bar(self.progress, total=len(local_keys), unit=" fits")
        with self._bar, limit_blas_threads():
            try:
                fit_members(self, [key for key in local_keys if not self._restore_result(key)])
            except KeyboardInterrupt:
                finished = self.result_type(list(self._results.items()))
                raise Interrupted(finished, f"{len(finished)} fits") from None
            finally:
                self.stop_event.set()
        if not all(map(is_local, self.devices)):
            self._results |= exchange_results(self._results, self.datasets, self.load_fit)
        return _emit_batch_warnings(self.result_type((key, self._results[key]) for key in keys))

    def dispatch_jobs(
        self, run_job: Callable[[Any, Device], None], jobs: Sequence[Any], devices: Sequence[Device]
    ) -> None:
        """Call ``run_job(job, device)`` for each job, as local `devices` or cores become idle."""
        worker_count = (
            len(devices) if is_accelerator(devices[0]) else max(len(devices), WORKER_COUNT)
        )
        idle_devices: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for worker in range(worker_count):
            idle_devices.put(devices[worker % len(devices)])

        def run_on_idle_device(job: Any) -> None:
            device = idle_devices.get()
            try:
                run_job(job, device)
            finally:
                idle_devices.put(device)

        map_in_threads(run_on_idle_device, jobs, worker_count=worker_count)

    def get_threads_per_member(self) -> int:
        """Return the threads for one member. Sequential chains keep their data in the cache."""
        return -(-WORKER_COUNT // max(self._local_count - len(self._results), 1))

    def call_or_record_error(self, function: Callable[[], Any], *keys: Hashable) -> Any:
        """Return the result of `function`, or None after recording its exception under `keys`."""
        try:
            return function()
        except Exception as error:
            for key in keys:
                self._record_result(key, _ensure_picklable(error))
            return None

    def complete_fit(self, key: Hashable, create_fit: Callable[[], Any]) -> None:
        """Record and save the fit that `create_fit` returns."""

        def create_assessed_fit() -> Any:
            fit = create_fit()
            _ = fit.converged, fit.cautions  # cache these now, in the worker thread
            return fit

        if (fit := self.call_or_record_error(create_assessed_fit, key)) is not None:
            self._record_result(key, fit)
            if self.output_directory is not None:
                try:
                    fit.save(self._paths[key])
                except (OSError, ValueError) as error:
                    warnings.warn(f"The fit of {key!r} was not saved: {error}", stacklevel=1)

    def _record_result(self, key: Hashable, result: Any) -> None:
        if not self.stop_event.is_set() and key not in self._results:
            self._results[key] = result
            self._bar.update()

    def _restore_result(self, key: Hashable) -> bool:
        """Load the saved fit of `key`, if any, and return whether `key` has a fit or an error."""
        if self.output_directory is not None:
            directory = Path(self.output_directory).expanduser()
            self.call_or_record_error(partial(self._load_saved_fit, key, directory), key)
        return key in self._results

    def _load_saved_fit(self, key: Hashable, directory: Path) -> None:
        path = self._paths[key] = directory / f"{self._compute_file_stem(key)}.nc"
        if path.exists():
            try:
                self._record_result(key, self.load_fit(path, self.datasets[key]))
            except ValueError as error:
                backup_path = path.replace(path.with_suffix(".unread"))
                message = (
                    f"{key!r} is fitted again, and its old file is now {backup_path.name}: {error}"
                )
                warnings.warn(message, stacklevel=1)

    def _compute_file_stem(self, key: Hashable) -> str:
        """Hash the data and settings into the name, so that no fit is stale or overwritten."""
        check_frame(data := self.datasets[key])
        stem = re.sub(r"[^A-Za-z0-9]+", "_", str(key))[:40]
        inputs = str(key), self.get_fit_inputs(data)
        model_data = select_columns(data, self.list_columns(data))
        return f"{stem}-{compute_fingerprint(inputs, model_data)}"

    def _describe_member(self, key: Hashable) -> str:
        try:
            return self._compute_file_stem(key)
        except Exception:  # which the host that has this data set will report
            return repr(key)


def compute_fingerprint(inputs: Any, data: pd.DataFrame) -> str:
    """Return a short hash of the inputs of a fit, the same in every process."""
    digest = hashlib.sha256(repr(inputs).encode())
    for key, values in split_frame(data).items():
        try:
            numbers, encoding = encode_array(values)
        except (NotImplementedError, TypeError):  # Arrow cannot factorize lists and structs
            numbers, encoding = encode_array(values.astype(object))
        description = key, {"name": to_json(values.name), "recipe": encoding}
        digest.update(repr(description).encode() + numbers.tobytes())
    return digest.hexdigest()[:16]


def check_same_on_every_host(describe: Callable[[], str], devices: Sequence[Device]) -> None:
    if all(map(is_local, devices)):
        return
    if len(set(gather_bytes(describe().encode(errors="replace")))) > 1:
        raise ValueError(
            "The hosts have different data or arguments. Give all the same, or let each work "
            "alone with devices=jax.local_devices()."
        )


def _ensure_picklable(error: Exception) -> Exception:
    """Replace an exception that could not be sent to another process, as some of JAX's cannot."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        substitute = RuntimeError(f"{type(error).__name__}: {error}")
        substitute.__cause__ = error
        return substitute
    return error


def _emit_batch_warnings(fits: Fits) -> Fits:
    if fits.errors:
        reasons = [f"{key!r}: {error}" for key, error in fits.errors.items()]
        header = f"{len(reasons)} data sets could not be fitted; see the result's .errors."
        warnings.warn("\n".join([header, *reasons[:10]]), stacklevel=4)
    if caution_keys := [key for key, fit in fits.items() if fit.cautions]:
        message = (
            f"The fits of {format_values(caution_keys)} call for caution. Print one to see why."
        )
        warnings.warn(message, stacklevel=4)
    if unconverged_keys := [key for key, fit in fits.items() if not fit.converged]:
        message = (
            f"{len(unconverged_keys)} fits have not converged: {format_values(unconverged_keys)}. "
            "Print one to see why."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return fits
