"""The tutorial runs, and its text says what its tables show."""

import json
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

import clustglmm_jax as cg

NOTEBOOK = json.loads((Path(__file__).parents[1] / "examples/tutorial.ipynb").read_text("utf-8"))
CODE_CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


def test_notebook_is_stored_without_outputs():
    assert CODE_CELLS
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CODE_CELLS)


@pytest.mark.slow
def test_notebook_runs_and_results_match_its_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(is overdispersed|is biased upward)")  # both explained
        warnings.filterwarnings("ignore", module="arviz")
        for index, cell in enumerate(CODE_CELLS):
            exec(compile("".join(cell["source"]), f"cell {index}", "exec"), namespace)
    plt.close("all")

    assert namespace["first_try"].overdispersion().loc["platelet", "variance_ratio"] > 3
    comparison, quality = namespace["comparison"], namespace["quality"]
    second_cluster_gain, third_cluster_gain = comparison["elpd"].diff()[[2, 3]]
    assert comparison["converged"].all()
    assert second_cluster_gain > third_cluster_gain
    assert 2 < third_cluster_gain / comparison.loc[2, "diff_se"] < 3
    assert (quality["mean_probability"] > 0.7).all()
    odds = namespace["odds_ratios"].set_index("term")
    assert round(odds.loc["sex[T.m]", "odds_ratio"]) == 3
    assert odds.loc["trt", "lower"] < 1 < odds.loc["trt", "upper"]
    assert namespace["risks"]["estimate"].tolist() == pytest.approx([1 / 12, 2 / 5], abs=0.02)
    pd.testing.assert_frame_equal(cg.load("pbc.nc").quality(), quality, rtol=1e-12, atol=0)
