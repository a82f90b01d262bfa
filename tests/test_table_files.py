"""The table reader, on text files and workbooks with the variations of real study files."""

import csv
import datetime

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_cad.cohort.tables.ages import check_ages
from bids_cad.cohort.tables.features import FeatureTables
from bids_cad.cohort.tables.reader import read_table
from bids_cad.cohort.tables.values import (
    is_date,
    looks_numeric,
    parse_number,
    parse_numbers,
    parse_unambiguous_columns,
    to_numbers,
)
from bids_cad.errors import BadDataError
from bids_cad.size_limits import MAX_COLUMN_COUNT

HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=150)
THICKNESSES = ["2.31", "2.45", "2.5", "2.62", "2.18", "2.77", "2.4", "2.53", "2.9"]
VOLUMES = ["3120", "3480", "3905", "4010", "4230", "4390", "4555", "4700", "4820"]


def write_file(directory, text, name="table.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def read_rows(path):
    return read_table(path, ["id"]).to_numpy().tolist()


def read_features(path):
    features = FeatureTables([path], None, [])
    return features.read_numbers(features.cells.columns)


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.tuples(*[st.text('ab \xe9"\t,;|', max_size=6)] * 2), min_size=1, max_size=25),
    st.sampled_from("\t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\nsecond line"]),
)
def test_csv_module_output_round_trips(tmp_path_factory, notes, delimiter, quoting, newline, suffix):
    rows = [[f"s{index}", first, second + suffix] for index, (first, second) in enumerate(notes)]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=newline)
        writer.writerows([["id", "first", "second"], *rows])
    assert read_rows(path) == [[cell.strip() for cell in row] for row in rows]


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.sampled_from(["fine", '"moved a lot', 'height 5"', '"', '"so" so', '"a""']), min_size=1),
    st.sampled_from("\t,;"),
    st.integers(1, 2),
)
def test_unpaired_quotes_drop_no_row(tmp_path_factory, notes, delimiter, note_index):
    rows = [[f"s{index}", "61", "61"] for index in range(len(notes))]
    for row, note in zip(rows, notes, strict=True):
        row[note_index] = note
    text = "\n".join(map(delimiter.join, [["id", "a", "b"], *rows]))
    assert read_rows(write_file(tmp_path_factory.getbasetemp(), text)) == rows


@HYPOTHESIS_SETTINGS
@given(
    st.sampled_from([b"", b"id,a\n", b"id;a\n", b"id\n"]),
    st.binary() | st.text('id1.,;"\t\n ').map(str.encode),
)
def test_any_bytes_give_a_table_or_an_error_that_names_the_file(tmp_path_factory, header, body):
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_bytes(header + body)
    try:
        table = read_table(path, ["id"], default_to_first=True)
    except BadDataError as error:
        assert "fuzzed.csv" in str(error)
    else:
        assert all(isinstance(cell, str) for cell in table.to_numpy().ravel())


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.tuples(st.integers(100, 3_000_000), st.integers(100, 3000)), min_size=1, max_size=6),
    st.sampled_from([".,", ",.", " ,", "'."]),
    st.integers(0, 2),
)
def test_grouped_numbers_are_parsed_correctly_or_rejected(tmp_path_factory, rows, marks, decimal_count):
    translation = str.maketrans(",.", marks)
    lines = [
        f"s{index};" + ";".join(f"{value:,.{decimal_count}f}" for value in row)
        for index, row in enumerate(rows)
    ]
    text = "\n".join(["id;a;b", *lines]).translate(translation)
    try:
        numbers = read_features(write_file(tmp_path_factory.getbasetemp(), text))
    except BadDataError as error:
        assert decimal_count == 0
        assert "decimals or thousands" in str(error)
    else:
        np.testing.assert_array_equal(numbers, rows)


def test_a_point_for_thousands_is_resolved_by_the_rest_of_the_file(tmp_path):
    text = "id;volume;other\ns1;416;{}\ns2;1.900;3\n"
    assert read_features(write_file(tmp_path, text.format("2,5")))["volume"].tolist() == [416, 1900]
    for ambiguous in (text.format("2"), text.format("2.5"), text.format("2").replace(";", "\t")):
        with pytest.raises(BadDataError, match=r"table\.csv.*'1\.900'.*decimals or thousands"):
            read_features(write_file(tmp_path, ambiguous))
    thickness = read_features(write_file(tmp_path, "id;a;b\ns1;2.345;0.5\ns2;2.100;1\n"))
    assert thickness["a"].tolist() == [2.345, 2.1]


def test_a_workbook_gives_the_cells_of_the_same_text_file(tmp_path):
    rows = [
        ["My study"],
        [],
        ["id", "age", "date", "ok"],
        [1000234567890, 61.5, datetime.date(2019, 3, 4), True],
    ]
    dictionary = [["Variable", "Meaning"], ["id", "Participant"]]
    path = write_workbook(tmp_path / "table.xlsx", Dictionary=dictionary, Data=rows, Empty=[])
    assert read_rows(path) == [["1000234567890", "61.5", "2019-03-04", "True"]]
    with pytest.raises(BadDataError, match="'Patients', 'Controls'"):
        read_rows(write_workbook(path, Patients=rows, Controls=rows))
    with pytest.raises(BadDataError, match="cannot be read as a workbook"):
        read_rows(write_file(tmp_path, "id,age\n", "text.xlsx"))


def test_a_merged_cell_applies_to_each_of_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "table.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("B2", ["id", "s1", "s2"])
        sheet.write("C2", "site")
        sheet.merge_range("C3:C4", "Oslo")
    assert read_rows(tmp_path / "table.xlsx") == [["s1", "Oslo"], ["s2", "Oslo"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_by_name(tmp_path, encoding):
    (tmp_path / "table.csv").write_text("id,site\ns1,Gen\xe8ve\n", encoding=encoding)
    with pytest.raises(BadDataError, match=r"not UTF-8.*Windows-1252.*UTF-16.*CSV UTF-8"):
        read_rows(tmp_path / "table.csv")


@pytest.mark.parametrize("second_header", ["Global ID,Age in months,Sex", ",months,"])
def test_a_second_header_is_skipped_and_logged(tmp_path, caplog, second_header):
    path = write_file(tmp_path, f"id,age,sex\n{second_header}\ns1,700,F\ns2,710,M\n")
    assert read_rows(path) == [["s1", "700", "F"], ["s2", "710", "M"]]
    assert "line 2 describes the columns" in caplog.text


def test_a_first_participant_without_numbers_is_not_a_second_header(tmp_path):
    assert len(read_rows(write_file(tmp_path, "id,age\ns0,unknown\ns1,70\ns2,71\n"))) == 3


def test_summary_rows_are_skipped_and_logged(tmp_path, caplog):
    path = write_file(tmp_path, "id,age\n,-\ns1,70\ns2,72\nMean,71\nSD,1.4\n")
    assert read_rows(path) == [["s1", "70"], ["s2", "72"]]
    assert "line 5: 'Mean' is a summary" in caplog.text
    assert len(read_rows(write_file(tmp_path, "id,age\nAnna,70\nMax,72\n"))) == 2


def test_a_workbooks_text_cells_may_have_thousands_points_and_its_numbers_never(tmp_path):
    path = write_workbook(tmp_path / "text.xlsx", Data=[["id", "a", "b"], ["s1", "1.008", "2,5"]])
    assert read_features(path).to_numpy().tolist() == [[1008, 2.5]]
    path = write_workbook(tmp_path / "numbers.xlsx", Data=[["id", "a"], ["s1", 1.008], ["s2", 500]])
    assert read_features(path)["a"].tolist() == [1.008, 500]


def test_rows_that_were_sorted_above_the_header_are_refused(tmp_path):
    with pytest.raises(BadDataError, match=r"line 1.*above the header"):
        read_rows(write_file(tmp_path, "101,70\nid,age\ns1,71\n"))


def test_a_wide_table_is_read_up_to_the_limit(tmp_path):
    expected = np.random.default_rng(0).normal(size=(3, 15_000)).round(8)
    pd.DataFrame(expected, ["s1", "s2", "s3"]).add_prefix("e").to_csv(tmp_path / "wide.csv", index_label="id")
    np.testing.assert_array_equal(read_features(tmp_path / "wide.csv"), expected)
    with pytest.raises(BadDataError, match="200,001 columns, and the limit is 200,000"):
        read_rows(write_file(tmp_path, "id" + ",a" * MAX_COLUMN_COUNT))


@pytest.mark.parametrize("texts", [THICKNESSES, VOLUMES])
@pytest.mark.parametrize("code", ["9999", "-99", "-1", "-999", "8888"])
def test_a_missing_value_code_is_refused(texts, code):
    with pytest.raises(BadDataError, match=f"'{code}'.*code for a missing value"):
        to_numbers(pd.Series([*texts, code]))


@pytest.mark.parametrize(
    "texts",
    [
        ["640", "720", "999", "810", "1100", "905", "760", "888", "690", "1020", "845"],
        ["-1", "0.3", "1.2", "-0.4", "2.2", "0.1", "-1.7", "0.8", "0.9"],
        ["-1", "1", "0.5", "0.6", "0.7", "0.8", "0.9", "0.95", "0.85"],
        ["-1", "0", "1", "1", "0"],
        ["-99", "-60", "20", "100"],
    ],
)
def test_a_measurement_that_equals_a_code_is_read(texts):
    assert to_numbers(pd.Series(texts)).tolist() == list(map(float, texts))


def test_an_outlier_of_999_among_many_columns_of_counts_is_read(tmp_path):
    counts = np.random.default_rng(0).lognormal(5, 1.2, (12, 2000)).round()
    counts[:, 0] = [999, *range(20, 31)]
    pd.DataFrame(counts).add_prefix("c").to_csv(tmp_path / "counts.csv", index_label="id")
    np.testing.assert_array_equal(read_features(tmp_path / "counts.csv"), counts)


@pytest.mark.parametrize("text", ["2019-03", "03/2019", "2019-03-14", "14.03.2019", "3/14/19", "14-Mar-2019"])
def test_a_date_is_not_a_number(text):
    assert is_date(text)
    assert parse_number(text) is None
    assert not looks_numeric(pd.Series([text]))


def build_ages(*ranges):
    ages = pd.Series(
        np.concatenate([np.linspace(min_age, max_age, 30) for min_age, max_age in ranges]), name="age"
    )
    return ages, pd.Series(np.repeat(list("ABC")[: len(ranges)], 30))


@pytest.mark.parametrize(
    "ranges",
    [[(6, 12), (70, 99)], [(0.1, 2), (85, 108)], [(107, 132), (108, 131)], [(96, 144), (700, 1000)]],
)
def test_ages_in_one_unit_pass(ranges):
    ages, sites = build_ages(*ranges)
    assert check_ages(ages, sites) is None
    assert check_ages(ages, None) is None


@pytest.mark.parametrize("ranges", [[(60, 80), (720, 960), (700, 900)], [(8, 12), (96, 144)]])
def test_a_site_with_ages_in_months_is_refused(ranges):
    with pytest.raises(BadDataError, match=r"site 'B'.*months"):
        check_ages(*build_ages(*ranges))


@pytest.mark.parametrize("age", [888, 150, 720, -1])
def test_an_impossible_age_is_refused(age):
    ages, sites = build_ages((55, 90))
    ages[3] = age
    with pytest.raises(BadDataError, match=f"has {age},"):
        check_ages(ages, sites)


@given(
    st.lists(
        st.sampled_from(["0.5", "1.040", "967", "2.25", "999", "-1", "inf", "+nan", "1e5", "3", np.nan]),
        min_size=1,
        max_size=12,
    )
)
@HYPOTHESIS_SETTINGS
def test_a_column_that_is_parsed_in_bulk_passes_every_check(cells):
    texts = np.array(cells, object)
    numbers, is_parsed = parse_unambiguous_columns(np.c_[texts, np.full(len(texts), "0.25", object)])
    assert is_parsed[1]
    if is_parsed[0]:
        np.testing.assert_array_equal(
            numbers[:, 0], parse_numbers(texts, "thickness", pd.RangeIndex(len(texts)))
        )
