"""Time a GPU against two CPU cores, and check its draws.

    uv run --extra cuda benchmarks/gpu.py

Each measurement runs in a separate process, with no compilation cache. With six cores or more, the
CPU and GPU measurements run concurrently. The CPU runs a fraction of each large job, and its time
is scaled in proportion.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import speed
from common import build_survey_model, describe_machine, measure_time, simulate_large_survey
from scipy import stats

import clustglmm_jax as cg
from clustglmm_jax._progress import show_progress
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.blocks import RunControl
from clustglmm_jax.inference.runner import Executor

MEMBER_COUNT, CPU_MEMBER_COUNT = 256, 8
SUBJECT_COUNT, CPU_SUBJECT_COUNT = 100_000, 10_000


def time_cold_start():
    """Return the seconds of a first fit. Then check its seed, and its posterior against a CPU's."""
    model, data = build_survey_model(), cg.datasets.survey()
    with measure_time() as timing:
        fit = model.fit(data, devices=jax.local_devices(), progress=False)
    repeated = model.fit(data, devices=jax.local_devices(), progress=False)
    print("  The same seed gives the same draws:", fit.raw.identical(repeated.raw))
    on_cpu = model.fit(data, devices=jax.devices("cpu"), seed=1, progress=False)
    tables = fit.summary(), on_cpu.summary()
    variance = sum(table["sd"] ** 2 / table["ess_bulk"] for table in tables)
    z_scores = abs(tables[0]["mean"] - tables[1]["mean"]) / np.sqrt(variance)
    limit = stats.norm.isf(1e-3 / 2 / len(z_scores))
    print(f"  Largest z-score against the CPU: {z_scores.max():.1f}, limit {limit:.1f}")
    return timing.wall


def time_batch(member_count):
    """Return the seconds for each survey, once compiled."""
    datasets = {seed: cg.datasets.survey(500, seed=seed) for seed in range(member_count)}
    model, options = build_survey_model(), {"devices": jax.local_devices(), "progress": False}
    for draws, warmup in ((1, 0), (200, 100)):
        with measure_time() as timing:
            fits = model.fit_many(datasets, draws=draws, warmup=warmup, **options)
        assert not fits.errors, fits.errors
    return timing.wall / member_count


def time_sweep(member_count):
    """Return the seconds for a sweep of one chain, in a block of four for each survey."""
    fit = build_survey_model().fit(
        cg.datasets.survey(500), draws=1, devices=jax.devices("cpu"), progress=False
    )
    dataset, chain = fit.identified.dataset, fit.identified.run.chains[0]

    def time_block(runner, chains):
        (block,), (chain,) = runner.blocks, runner.broadcast(chains)
        program = block.lower(gibbs.run_sweeps, chain).compile()
        kernel_count = len(re.findall(r" (?:fusion|custom-call|dot)\(", program.as_text()))
        megabytes = program.cost_analysis()["bytes accessed"] / 1e6 / (4 * member_count)
        print(f"  A sweep has {kernel_count} kernels, and accesses {megabytes:.1f} MB per chain")
        for _ in range(2):
            with measure_time() as timing:
                chain, _ = block.advance(gibbs.run_sweeps, chain, np.full(block.capacity, np.nan))
        return [timing.wall / block.capacity / (4 * member_count)] * member_count

    targets, chains = (dict.fromkeys(range(member_count), x) for x in (dataset.target, chain))
    with show_progress(False) as bar:
        executor = Executor(targets, 4, jax.local_devices()[:1], member_count, RunControl(bar))
        return executor.map_groups(time_block, chains)[0]


def time_large_fit(subject_count):
    """Return the seconds of a default fit for each subject, less those of compiling on a CPU."""
    model, data = build_survey_model(), simulate_large_survey(subject_count)
    if jax.default_backend() == "cpu":  # that time must not be scaled
        model.fit(data, draws=1, warmup=0, chains=1, progress=False)
    with measure_time() as timing:
        fit = model.fit(data, devices=jax.local_devices(), progress=False)
    assert fit.converged, fit.problems
    return timing.wall / subject_count


def measure_small_batch_ratio():
    return speed.compare_batch_with_loop([50] * 2 * CPU_MEMBER_COUNT)


def run_measurements(platforms, cores, calls):
    """Return the result of each ``(function, *arguments)`` in `calls`, in a process on `cores`."""
    environment = {k: value for k, value in os.environ.items() if "COMPILATION_CACHE" not in k}
    command, results = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, __file__], []
    for function, *arguments in calls:
        output = subprocess.run(
            [*command, function.__name__, *map(str, arguments)],
            env=environment | {"JAX_PLATFORMS": platforms},
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        print(f"{function.__name__} on {platforms}:\n{output.stdout}", flush=True)
        results.append(np.nan if output.returncode else json.loads(output.stdout.splitlines()[-1]))
    return results


def print_table():
    cores = sorted(os.sched_getaffinity(0))
    is_parallel = len(cores) >= 6
    gpu_calls = [
        (time_cold_start,),
        (time_sweep, MEMBER_COUNT),
        (time_batch, MEMBER_COUNT),
        (time_large_fit, SUBJECT_COUNT),
    ]
    cpu_calls = [(time_batch, CPU_MEMBER_COUNT), (time_large_fit, CPU_SUBJECT_COUNT)]
    with ThreadPoolExecutor(3 if is_parallel else 1) as pool:
        (
            (cold_start_seconds, sweep_seconds, batch_seconds, large_fit_seconds),
            (cpu_batch_seconds, cpu_large_fit_seconds),
            (small_batch_ratio,),
        ) = pool.map(
            run_measurements,
            ["cuda,cpu", "cpu", "cpu"],
            [cores[4:], cores[:2], cores[2:4]] if is_parallel else [cores, cores[:2], cores[:2]],
            [gpu_calls, cpu_calls, [(measure_small_batch_ratio,)]],
        )
    rows = {
        f"{MEMBER_COUNT} surveys, against 2 cores": (
            f"{cpu_batch_seconds / batch_seconds:.1f}×",
            "50×",
        ),
        f"A sweep of one of {4 * MEMBER_COUNT:,} chains": (
            f"{sweep_seconds * 1e6:.0f} µs",
            "15 µs",
        ),
        f"{SUBJECT_COUNT:,} subjects, against 2 cores": (
            f"{cpu_large_fit_seconds / large_fit_seconds:.1f}×",
            "30×",
        ),
        "Cold start on the GPU": (f"{cold_start_seconds:.0f} s", "25 s"),
        "On 2 cores: small data sets, against a loop": (f"{small_batch_ratio:.1f}×", "2×"),
    }
    print("| Work | Measured | Target |\n|---|---|---|")
    for work, (measured, target) in rows.items():
        print(f"| {work} | {measured} | {target} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(float(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
        sys.exit()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the processes share the GPU
    if jax.default_backend() == "cpu":
        sys.exit("JAX sees no GPU here, so nothing was checked or timed.")
    print(describe_machine(), jax.devices()[0].device_kind, sep="; ", flush=True)
    print_table()
