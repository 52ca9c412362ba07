"""The choice of devices, and the exchange of bytes between hosts."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from clustglmm_jax._jax.forks import raise_if_forked

Device = Any

# A CPU fits this many outcome values in about the time that an accelerator takes to compile.
_MIN_ACCELERATOR_VALUE_COUNT = 200_000


def is_accelerator(device: Device) -> bool:
    return device.platform != "cpu"


def is_local(device: Device) -> bool:
    return device.process_index == jax.process_index()


def check_devices(devices: Sequence[Device] | None) -> list[Device]:
    """Validate `devices` and return them as a list. None selects all devices."""
    raise_if_forked()
    selected = jax.devices() if devices is None else devices
    is_sequence = isinstance(selected, Sequence)
    if not (is_sequence and selected and all(isinstance(x, jax.Device) for x in selected)):
        raise ValueError(f"devices must be a list such as jax.local_devices(), not {devices!r}.")
    host_count = len({device.process_index for device in selected})
    if host_count != jax.process_count() and not (host_count == 1 and is_local(selected[0])):
        raise ValueError("devices must be on this host alone, or on every host.")
    return list(selected)


def select_local_devices(devices: Sequence[Device] | None, value_count: int) -> list[Device]:
    """Return the local members of `devices`, or by default those of the faster platform.

    `value_count` is the number of outcome values in all its data sets. JAX starts only the
    platforms in ``jax_platforms``, so that setting overrides the automatic choice.
    """
    is_automatic = devices is None and not jax.config.values["jax_platforms"]
    if is_automatic and value_count < _MIN_ACCELERATOR_VALUE_COUNT:
        raise_if_forked()
        return jax.local_devices(backend="cpu")
    return list(filter(is_local, check_devices(devices)))


def get_free_bytes(device: Device) -> int:
    statistics = device.memory_stats()  # which only an accelerator reports
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def gather_bytes(message: bytes) -> list[bytes]:
    """Return the `message` of every host. All of them must call this together."""
    sizes = multihost_utils.process_allgather(np.uint32(len(message)))
    padded = message.ljust(1 << int(sizes.max()).bit_length())  # few lengths, so few programs
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]
