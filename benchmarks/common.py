"""What the mixture's benchmarks share: the tests' models and data, and timers."""

import platform
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd

import clustglmm_jax as cg
from clustglmm_jax._threads import CORE_COUNT

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DATA_DIRECTORY = BENCHMARK_DIRECTORY.parents[1] / "shared" / "data"
sys.path.append(str(BENCHMARK_DIRECTORY.parent))
warnings.simplefilter("ignore", cg.ConvergenceWarning)
warnings.filterwarnings("ignore", ".* (is overdispersed|call for caution|differ mainly in)")


def load_published_model(name):
    from tests.support.published_models import PUBLISHED_MODELS

    model, dataset_name = PUBLISHED_MODELS[name]
    if not (path := DATA_DIRECTORY / f"{dataset_name}.csv").exists():
        raise SystemExit(f"This benchmark needs {path}.")
    return model, pd.read_csv(path)


def build_survey_model(**options):
    outcomes = {
        "salary": cg.Outcome("gaussian", cluster="years + I(years**2)", fixed="city"),
        "sick_days": cg.Outcome("poisson", cluster="years"),
        "outlook": cg.Outcome("ordinal", cluster="years"),
    }
    return cg.Model(outcomes, subject="person", **options or {"max_clusters": 10})


def simulate_large_survey(subject_count):
    """Return ten rows per subject, from the parameters of `cg.datasets.survey`."""
    options = {"draws": 20, "devices": jax.devices("cpu"), "progress": False}
    truth = build_survey_model().fit(cg.datasets.survey(), **options)
    rng = np.random.default_rng(0)
    person = np.arange(subject_count).repeat(10)
    visits = pd.DataFrame(
        {"person": person, "years": rng.uniform(0, 12, len(person)), "city": person % 2}
    )
    draw = dict(truth.posterior.mean(["chain", "draw"]))
    return build_survey_model().simulate(visits, draw, design=truth.design)[0]


def compute_min_ess(fit):
    """Return the minimum bulk ESS over all parameters except `random_cov`."""
    ess = fit.diagnostics["ess_bulk"]
    return ess[~ess.index.str.startswith("random_cov")].min()


@contextmanager
def measure_time():
    """Yield an object that gets `wall` and `cpu` seconds, and the `compiled` programs' names."""
    timing = SimpleNamespace(compiled=[])

    def record_compilation(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            timing.compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    wall, cpu = time.perf_counter(), time.process_time()
    yield timing
    timing.wall, timing.cpu = time.perf_counter() - wall, time.process_time() - cpu
    jax.monitoring.unregister_event_duration_listener(record_compilation)


def describe_machine():
    return (
        f"{CORE_COUNT} cores, {platform.machine()}; Python {platform.python_version()}, "
        f"jax {jax.__version__}, NumPy {np.__version__}"
    )
