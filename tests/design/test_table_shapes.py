"""Tables of other libraries and shapes, proportions, and the limits on a model's size."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import clustglmm_jax as cg
from clustglmm_jax.design.frames import convert_to_pandas
from tests.support.designs import (
    PANEL,
    READER_BUILDERS,
    build_location_scale_reader,
    evaluate_correction,
    prepare_dataset,
)

pytestmark = pytest.mark.quick

WIDE = PANEL.pivot(index="id", columns="t", values=["y"])


def test_arrow_table_is_converted():
    data = PANEL.assign(arm=pd.Categorical(["b", "a"] * 60, ["b", "a"], ordered=True))
    table = pa.table({name: pa.array(column) for name, column in data.items()})
    pd.testing.assert_frame_equal(convert_to_pandas(table), data)
    assert build_location_scale_reader(table, "arm")[0] == ("Intercept", "arm[T.a]")


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
def test_multiindex_columns_raise_and_both_corrections_work(build_reader):
    with pytest.raises(ValueError, match=r"MultiIndex columns, such as \('y', 0\)") as error:
        build_reader(WIDE)
    pd.testing.assert_frame_equal(
        evaluate_correction(error, r"with (data.stack\S*)\.", WIDE), PANEL
    )
    flattened = evaluate_correction(error, r"names with (.*)\.", WIDE.reset_index())
    assert list(flattened)[:3] == ["id", "y_0", "y_1"]


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize("prefix", ["y_", "y", "y.", "y week "])
def test_wide_data_raises_and_the_correction_works(build_reader, prefix):
    data = WIDE["y"].add_prefix(prefix).reset_index()
    with pytest.raises(ValueError, match=rf"'{prefix}0'.*wide") as error:
        build_reader(data)
    long = evaluate_correction(error, r"visit with (.*)\.", data).sort_values(["id", "visit"])
    np.testing.assert_array_equal(long[["id", "y"]], PANEL[["id", "y"]])


@pytest.mark.parametrize("trials", ["n", 7])
@pytest.mark.parametrize("scale", [1, 100])
def test_binomial_proportions_raise_and_the_correction_gives_successes(trials, scale):
    data = PANEL.assign(n=7, y=scale * PANEL["t"] / 7)
    regression = prepare_dataset(
        data.assign(y=PANEL["t"]), "binomial", trials=trials
    ).design.regressions[0]
    for read_response in (
        regression.read_response,
        lambda data: prepare_dataset(data, "binomial", trials=trials),
    ):
        with pytest.raises(ValueError, match=r"'y'.*number of successes") as error:
            read_response(data)
        successes = evaluate_correction(error, r"proportion with (.*)\.", data)
        np.testing.assert_array_equal(successes, PANEL["t"])


def test_bernoulli_proportions_name_the_binomial_family():
    with pytest.raises(ValueError, match=r"'y' has 120 values from 0 to 1.*'binomial', trials="):
        prepare_dataset(PANEL.assign(y=np.linspace(0, 1, 120)), "bernoulli")


NAMES = [f"x{k}" for k in range(30)]


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("C(person) * zip", r"6000 columns.*limit is 1000.*C\(person\):zip has 5831"),
        ("poly(t, 1000000)", "degree is 1000000.*limit is 100"),
        ("poly(t, degree=10**9, raw=TRUE)", "degree is 1000000000.*limit is 100"),
        ("bs(t, df=1000000)", "df is 1000000.*limit is 100"),
        ("bs(t, None, None, 1000000)", "degree is 1000000.*limit is 100"),
        ("cr(t, 1000000)", "df is 1000000.*limit is 100"),
        ("*".join(NAMES), "limit of 500"),
        (f"({'+'.join(NAMES)})**4", "limit of 500"),
        (":".join(["(a + b + c)"] * 30), "limit of 500"),
        ("+".join(f"x{k}" for k in range(3000)), "limit of 500"),
        (":".join(NAMES), "30 factors.*limit is 8"),
        ("/".join(NAMES), "30 factors.*limit is 8"),
        (f"I({'+'.join(['t'] * 3000)})", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_oversized_formula_raises(build_reader, formula, message):
    data = PANEL.assign(person=range(120), zip=[f"z{k % 50}" for k in range(120)])
    with pytest.raises(ValueError, match=message):
        build_reader(data, formula)


def test_oversized_levels_and_random_effects_raise():
    with pytest.raises(ValueError, match=r"levels=.*limit of 50"):
        cg.Outcome("ordinal", levels=range(10**12))
    with pytest.raises(ValueError, match=r"90 random effects.*limit is 64"):
        prepare_dataset(PANEL.assign(x=np.arange(120) % 90), random="C(x)")


@pytest.mark.parametrize("option", ["warmup", "thin"])
def test_oversized_run_raises(option, monkeypatch):
    monkeypatch.setattr("clustglmm_jax.inference.runner.Runner", None)  # nothing may be compiled
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=1)
    with pytest.raises(ValueError, match=f"{option}=1000000000 exceeds? the limit"):
        model.fit(PANEL, **{option: 10**9})
