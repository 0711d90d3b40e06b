"""Tests of a table's limits and column selection, and of the prediction reader."""

import json

from pytest import raises

from data import InputError
from test_uxrec import parametrize
from uxrec_extras.reviews import lines, predictions, tables
from uxrec_extras.tests.test_reviews import HEADER, ROWS, make_csv, read_records

OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


@parametrize("blank_line", ["\n", "\r\n", ",,,\n", " \t\n"])
def test_blank_lines_are_limited(tmp_path, monkeypatch, blank_line):
    monkeypatch.setattr(lines, "MAX_BLANK_LINES", 100)
    assert len(read_records(tmp_path, make_csv() + blank_line * 350, "r.csv.gz")) == 12
    with raises(InputError, match="limit of 350 blank lines"):  # 100, and 10 for each of 25 lines
        read_records(tmp_path, make_csv() + blank_line * 351, "r.csv.gz")


@parametrize(
    "name, prefix, limit", [("r.csv", "[", 200), ("r.json", "{", 200), ("r.json", "[", 5000)]
)
def test_line_length_is_limited(tmp_path, monkeypatch, name, prefix, limit):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 200)
    monkeypatch.setattr(lines, "MAX_JSON_LIST_LINE_LENGTH", 5000)
    with raises(InputError, match=f"line 2: .* limit of {limit} characters"):
        read_records(tmp_path, f"\n{prefix}{'a' * 6000}", name)


@parametrize("prefix", ["[", "\n [", "[\n"])
def test_a_json_list_may_exceed_the_ordinary_line_length(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 200)
    assert len(read_records(tmp_path, prefix + json.dumps(OBJECTS)[1:], "r.json")) == 12


def test_a_json_key_is_found_in_any_record(tmp_path):
    objects = [OBJECTS[0]] * 1500 + [OBJECTS[1] | {"split": "test"}]
    (path := tmp_path / "r.jsonl").write_text("\n".join(map(json.dumps, objects)))
    assert list(tables.Table(path, ["split"], "", "utf-8"))[-1].cells == ["test"]
    with raises(InputError, match="line 1: the column 'split' has ''"):
        read_records(tmp_path, path.read_text(), path.name)


def read_pairs(tmp_path, text, columns=""):
    (path := tmp_path / "pairs").write_text(text)
    return [row.cells for row in tables.Table(path, tables.PAIR_ROLES, columns, "utf-8")]


@parametrize("header", ["product,buyer", "product buyer", "Product ID\tbuyer"])
def test_a_pairs_header_with_one_unknown_name_needs_columns(tmp_path, header):
    delimiter = header[-6]
    with raises(InputError, match="'buyer'.*--columns user=NAME"):
        read_pairs(tmp_path, f"{header}\n1{delimiter}2")
    assert read_pairs(tmp_path, f"{header}\n1{delimiter}2", "user=buyer") == [["2", "1"]]


def test_pairs_without_a_header_may_have_an_id_that_is_a_column_name(tmp_path):
    assert read_pairs(tmp_path, "a,1\ncustomer,2") == [["a", "1"], ["customer", "2"]]


def read_predictions(tmp_path, text, columns=""):
    (path := tmp_path / "p.csv").write_text(text, "cp1252")
    return predictions.read_predictions(path, columns, "cp1252")


@parametrize(
    "text, texts, ratings",
    [
        ("user,item,text,rating\nu,i,café,4.5\nu,i,café,4.5", "café", 4.5),
        ("user,item,text,rating\nu,i,,0", "", 0),
        ("user,item,text,rating\nu,i,a bed,", "a bed", None),
        ("user,item,text\nu,i,a bed", "a bed", None),
        ("user,item,rating\nu,i,3", None, 3),
    ],
)
def test_predictions_have_texts_or_ratings_or_both(tmp_path, text, texts, ratings):
    expected = [None if value is None else {("u", "i"): value} for value in (texts, ratings)]
    assert list(read_predictions(tmp_path, text)[:2]) == expected


def test_prediction_columns_override_the_standard_names(tmp_path):
    actual = read_predictions(tmp_path, "User,item,review,Output\nu,i,true,ours", "text=output")
    assert actual.texts == {("u", "i"): "ours"}
    assert actual.column_names == {"user": "User", "item": "item", "text": "Output"}


@parametrize(
    "text, columns, cause",
    [
        ("who,item,text\nu,i,a", "", "--prediction-columns user=NAME"),
        ("user,item,output\nu,i,a", "", "'output'.*--prediction-columns text=NAME"),
        ("user,item,rating\nu,i,", "", "no ratings.*--prediction-columns"),
        ("user,item,text\nu,i,a", "rating=stars", "--prediction-columns rating=NAME"),
        ("user,item,text\nu,i,a", "split=a", "--prediction-columns .* user, item, text, rating,"),
        ("user,item,text\n", "", "no rows"),
        ("user,item,text\nu,i,a\nu,i,b", "", "line 3: an earlier row"),
        ("user,item,text\nu,i," + "a " * 20_000, "", "line 2: .* words"),
    ],
    ids=range(8),
)
def test_invalid_predictions_are_reported_with_their_own_flag(tmp_path, text, columns, cause):
    with raises(InputError, match=cause) as error:
        read_predictions(tmp_path, text, columns)
    assert "--columns" not in str(error.value)
