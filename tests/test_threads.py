"""The worker count, and the BLAS thread limit that a fit sets and restores."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from clustglmm_jax import _threads
from clustglmm_jax._threads import limit_blas_threads

pytestmark = pytest.mark.quick


def get_blas_thread_counts():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.mark.skipif(sys.platform != "linux", reason="sets the CPU affinity")
def test_worker_count_follows_the_cpu_affinity():
    script = (
        "import os, runpy, sys; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
        "print(runpy.run_path(sys.argv[1])['WORKER_COUNT'])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, _threads.__file__])) == 2


def test_blas_is_serial_until_the_last_of_overlapping_fits_ends():
    with threadpool_limits(2, "blas"), ExitStack() as first, ExitStack() as second:
        first.enter_context(limit_blas_threads())
        second.enter_context(limit_blas_threads())
        first.close()
        assert get_blas_thread_counts() == {1}
        second.close()
        assert get_blas_thread_counts() == {2}
