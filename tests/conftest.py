import os

import jax
import pytest

import clustglmm_jax as cg
from clustglmm_jax.inference.blocks import Block
from tests.support import panel


def pytest_configure(config):
    """Workers share compiled programs. One that finds a half-written file compiles its own."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")
    # The default tier spends most of its time compiling, and these options cut that by a third.
    # JAX 0.12 lacks the second. The slow tier runs the code that users get.
    if config.option.markexpr.startswith("not slow") and "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=1" + (
            " --xla_cpu_use_fusion_emitters=false" * jax.__version__.startswith("0.10.")
        )


@pytest.fixture(autouse=True)
def forbid_samplers_in_quick_tests(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        monkeypatch.setattr(Block, "call", lambda *_, **__: pytest.fail("This test is not quick."))


@pytest.fixture
def double():
    """For tests that call the JAX layer directly."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def survey():
    return cg.datasets.survey()


@pytest.fixture(scope="session")
def survey_model():
    outcomes = {
        "salary": cg.Outcome("gaussian", cluster="years + I(years**2)", fixed="city"),
        "sick_days": cg.Outcome("poisson", cluster="years"),
        "outlook": cg.Outcome("ordinal", cluster="years"),
    }
    return cg.Model(outcomes, subject="person", max_clusters=10)


@pytest.fixture(scope="session")
def survey_fit(survey, survey_model):
    return survey_model.fit(survey, progress=False)


@pytest.fixture(scope="session")
def panel_fit():
    return panel.build_model().fit(panel.simulate_data()[0], progress=False)
