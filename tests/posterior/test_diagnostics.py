"""Summaries of draws agree with ArviZ, on either of its major versions."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from clustglmm_jax.posterior.diagnostics import (
    compute_convergence_table,
    import_arviz,
    summarize_posterior,
    to_idata,
)

pytestmark = pytest.mark.quick


def create_posterior(chain_count=4, draw_count=201):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(chain_count, draw_count, 2, 2))
    return xr.Dataset(
        {
            "sigma": (("chain", "draw"), rng.gamma(2, size=(chain_count, draw_count))),
            "beta_y": (("chain", "draw", "cluster", "term"), noise + 0.05 * noise.cumsum(axis=1)),
            "tied": (("chain", "draw"), rng.poisson(2, size=(chain_count, draw_count))),
        },
        coords={"cluster": [1, 2], "term": ["Intercept", "age"]},
    )


def test_rows_follow_the_variables_in_c_order():
    draws = create_posterior()
    table = summarize_posterior(draws, level=0.8)
    labels = [f"beta_y[{k}, {term}]" for k in (1, 2) for term in ("Intercept", "age")]
    assert list(table.index) == ["sigma", *labels, "tied"]
    assert list(table) == ["mean", "sd", "lower", "upper", "ess_bulk", "ess_tail", "r_hat"]
    values = draws["beta_y"].sel(cluster=2, term="Intercept").to_numpy()
    expected = [values.mean(), values.std(ddof=1), *np.quantile(values, [0.1, 0.9])]
    np.testing.assert_allclose(table.loc["beta_y[2, Intercept]"].iloc[:4], expected)


@pytest.mark.parametrize("draw_count", [8, 11, 30, 201])
def test_diagnostics_equal_arviz(draw_count):
    draws, az = create_posterior(draw_count=draw_count), import_arviz()
    draws["antithetic"] = draws["sigma"] - draws["sigma"].roll(draw=1)
    draws["walk"] = draws["tied"].cumsum("draw")
    table = summarize_posterior(draws)
    expected = {
        "ess_bulk": az.ess(draws, method="bulk"),
        "ess_tail": az.ess(draws, method="tail", prob=(0.05, 0.95)),
        "r_hat": az.rhat(draws),
    }
    for column, values in expected.items():
        flat = np.concatenate([values[name].to_numpy().ravel() for name in draws])
        np.testing.assert_allclose(table[column], flat, rtol=1e-10)
    assert compute_convergence_table(draws).equals(table[["ess_bulk", "r_hat"]])


def test_one_drifting_chain_has_a_high_r_hat():
    draws = create_posterior(chain_count=1, draw_count=1000)
    draws["drift"] = draws["sigma"] + 0.01 * xr.DataArray(np.arange(1000), dims="draw")
    r_hat = compute_convergence_table(draws)["r_hat"]
    assert r_hat["sigma"] < 1.02
    assert r_hat["drift"] > 1.5


def test_undefined_diagnostics_are_nan_without_warnings():
    draws = create_posterior()
    draws["constant"] = 0 * draws["sigma"] + 1
    draws["rounded"] = draws["sigma"] / np.sqrt(draws["sigma"]) ** 2
    draws["broken"] = draws["sigma"].where(draws["sigma"] < 5, np.inf)
    draws["empty"] = (("chain", "draw", "none"), np.empty((4, 201, 0)))
    is_undefined = summarize_posterior(draws)[["ess_bulk", "ess_tail", "r_hat"]].isna().all(axis=1)
    assert list(is_undefined.index[is_undefined]) == ["constant", "rounded", "broken"]
    assert compute_convergence_table(create_posterior(draw_count=3)).isna().all(axis=None)
    assert summarize_posterior(create_posterior(chain_count=1, draw_count=1))["mean"].notna().all()


def test_constant_chains_at_different_values_have_high_r_hat():
    stuck = xr.Dataset({"x": (("chain", "draw"), np.repeat([[1.0], [2.0]], 50, axis=1))})
    assert compute_convergence_table(stuck).loc["x", "r_hat"] > 10


def test_arviz_accepts_idata():
    assert len(import_arviz().summary(to_idata({"posterior": create_posterior()}))) == 6


def test_level_outside_unit_interval_raises():
    with pytest.raises(ValueError, match=r"0\.95, not 95"):
        summarize_posterior(create_posterior(), level=95)


def test_idata_with_any_names_and_labels_can_be_written_to_netcdf(tmp_path):
    names = ["mg/dL", "mg_dL", "mg\ndL", ".", "", "trailing ", "größe $ <b>", "\udc80"]
    variables = {
        name: (("chain", "draw", "mg/dL_term"), np.full((1, 2, 2), float(value)))
        for value, name in enumerate(names)
    }
    coords = {
        "mg/dL_term": ["I(x / 2)", "a\0b"],
        "level": pd.Index([1, "a"]),
        "subject": pd.CategoricalIndex(["b", "a"]),
        "number": pd.Index([1, 2], dtype=object),
    }
    to_idata({"posterior": xr.Dataset(variables, coords)}).to_netcdf(str(tmp_path / "idata.nc"))
    loaded = xr.load_dataset(tmp_path / "idata.nc", group="posterior")
    expected = ["mg_dL_", "mg_dL", "mg_dL__", "_", "__", "trailing_", "größe $ <b>", "___"]
    assert [float(loaded[name].mean()) for name in expected] == list(range(len(names)))
    assert list(loaded["mg_dL_term"]) == ["I(x / 2)", "a_b"]
    assert list(loaded["number"]) == [1, 2]
