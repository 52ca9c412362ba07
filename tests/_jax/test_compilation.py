"""A process that fits many models frees their programs before XLA would abort it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from clustglmm_jax._jax import compilation
from tests.support.reference import REPOSITORY_ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the mappings.")
@pytest.mark.slow
def test_mappings_do_not_grow_with_the_number_of_models():
    subprocess.run([sys.executable, "-m", __name__], cwd=REPOSITORY_ROOT, check=True, timeout=900)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the mappings.")
@pytest.mark.parametrize(("fraction", "expected"), [(0.1, []), (0.9, ["cleared"])])
def test_caches_are_cleared_only_near_the_limit(monkeypatch, fraction, expected):
    calls, limit = [], int(Path("/proc/sys/vm/max_map_count").read_text())
    monkeypatch.setattr(compilation, "count_mappings", lambda: fraction * limit)
    monkeypatch.setattr(compilation.jax, "clear_caches", lambda: calls.append("cleared"))
    compilation.clear_caches_near_mapping_limit()
    assert calls == expected


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=1)
    counts = [compilation.count_mappings()]
    compilation._MAX_MAPPING_FRACTION = 0
    for subject_count in (50, 100, 200, 400):
        data = pd.DataFrame(
            {"id": np.arange(subject_count).repeat(3), "y": rng.normal(size=3 * subject_count)}
        )
        assert not model.fit_many({0: data, 1: data}, draws=10, progress=False).errors
        counts.append(compilation.count_mappings())
    assert counts[-1] - counts[1] < (counts[1] - counts[0]) / 2, counts
