"""Time the location-scale model from a DataFrame to a fitted result, beside losmix.

    python benchmarks/location_scale.py [--subjects 1000 10000 1000000] [--losmix]

Each size runs in a new process, which isolates its first fit and its peak memory. With
--losmix, R fits the same data, up to 10,000 subjects; it needs the losmix package.
"""

import argparse
import io
import multiprocessing
import resource
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import clustglmm_jax as cg

TERMS = ["x1", "x2", "x3"]
MODEL = cg.LocationScale("y ~ 0 + x1 + x2 + x3", subject="id")
MAX_LOSMIX_SUBJECTS = 10_000


def simulate_dataset(subject_count):
    """Draw 20 to 50 rows a subject, with lam = (-1, 0.5, 1), omega = I, nu = 6 and tau = 0.5."""
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(subject_count), rng.integers(20, 51, subject_count))
    sigma = np.sqrt(6 * 0.5 / rng.chisquare(6, subject_count))
    columns = {"id": ids, "y": rng.normal(0, sigma[ids])}
    for term, mean in zip(TERMS, (-1, 0.5, 1), strict=True):
        columns[term] = rng.normal(size=len(ids))
        columns["y"] += rng.normal(mean, sigma)[ids] * columns[term]
    return pd.DataFrame(columns, copy=False)


def time_fit(subject_count, repeat_count):
    data, times = simulate_dataset(subject_count), []
    for _ in range(1 + repeat_count):
        wall_seconds, cpu_seconds = time.perf_counter(), time.process_time()
        fit = MODEL.fit(data, progress=False)
        times.append([time.perf_counter() - wall_seconds, time.process_time() - cpu_seconds])
        nu = fit.mode["nu"]
        del fit
    wall_seconds, cpu_seconds = np.median(times[1:], axis=0)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {
        "compile s": times[0][0] - wall_seconds,
        "wall s": wall_seconds,
        "cpu s": cpu_seconds,
        "peak GB": peak_gigabytes,
        "nu": nu,
    }


def time_losmix(subject_count, repeat_count):
    command = ["Rscript", Path(__file__).with_suffix(".R"), str(repeat_count)]
    csv_text = simulate_dataset(subject_count).to_csv(index=False)
    process = subprocess.run(command, input=csv_text, stdout=subprocess.PIPE, text=True, check=True)
    return pd.read_csv(io.StringIO(process.stdout)).median().add_prefix("losmix ").to_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, nargs="+", default=[1000, 10_000, 1_000_000])
    parser.add_argument("--losmix", action="store_true")
    options = parser.parse_args()

    results = {}
    for subject_count in options.subjects:
        repeat_count = 5 if subject_count <= MAX_LOSMIX_SUBJECTS else 1
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            row = results[subject_count] = process.submit(
                time_fit, subject_count, repeat_count
            ).result()
        if options.losmix and subject_count <= MAX_LOSMIX_SUBJECTS:
            row |= time_losmix(subject_count, repeat_count)
            row["times as fast"] = row["losmix wall s"] / row["wall s"]
    print(pd.DataFrame(results).rename_axis(columns="subjects").round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
