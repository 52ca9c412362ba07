"""Time a default fit of each real panel, from a fresh process with no compilation cache.

uv run benchmarks/panels.py [sleepstudy pbcseq ...]
"""

import multiprocessing
import sys
import warnings

import jax
from common import compute_min_ess, describe_machine, measure_time


def time_panel(name):
    from tests.support.real_panels import load_panel

    jax.config.update("jax_enable_compilation_cache", False)
    model, data = load_panel(name)
    with warnings.catch_warnings(action="ignore"), measure_time() as timing:
        fit = model.fit(data, progress=False)
    sizes = ", ".join(map(str, fit.quality()["size"]))
    print(
        f"| {name} | {sizes} | {fit.converged} | {compute_min_ess(fit):.0f} | {timing.cpu:.0f} | "
        f"{timing.wall:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    from tests.support.real_panels import PANELS

    print(describe_machine())
    print("| Panel | Cluster sizes | Converged | Smallest ESS | CPU s | Wall s |", flush=True)
    for name in sys.argv[1:] or PANELS:
        process = multiprocessing.get_context("spawn").Process(target=time_panel, args=[name])
        process.start()
        process.join()
