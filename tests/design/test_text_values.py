"""Ids, dates and missing-value markers in text columns, and the corrections that errors name."""

import datetime

import numpy as np
import pandas as pd
import pytest

import clustglmm_jax as cg
from clustglmm_jax.design.ids import match_ids, read_subjects
from tests.support.designs import (
    PANEL,
    READER_BUILDERS,
    assign_cycle,
    evaluate_correction,
    prepare_dataset,
)

pytestmark = pytest.mark.quick

TEXT_IDS = "P" + PANEL["id"].astype(str)
DATES = pd.Series(pd.to_datetime(["2020-01-08", "2020-02-19", "2020-11-03", "2021-03-30"]))


def replace_id(ids, value):
    return PANEL.assign(id=ids.astype(object).mask(PANEL.index == 7, value))


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize(
    ("ids", "variant"),
    [
        *[(TEXT_IDS, variant) for variant in ("p1", "P1 ", "\xa0P1", "\ufeffP1", "Ｐ1")],
        *[(PANEL["id"], variant) for variant in ("1", " 1", "1.0", "001")],
        (PANEL["id"].astype(float), "1"),
        (PANEL["id"].astype(str), "1.0"),
    ],
    ids=lambda value: repr(value) if isinstance(value, str) else "",
)
def test_id_in_two_spellings_raises(build_reader, ids, variant):
    with pytest.raises(ValueError, match=r"ids in 'id'.*case, spaces or type") as error:
        build_reader(replace_id(ids, variant))
    assert repr(variant) in str(error.value)
    assert repr(ids.tolist()[5]) in str(error.value)


@pytest.mark.parametrize(
    ("ids", "variant"),
    [(TEXT_IDS, "p1\xa0"), (TEXT_IDS, "\ufeffP1"), (PANEL["id"], "1.0"), (PANEL["id"], "01")],
)
def test_id_corrections_merge_or_separate_the_subjects(ids, variant):
    data = replace_id(ids, variant).astype({"id": "category"})
    with pytest.raises(ValueError, match="'id'") as error:
        prepare_dataset(data)
    for pattern, expected in [(r"example with (.*)\. Other", 24), (r"subjects with (.*)\.$", 25)]:
        corrected = data.assign(id=evaluate_correction(error, pattern, data))
        assert prepare_dataset(corrected).layout.subject_count == expected


@pytest.mark.parametrize(
    "ids", [["007", "7", "07"], ["1.1", "1.10"], ["a 1", "a1"], [1, "P1", "02"], ["NA", "ZA"]]
)
def test_distinct_ids_stay_distinct(ids):
    assert set(read_subjects(pd.DataFrame({"id": ids}), "id").ids) == set(ids)


@pytest.mark.parametrize("marker", ["nan", "?", "NA"])
def test_missing_marker_is_not_a_subject(marker):
    with pytest.raises(ValueError, match=r"'id' is .* 1 row \(index 7\).*missing value"):
        prepare_dataset(replace_id(TEXT_IDS, marker))


@pytest.mark.parametrize(
    ("known", "requested"),
    [
        (["P1", "P2"], "p2"),
        (["P1", "P2 "], "P2"),
        ([1, 2], "2"),
        (["1", "2"], 2.0),
        (["001", "002"], 2),
        (list(DATES), "2020-02-19"),
    ],
)
def test_requested_id_in_another_spelling_is_not_a_new_subject(known, requested):
    with pytest.raises(ValueError, match=f"'id' is {requested!r} here but"):
        match_ids(pd.Index(known), pd.Index([requested], name="id"))


def test_match_ids_finds_known_and_new_subjects():
    known = pd.Index(["007", "a", "A"])
    assert match_ids(known, pd.Index(["A", "7", "007"])).tolist() == [2, -1, 0]
    assert match_ids(pd.Index([1, 2]), pd.Index([2.0, 3.0])).tolist() == [1, -1]


@pytest.mark.parametrize(
    "date_format",
    [
        *("%m/%d/%y", "%Y/%m/%d", "%d-%m-%Y", "%d-%b-%y", "%d%b%Y", "%d.%m.%y", "%Y%m%d"),
        *("%B %d, %Y", "%a, %d %b %Y", "%d %B", "%b-%y", "%b %Y", "%Y-%m", "%m/%Y", "%Y-%b-%d"),
        *("%Y-%m-%dT08:00:00Z", "%m/%d/%Y 8:00 AM", "%d%b%Y:08:00:00", "%d. März %Y", "%YQ1"),
        *("%Y年%m月%d日", "%m:%d", "%m:%d:00", "%m:%d PM", "%mh%d", "%d days 00:00:00"),
    ],
)
def test_time_as_text_is_a_factor_only_inside_c(date_format):
    values = [date.strftime(date_format) for date in DATES]
    for build_reader, dtype in zip(READER_BUILDERS, [None, "category"], strict=True):
        data = assign_cycle("visit", values, dtype)
        with pytest.raises(ValueError, match=r"'visit' holds dates.*Timedelta.*C\(visit\)"):
            build_reader(data, "visit")
        assert len(build_reader(data, "C(visit)")[0]) == len(set(values))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["2020/01/08", "2020/02/01"], [7, 31]),
        (["08:00", "13:30"], [8, 13.5]),
        (["8 AM", "1:30 PM"], [8, 13.5]),
        ([datetime.time(8), datetime.time(13, 30)], [8, 13.5]),
        (["1 days 12:00:00", "48:00:00"], [1.5, 2]),
    ],
)
def test_time_correction_gives_numbers(values, expected):
    data = assign_cycle("visit", values)
    with pytest.raises(ValueError, match="'visit' holds dates") as error:
        prepare_dataset(data, cluster="visit")
    numbers = evaluate_correction(error, r"(?:days|hours): (.*=1\))", data)
    np.testing.assert_allclose(numbers[:2], expected)


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
def test_date_as_text_in_new_data_gets_the_date_error(build_reader):
    with pytest.raises(ValueError, match="'t' holds dates"):
        build_reader(PANEL)[1](pd.DataFrame({"t": ["1/8/20"]}))


@pytest.mark.parametrize(
    "levels",
    [
        ["None", "mild", "severe"],
        ["none", "unknown", "missing"],
        ["-", "+"],
        ["-", "+/-", "++"],
        ["0-9", "10-19", "20-29"],
        ["1-4", "5-9", "10-12"],
        ["2_11-20", "3_21-50", "4_51+"],
        ["2019/20", "2020/21"],
        ["2009-10", "2010-11", "2011-12"],
        ["2001-05", "2006-10"],
        ["1:10", "1:20", "1:40", "1:80"],
        ["1/2", "1/4", "3/4"],
        ["1-0-1", "1-1-1", "0-0-1"],
        ["Jan", "Feb", "May"],
        ["Q1", "Q2"],
        ["week 1", "3 months"],
        ["Na", "K", "Ca"],
    ],
    ids=str,
)
def test_labels_that_resemble_dates_or_markers_are_levels(levels):
    data = assign_cycle("x", levels)
    assert len(READER_BUILDERS[0](data, "x")[0]) == len(levels)
    (regression,) = prepare_dataset(data.assign(y=data["x"]), "categorical").design.regressions
    assert set(regression.levels) == set(levels)


MARKERS = ["?", "-", " NA", "nan", "N/A", "—", "", ".", "NULL", "#N/A", "<NA>", "#DIV/0!"]


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_missing_marker_in_outcome_raises_and_both_corrections_work(marker, dtype):
    data = assign_cycle("y", ["bus", "car", marker], dtype)
    with pytest.raises(ValueError, match=r"'y' holds .* 40 rows.*missing value") as error:
        prepare_dataset(data, "categorical")
    assert repr(marker) in str(error.value)
    masked = data.assign(y=evaluate_correction(error, r"one with (.*)\. If", data))
    assert prepare_dataset(masked, "categorical").design.regressions[0].levels == ("bus", "car")
    declared = prepare_dataset(data, "categorical", levels=["bus", "car", marker])
    assert declared.design.regressions[0].level_count == 3


@pytest.mark.parametrize("build_reader", READER_BUILDERS)
@pytest.mark.parametrize("formula", ["x", "C(x)", "I(x == 'a')"])
@pytest.mark.parametrize("dtype", [None, "category"])
def test_missing_marker_in_covariate_raises_unless_declared(build_reader, formula, dtype):
    data = assign_cycle("x", ["a", "b", "?"], dtype)
    with pytest.raises(ValueError, match=r"'x' holds '\?'.*missing value") as error:
        build_reader(data, formula)
    declaration = str(error.value).partition("or write ")[2].rstrip(".")
    assert len(build_reader(data, declaration)[0]) == 3


def test_simulation_checks_the_spelling_of_ids():
    model = cg.Model({"y": cg.Outcome("gaussian")}, subject="id", clusters=1)
    with pytest.raises(ValueError, match="'P1' and 'p1'"):
        model.simulate(replace_id(TEXT_IDS, "p1"), {})
