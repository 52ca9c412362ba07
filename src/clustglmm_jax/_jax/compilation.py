"""Free compiled programs before they exhaust the memory mappings of the process."""

import contextlib
from pathlib import Path

import jax

_MAX_MAPPING_FRACTION = 2 / 3


def clear_caches_near_mapping_limit() -> None:
    """Make JAX drop its programs, which it compiles again on demand.

    XLA maps each CPU kernel separately, so a mixture takes about 4,000 mappings. Linux allows
    65,530 by default, and XLA aborts the process when none is left.
    """
    with contextlib.suppress(OSError):  # other systems have no such limit, and no /proc
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if count_mappings() > _MAX_MAPPING_FRACTION * limit:
            jax.clear_caches()


def count_mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")
