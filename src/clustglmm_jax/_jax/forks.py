"""Raise an error in a process that was forked after JAX started, where JAX would deadlock."""

import os
import sys

from jax._src import xla_bridge  # JAX's public functions start the backend that they ask about

_backend_process_id: int | None = None


def raise_if_forked() -> None:
    """A fork copies XLA's thread pools without their threads, so any computation would hang."""
    if _backend_process_id not in (None, os.getpid()):
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would deadlock in it. Start "
            "workers with multiprocessing.get_context('spawn'), or use fit_many, which uses all "
            "cores."
        )


def _record_backend_process() -> None:
    global _backend_process_id
    if _backend_process_id is None and xla_bridge.backends_are_initialized():
        _backend_process_id = os.getpid()


if sys.platform != "win32":
    os.register_at_fork(before=_record_backend_process)
