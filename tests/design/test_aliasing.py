"""Designs that the data cannot identify: aliased columns, splines and random intercepts."""

import json

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from clustglmm_jax.design.formulas.aliasing import build_estimable_matrix
from clustglmm_jax.design.formulas.terms import Terms, learn_terms
from tests.support.designs import PANEL, READER_BUILDERS, prepare_dataset

pytestmark = [
    pytest.mark.quick,
    pytest.mark.filterwarnings("ignore:The design of 'y' is rank deficient"),
]

CELL_INDICES = PANEL["id"] % 5
DATA = PANEL.assign(
    arm=CELL_INDICES.map(dict(enumerate("aabbc"))),
    sex=CELL_INDICES.map(dict(enumerate("fmfmf"))),  # no male in arm c
    ward=CELL_INDICES.map(dict(enumerate("vwxyz"))),  # nested in arm
    treated=(CELL_INDICES == 4) * 1,
    male=(CELL_INDICES % 2),
    dose=CELL_INDICES.map(dict(enumerate([0, 0, 1, 2, 3]))),  # always 0 in arm a
    year=PANEL["t"] + 2020,
)


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("formula", "dropped", "inestimable"),
    [
        ("arm * sex", ["arm[T.c]:sex[T.m]"], {"arm": "c", "sex": "m"}),
        ("0 + arm:sex", ["arm[c]:sex[m]"], {"arm": "c", "sex": "m"}),
        ("C(arm, Sum) * sex", ["C(arm, Sum)[S.b]:sex[T.m]"], {"arm": "c", "sex": "m"}),
        ("C(ward, Sum) + sex", ["sex[T.m]"], {"ward": "v", "sex": "m"}),
        ("arm + ward", ["ward[T.y]", "ward[T.z]"], {"arm": "a", "ward": "x"}),
        ("treated * male", ["treated:male"], {"treated": 1, "male": 1}),
        ("arm * dose", ["arm[T.b]:dose", "arm[T.c]:dose"], {"arm": "a", "dose": 1}),
        ("year:arm:sex", ["year:arm[c]:sex[m]"], {"arm": "c", "sex": "m"}),
        ("C(sex, levels=['x', 'f', 'm'])", ["C(sex, levels=['x', 'f', 'm'])[T.m]"], {"sex": "x"}),
    ],
)
def test_aliased_columns_are_dropped_and_reported(build_reader, formula, dropped, inestimable):
    with pytest.warns(UserWarning, match=f"Dropped {len(dropped)} aliased") as warning_records:
        names, build_columns = build_reader(DATA, formula)
    assert all(repr(name) in str(warning_records[0].message) for name in dropped)
    full_terms = learn_terms(formula, DATA)
    assert names == tuple(name for name in full_terms.names if name not in dropped)
    assert len(names) == np.linalg.matrix_rank(full_terms.build_matrix(DATA))

    new_data = DATA.assign(year=2035)
    expected = pd.DataFrame(full_terms.build_matrix(new_data), columns=full_terms.names)[
        list(names)
    ]
    np.testing.assert_array_equal(build_columns(new_data), expected)
    with pytest.raises(ValueError, match=r"1 row \(index 3\).*fitted data lack") as error:
        build_columns(pd.concat([DATA[:3], DATA[3:4].assign(**inestimable)]))
    assert all(f"{name}={value!r}" in str(error.value) for name, value in inestimable.items())


@pytest.mark.parametrize("family", ["gaussian", "ordinal", "categorical"])
def test_aliasing_across_parts_is_restored_from_json(family):
    data = DATA.assign(y=DATA["t"] % 3)
    dataset = prepare_dataset(data, family, cluster="arm", fixed="ward + t", random="0 + arm:sex")
    (regression,) = dataset.design.regressions
    assert regression.fixed.names == ("ward[T.w]", "ward[T.x]", "t")
    assert len(regression.random.names) == 5
    serialized = json.dumps(
        [regression.cluster.to_dict(), regression.fixed.to_dict()], allow_nan=False
    )
    restored = [Terms.from_dict(terms) for terms in json.loads(serialized)]
    np.testing.assert_array_equal(
        build_estimable_matrix(restored, data), regression.build_columns(data)
    )
    with pytest.raises(ValueError, match="arm='c', ward='v'"):
        build_estimable_matrix(restored, data[:1].assign(arm="c"))
    with pytest.raises(ValueError, match="arm='c', sex='m'"):
        regression.build_predictors(data[:1].assign(arm="c", ward="z", sex="m"))


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("arm * sex + I(0 * t + 3)", "is constant"),
        ("arm * sex + t + year", "'Intercept', 't', 'year' are collinear"),
        ("sex + sex:t + sex:year", "'Intercept', 't', 'year' are collinear"),
        ("treated + arm", r"'treated', 'arm\[T.c\]' are collinear"),
        ("arm + treated", r"'arm\[T.c\]', 'treated' are collinear"),
        ("t + I(t**2) + t:I(t + 1)", "collinear"),
    ],
)
def test_constant_or_collinear_numeric_column_raises(build_reader, formula, message):
    with pytest.raises(ValueError, match=message):
        build_reader(DATA, formula)


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("template", "size", "limit"),
    [("bs(t, df={})", 5, 4), ("cr(t, df={})", 6, 5), ("poly(t, {})", 5, 4)],
)
def test_basis_larger_than_the_distinct_values_names_the_largest_size(
    build_reader, template, size, limit
):
    with pytest.raises(ValueError, match=rf"(5 distinct values|which is 5).*Lower .* to {limit}"):
        build_reader(DATA, template.format(size))
    assert len(build_reader(DATA, template.format(limit))[0]) == 5


CONSTANT_WITHIN_SUBJECT = PANEL.assign(y=np.sin(PANEL["id"]))


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CONSTANT_WITHIN_SUBJECT, "constant within every subject"),
        (
            CONSTANT_WITHIN_SUBJECT.assign(y=CONSTANT_WITHIN_SUBJECT["y"] + 1e-15 * PANEL["t"]),
            "constant within every subject",
        ),
        (
            CONSTANT_WITHIN_SUBJECT[(PANEL["t"] < 2) | (PANEL["id"] == 0)][4:],
            "constant within every subject",
        ),
        (PANEL.assign(id=range(120)), "one row for every subject"),
        (PANEL.assign(y=PANEL["y"].where(PANEL["t"] == CELL_INDICES)), "one row for every subject"),
    ],
)
def test_one_value_for_each_subject_raises(build_reader, data, message):
    with pytest.raises(ValueError, match=f"'y'.*{message}.*σ and the random intercept.*random='0'"):
        build_reader(data)


def test_one_value_for_each_subject_needs_a_model_without_a_random_intercept():
    data = DATA.assign(id=range(120))
    with pytest.raises(ValueError, match="one row for every subject"):
        cg.Model({"y": cg.Outcome("gaussian")}, subject="id").prepare_dataset(data)
    with pytest.raises(ValueError, match="one row for every subject"):
        prepare_dataset(data, random="0 + sex")
    with pytest.raises(ValueError, match=r"one row for every subject.*logistic"):
        prepare_dataset(data.assign(y=data["male"]), "bernoulli")
    assert prepare_dataset(data, random="0").layout.subject_count == 120
    assert prepare_dataset(data, random="0 + t").design.effect_names == ["y:t"]
    assert prepare_dataset(data.assign(y=data["t"]), "poisson").design.effect_names == [
        "y:Intercept"
    ]


def test_one_varying_subject_identifies_sigma():
    data = CONSTANT_WITHIN_SUBJECT.assign(y=CONSTANT_WITHIN_SUBJECT["y"] + (PANEL.index == 0))
    assert prepare_dataset(data).design.regressions[0].resolution > 0
