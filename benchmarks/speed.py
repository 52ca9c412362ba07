"""Time default fits and other packages' fits, and print the ratios.

    uv run benchmarks/speed.py [pbc910 psurvey ...]

Each benchmark runs in a separate process with no compilation cache. This package's time is a whole
`fit` call, and its ESS the minimum bulk ESS. mixAK and losmix are timed if R has them.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd
import xarray as xr
from common import (
    BENCHMARK_DIRECTORY,
    DATA_DIRECTORY,
    build_survey_model,
    compute_min_ess,
    describe_machine,
    load_published_model,
    measure_time,
    simulate_large_survey,
)

import clustglmm_jax as cg
from clustglmm_jax.posterior.diagnostics import compute_convergence_table

SEEDS = (1, 2, 3)


def time_subprocess(code):
    """Return the seconds that a new Python process takes to run `code`."""
    environment = {k: value for k, value in os.environ.items() if "COMPILATION_CACHE" not in k}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", code], check=True, cwd=BENCHMARK_DIRECTORY, env=environment
    )
    return time.perf_counter() - start


def has_r_package(package):
    return not subprocess.run(
        f"Rscript -e 'library({package})'", shell=True, capture_output=True
    ).returncode


def measure_ess_rate(name, seeds=SEEDS):
    """Print the speed of warm default fits, and return their ESS per CPU second."""
    model, data = load_published_model(name)
    with measure_time() as compile_timing:
        model.fit(data, draws=1, warmup=0, chains=1, progress=False)
    ess = sweep_count = cpu_seconds = 0
    for seed in seeds:
        with measure_time() as timing:
            fit = model.fit(data, seed=seed, progress=False)
        if timing.compiled:  # programs that only some seeds need, such as those that compare modes
            with measure_time() as timing:
                fit = model.fit(data, seed=seed, progress=False)
        assert not timing.compiled
        print(f"  seed {seed}: {timing.wall:.1f} s, ESS {compute_min_ess(fit):.0f}", fit.problems)
        ess, cpu_seconds = ess + compute_min_ess(fit) * fit.converged, cpu_seconds + timing.cpu
        sweep_count += 4 * fit.raw.sizes["draw"] * fit.thin
    with measure_time() as resume_timing:
        fit.resume(400 // fit.thin, progress=False)
    print(
        f"  compiling {compile_timing.wall:.1f} s; "
        f"{resume_timing.cpu / 1.6:.2f} CPU ms per sweep; "
        f"{1000 * ess / sweep_count:.0f} ESS per 1000 sweeps; "
        f"{ess / cpu_seconds:.1f} ESS per CPU second"
    )
    return ess / cpu_seconds


def compare_with_mixak(name, thin, seeds=SEEDS):
    rate = measure_ess_rate(name, seeds)
    if not has_r_package("mixAK"):
        print("  mixAK is not installed")
        return
    with tempfile.TemporaryDirectory() as directory:
        command = [
            "Rscript",
            BENCHMARK_DIRECTORY / "mixak.R",
            DATA_DIRECTORY / f"{name}.csv",
            f"{directory}/draws.csv",
            "1000",
            str(thin),
        ]
        cpu_seconds = float(subprocess.check_output(command))
        draws = xr.Dataset(
            {"x": (("chain", "draw", "k"), pd.read_csv(f"{directory}/draws.csv").to_numpy()[None])}
        )
    ess = compute_convergence_table(draws)["ess_bulk"].min()
    print(
        f"  mixAK: ESS {ess:.0f} in {cpu_seconds:.0f} CPU s; ratio {rate * cpu_seconds / ess:.1f}"
    )


def benchmark_pbc910():
    compare_with_mixak("pbc910", thin=50)


def benchmark_pbc910_sim10x():
    compare_with_mixak("pbc910_sim10x", thin=10, seeds=[1])


def time_cold_fit(name):
    """Return the seconds until `fit.converged` is known, without interpreter shutdown."""
    return time_subprocess(
        f"import os, common; model, data = common.load_published_model({name!r});"
        "fit = model.fit(data, progress=False);"
        "print('  cold start: converged', fit.converged, flush=True); os._exit(0)"
    )


def benchmark_psurvey():
    import nuts_peer

    cold_seconds, rate = time_cold_fit("psurvey"), measure_ess_rate("psurvey")
    with measure_time() as timing:
        ess = nuts_peer.compute_min_ess(load_published_model("psurvey")[1])
    print(
        f"  NUTS: ESS {ess:.0f} in {timing.wall:.0f} s ({timing.cpu:.0f} CPU s); "
        f"ratio {rate * timing.cpu / ess:.0f}"
    )
    print(
        f"  fresh process to the result {cold_seconds:.1f} s; "
        f"NUTS takes {timing.wall / cold_seconds:.1f} times that"
    )


def benchmark_paquid():
    print(f"  fresh process to the result {time_cold_fit('paquid'):.1f} s")
    model, data = load_published_model("paquid")
    fit = model.fit(data, progress=False)
    means = fit.log_likelihood(thin=10).sum("subject").mean("draw")
    print("  each chain's mean log-likelihood:", *means.values.round(1), *fit.problems)


def benchmark_subject_scaling():
    """Time whole fits, including compilation. This takes about twenty minutes."""
    wall_seconds = []
    for subject_count in (10_000, 100_000):
        data = simulate_large_survey(subject_count)
        with measure_time() as timing:
            fit = build_survey_model().fit(data, progress=False)
        wall_seconds.append(timing.wall)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(
            f"  {subject_count:,} subjects: {timing.wall:.0f} s, peak {peak:.1f} GB; "
            f"{fit.n_clusters} clusters, ESS {compute_min_ess(fit):.0f} "
            f"in {fit.raw.sizes['draw'] * fit.thin} sweeps",
            *fit.problems,
            flush=True,
        )
        del fit
    print(f"  ratio {wall_seconds[1] / wall_seconds[0]:.1f}")


def benchmark_outcome_scaling():
    data, model, wall_seconds = cg.datasets.survey(), build_survey_model(), []
    for copy_count in (1, 5):
        names = {f"{name}_{k}": name for name in model.outcomes for k in range(copy_count)}
        wide_data = data.assign(
            **{new: data[name].sample(frac=1).values for new, name in names.items()}
        )
        wide_model = cg.Model(
            {new: model.outcomes[name] for new, name in names.items()},
            subject="person",
            max_clusters=10,
        )
        fit_seconds = []
        for _ in range(2):
            with measure_time() as timing:
                wide_model.fit(wide_data, draws=1, warmup=0, chains=1, progress=False)
            fit_seconds.append(timing.wall)
        wall_seconds.append(fit_seconds[0] - fit_seconds[1])
        print(f"  {len(names)} outcomes: compiling {wall_seconds[-1]:.1f} s")
    print(f"  ratio {wall_seconds[1] / wall_seconds[0]:.2f}")


def compare_batch_with_loop(sizes):
    """Return the ratio of the loop's time to that of `fit_many`, once compiled.

    Half of the single fits come before the batch and half after, as the machine's speed drifts.
    """
    datasets = {k: cg.datasets.survey(int(n), seed=k) for k, n in enumerate(sizes)}
    model, frames = build_survey_model(), list(datasets.values())
    options = {"draws": 200, "warmup": 100, "progress": False}

    def fit_each(frames):
        with measure_time() as timing:
            for data in frames:
                model.fit(data, **options)
        return timing

    for phase in ("cold", "warm"):
        before = fit_each(frames[::2])
        with measure_time() as batch_timing:
            model.fit_many(datasets, **options)
        after = fit_each(frames[1::2])
        assert phase == "cold" or not before.compiled + batch_timing.compiled + after.compiled
        ratio = (before.wall + after.wall) / batch_timing.wall
        print(
            f"  {phase}: fit_many {batch_timing.wall:.0f} s, "
            f"loop {before.wall + after.wall:.0f} s; ratio {ratio:.2f}",
            flush=True,
        )
    return ratio


def benchmark_small_batch():
    compare_batch_with_loop([50] * 64)


def benchmark_batch():
    compare_batch_with_loop(np.random.default_rng(0).integers(100, 400, 64))


def benchmark_uneven_batch():
    compare_batch_with_loop(np.geomspace(40, 1000, 64))


def benchmark_import():
    jax_seconds, total_seconds = (
        min(time_subprocess(f"import {name}") for _ in range(3))
        for name in ("jax", "clustglmm_jax")
    )
    print(f"  {total_seconds - jax_seconds:.2f} s more than jax")


def benchmark_location_scale():
    subprocess.run(
        [
            sys.executable,
            BENCHMARK_DIRECTORY / "location_scale.py",
            *["--losmix"] * has_r_package("losmix"),
        ],
        check=True,
    )


BENCHMARKS = {
    "pbc910": benchmark_pbc910,
    "pbc910_sim10x": benchmark_pbc910_sim10x,
    "psurvey": benchmark_psurvey,
    "paquid": benchmark_paquid,
    "outcomes": benchmark_outcome_scaling,
    "small_batch": benchmark_small_batch,
    "batch": benchmark_batch,
    "uneven_batch": benchmark_uneven_batch,
    "importing": benchmark_import,
    "location_scale": benchmark_location_scale,
    "subjects": benchmark_subject_scaling,
}

if __name__ == "__main__":
    print(describe_machine(), flush=True)
    for name in sys.argv[1:] or BENCHMARKS:
        print(name, flush=True)
        time_subprocess(f"import speed; speed.BENCHMARKS[{name!r}]()")
