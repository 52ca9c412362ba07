"""Thread pools, with results that do not depend on the core count."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")

# A scheduler or `taskset` may allow fewer cores than the machine has. Only Linux reports them.
CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
WORKER_COUNT = CORE_COUNT + 1  # one more than the cores, so that none waits on Python

_get_controller = cache(ThreadpoolController)  # which takes milliseconds to find the libraries
_lock, _blas_limit, _user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def create_thread_pool(worker_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool that is not joined on exit, since Ctrl-C cannot stop a compilation."""
    pool = ThreadPoolExecutor(worker_count)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_in_threads(
    function: Callable[..., Result], *iterables: Iterable[Any], worker_count: int = WORKER_COUNT
) -> list[Result]:
    """Return ``list(map(function, *iterables))``, computed in a thread pool."""
    with create_thread_pool(worker_count) as pool:
        return list(pool.map(function, *iterables))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Use one BLAS thread, since the rounding of long sums depends on the thread count.

    The limit is process-wide: of overlapping fits, the first sets it and the last removes it.
    """
    global _user_count
    with _lock:
        if not _user_count:
            _blas_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _blas_limit.close()
