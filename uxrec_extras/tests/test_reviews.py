"""Tests of the review-file reader."""

import csv
import gzip
import io
import itertools
import json
import pickle
import random
import zipfile
from collections import Counter

import numpy as np
from pytest import raises

import data
import train
import uxrec
from data import InputError
from test_uxrec import call_main, get_test_data, parametrize
from uxrec_extras import features
from uxrec_extras.reviews import ratings, tables
from uxrec_extras.tests.helpers import make_run

HEADER = ["user", "item", "rating", "text"]
ROWS = [
    [f"00{user}", f"{item}.0", 1.5 + item, f'We came; late, "again".\nThe {feature} was great! Bye']
    for user in range(4)
    for item, feature in enumerate(["pool", "café", "bed"])
]


def make_csv(rows=ROWS, header=HEADER, **options):
    csv.writer(text := io.StringIO(), **options).writerows([header, *rows])
    return text.getvalue()


def make_json_lines(header):
    return "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in ROWS)


def read_records(tmp_path, text, name="r.csv", **options):
    raw = text.encode(options.get("encoding", "utf-8")) if isinstance(text, str) else text
    (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith("gz") else raw)
    return data.load(str(tmp_path / name), options=data.ReadOptions(**options)).records


def make_zip(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def replace_column(column, *values):
    """Return the CSV of ROWS, with `column` cycling through `values`."""
    cycle = zip(ROWS, itertools.cycle(values), strict=False)
    return make_csv([[*row[:column], value, *row[column + 1 :]] for row, value in cycle])


def make_split_csv(*parts, rows=ROWS):
    cycle = zip(rows, itertools.cycle(parts), strict=False)
    return make_csv([[*row, part] for row, part in cycle], [*HEADER, "Split"])


FILE_VARIANTS = {
    "plain.csv": make_csv(),
    "bom.CSV": "\ufeff" + make_csv(header=["User ID", " Item ", "RATING", "Review Text"]),
    "tabs.tsv.gz": make_csv(delimiter="\t"),
    "german.csv": make_csv(
        [[user, item, str(r).replace(".", ","), t] for user, item, r, t in ROWS], delimiter=";"
    ),
    "title.csv": "Reviews, by user\n\n" + make_csv([[], *ROWS[:3], [""] * 4, *ROWS[3:]]),
    "amazon2014.json.gz": make_json_lines(["reviewerID", "asin", "overall", "reviewText"]),
    "amazon2023.jsonl": make_json_lines(["user_id", "parent_asin", "rating", "text"]).replace(
        "{", '{"asin": 1, '
    ),
    "yelp.json": make_json_lines(["user_id", "business_id", "stars", "text"]) + "\n\n",
    "text_first.csv": make_csv([row[::-1] for row in ROWS], HEADER[::-1]),
    "recbole.inter": make_csv(
        header=["user_id:token", "item_id:token", "rating:float", "review:token_seq"],
        delimiter="\t",
    ),
    "several_candidates.csv": make_csv(
        [["w", *row] for row in ROWS],
        ["author_id", "username", "book_id", "review_rating", "text"],
    ),
    "kaggle.zip": make_zip(
        {"README.md": "About", "Reviews.csv": make_csv(), "__MACOSX/._Reviews.csv": ""}
    ),
    "list.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
}


@parametrize("name", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_records(tmp_path, name):
    records = read_records(tmp_path, FILE_VARIANTS[name], name)
    assert [list(record[:3]) for record in records] == [row[:3] for row in ROWS]
    assert records[1][3:6] == ("café", "great", "the café was great")


@parametrize("seed", range(10))
def test_ids_round_trip_with_any_delimiter_and_column_order(tmp_path, seed):
    rng = random.Random(seed)
    ids = {row[0]: "x" + "".join(rng.choices(',;\t|"\n é0', k=5)) + row[0] for row in ROWS}
    order, rows = rng.sample(range(4), 4), [[ids[user], *rest] for user, *rest in ROWS]
    header, *shuffled = ([row[index] for index in order] for row in [HEADER, *rows])
    records = read_records(tmp_path, make_csv(shuffled, header, delimiter=rng.choice(",;\t|")))
    assert [list(record[:3]) for record in records] == [row[:3] for row in rows]


def test_quotes_in_an_unquoted_tsv_are_literal(tmp_path):
    texts = ['"great" is the word for the bed', '"the bed was great', 'a great bed of 80"']
    lines = [
        HEADER,
        *([user, item, str(r), texts[index % 3]] for index, (user, item, r, _) in enumerate(ROWS)),
    ]
    records = read_records(tmp_path, "\n".join(map("\t".join, lines)), "r.tsv")
    assert [record.sentence for record in records] == texts * 4


def test_a_given_feature_picks_the_sentence_that_has_it_as_a_word():
    actual = features.pick_sentence("We barely slept\nA fine bar", set(), set(), "bar")
    assert actual == ("bar", "", "a fine bar")


def test_columns_and_an_encoding_can_be_named(tmp_path):
    text = make_csv([[*row, "Late"] for row in ROWS], ["who", "item", "rating", "text", "topic"])
    records = read_records(tmp_path, text, columns="user=Who,feature=topic", encoding="utf-16")
    assert (records[0].feature, records[0].sentence) == ("late", 'we came; late, "again"')


@parametrize(
    "name, text, cause",
    [
        ("r.csv", make_csv([ROWS[0], ["a", "b", "B+", "x"]]), "line 4.*'B\\+' is not a number"),
        ("r.csv", make_csv([["a", "b", "3/5", "x"]]), "line 2.*'3/5'"),
        ("r.csv", make_csv([["a", "b", "1,234", "x"]]), "ambiguous"),
        ("r.csv", 'user,item,rating,text\na,b,1,"Open\na,d,2,a TV of 40"', "line 2.*whole rows"),
        ("r.csv", 'user,item,rating,text\n1,2,1,"Open\n1,2,2,a TV of 40"', "line 2.*whole rows"),
        ("r.csv", 'user,item,text,rating\na,b,"Open,1\nc,b,big, 40",2', "line 2.*whole rows"),
        ("r.csv", make_csv() + 'a,b,1,"said \\"wow\\" twice"', r'line 26.*\\"'),
        ("r.csv", replace_column(1, "9.78044E+12"), "line 2.*rounded"),
        ("r.csv", replace_column(0, "7", "7.0"), "line 4.*'7.0'.*'7'"),
        ("r.csv", replace_column(2, 0, 3, 5), "--zero unrated.*--zero rating"),
        ("r.csv", replace_column(3, "La piscina no funciona, a veces hay ruido"), "not English"),
        (
            "r.csv",
            make_csv([[*r[:3], "房间很干净", "房间"] for r in ROWS], [*HEADER, "feature"]),
            "spaces",
        ),
        (
            "r.csv",
            make_csv([[*r, index] for index, r in enumerate(ROWS)], [*HEADER, "stars"]),
            "average.*stars",
        ),
        (
            "r.csv",
            make_csv(
                [[*r[:2], r[2] + index // 9 / 100, r[3], index] for index, r in enumerate(ROWS)],
                [*HEADER, "stars"],
            ),
            "average.*stars",
        ),
        ("r.csv", replace_column(1, ""), "item column 'item' is empty"),
        ("r.json", make_json_lines(HEADER).replace('"000"', '{"id": 0}'), "line 1.*'user'.*nested"),
        ("r.csv", make_split_csv("train", "holdout"), "line 4.*'Split' has 'holdout'"),
        ("r.csv", make_split_csv("train", "test"), "no usable validation row"),
        ("r.csv", make_csv(ROWS[1:], ROWS[0][:3] + ["Fine"]), "no header"),
        ("r.csv", make_csv(ROWS[:5]), "4 usable.*at least 10"),
        ("r.zip", make_zip({"a.csv": "", "b.csv": ""}), "2 tables"),
        ("r.csv", make_csv() + "a,b,1,one, two", "5 fields under a header of 4"),
        ("r.csv", make_csv() + 'a,b,1,"never closed\nc,d,1,x', "quotes"),
        ("r.csv", make_csv(header=["who", *HEADER[1:]]), "--columns user=NAME"),
        ("r.csv", make_csv().encode("latin-1"), "line 5 .*--encoding cp1252"),
        (
            "r.csv",
            make_csv([[index, *row[1:]] for index, row in enumerate(ROWS)]),
            "sparse.* would keep 12 reviews by 12 users of 3 items, too few",
        ),
        ("r.csv", "", "empty"),
        ("r.json", make_json_lines(HEADER)[:-5], "line 12"),
        ("r.json", "[1]", "record 1"),
        ("r.zip", "not one", "zip"),
        ("r.pickle", pickle.dumps([{"user": 1, "item": 2, "rating": 3, 4: 5}]), "column for text"),
        ("r.pickle", pickle.dumps([{"template": 1}]), "record 0: it has no key 'user'"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_gets_a_message_with_its_name_and_the_cause(tmp_path, name, text, cause):
    with raises(InputError, match=f"{name}.*{cause}"):
        read_records(tmp_path, text, name)


def test_decompressed_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_BYTES", 1000)
    with raises(ValueError, match="limit"):
        read_records(tmp_path, make_csv() + "\n" * 1000, "r.csv.gz")


@parametrize("zero, expected_count", [("rating", 12), ("unrated", 11)])
def test_zero_option_decides_whether_0_is_a_rating(tmp_path, zero, expected_count):
    assert (
        len(read_records(tmp_path, replace_column(2, 0, *[5, 3] * 6), zero=zero)) == expected_count
    )


@parametrize(
    "values, expected",
    [
        ([1, 2, 3, 4, 5] * 4 + [99, 999], {99, 999}),
        ([1, 2, 3, 4, 5] * 4 + [-1, 10], {-1, 10}),
        ([*range(-10, 11), 99], {99}),
        ([*range(101), 999], {999}),
        ([5] * 50 + [1], set()),
        ([1] * 50 + [5], set()),
        ([1, 0] * 50 + [-1], set()),
        ([1, 2, 3, 4, 5] * 20 + [7, 10], set()),
        ([0, 50, 100] * 5, set()),
        ([*range(0, 500, 10), 9000], set()),
    ],
)
def test_only_rare_values_far_outside_a_scale_are_sentinels(values, expected):
    assert ratings.find_sentinels(values) == expected


def test_a_review_with_a_sentinel_rating_is_dropped_and_logged(tmp_path, capsys):
    records = read_records(
        tmp_path, make_csv([["000", "x", 77, "A great bed"], *ROWS]), min_reviews=1
    )
    assert len(records) == 12 and "line 2: the rating 77" in capsys.readouterr().err


def test_a_review_rating_takes_precedence_over_an_item_average(tmp_path):
    rows = [[*row, index % 5 + 1] for index, row in enumerate(ROWS)] + [["a", "b", 1, "", 999]]
    assert read_records(tmp_path, make_csv(rows, [*HEADER, "review_rating"]))[4].rating == 5


@parametrize("name", ["rating", "review_score", "User Rating"])
def test_an_item_average_is_refused_under_any_name(tmp_path, name):
    rows = [[*row, index % 5 + 1] for index, row in enumerate(ROWS)]
    text = make_csv(rows, ["user", "item", name, "text", "stars"])
    with raises(InputError, match=f"'{name}' hardly varies"):
        read_records(tmp_path, text)
    assert read_records(tmp_path, text, columns="rating=stars")[4].rating == 5


def test_the_log_says_what_min_reviews_1_would_keep_if_most_rows_are_dropped(tmp_path, capsys):
    singles = [[f"new{index}", "0.0", 3, "A great bed"] for index in range(13)]
    read_records(tmp_path, make_csv(ROWS + singles[:12]))
    assert "--min-reviews" not in capsys.readouterr().err
    read_records(tmp_path, make_csv(ROWS + singles))
    assert "1 would keep 25 reviews by 17 users of 3 items\n" in capsys.readouterr().err


def test_a_sparse_split_says_what_min_reviews_1_would_keep(tmp_path):
    singles = [[f"new{index}", "0.0", 3, "A great bed"] for index in range(9)]
    read_records(tmp_path, make_csv(ROWS + singles))
    dataset = data.load(str(tmp_path / "r.csv"))
    dataset.users = np.arange(12)  # every record is its user's only one, so none can be held out
    with raises(InputError, match="sparse to split.* would keep 21 reviews by 13 users"):
        dataset.split(1)


def test_true_and_false_are_ratings_of_1_and_0(tmp_path):
    assert [r.rating for r in read_records(tmp_path, replace_column(2, True, "FALSE"))[:2]] == [
        1,
        0,
    ]


@parametrize("length", [100_001, 300_000])
@parametrize("fragment", ["word ", 'a, "line"\n'])
def test_an_oversized_review_drops_only_its_row(tmp_path, capsys, length, fragment):
    long = ["a", "b", 1, fragment * (length // len(fragment) + 1)]
    assert len(read_records(tmp_path, make_csv([*ROWS[:5], long, *ROWS[5:]]))) == 12
    assert "dropped: over 100000 characters 1;" in capsys.readouterr().err


@parametrize(
    "text, expected",
    [
        (
            "Good until 9 a.m. but not after. Mr. Lee agreed",
            "Good until 9 a.m. but not after.|Mr. Lee agreed",
        ),
        (
            "We left at 9 p.m. The bar was 4.5 stars!Really",
            "We left at 9 p.m.|The bar was 4.5 stars!|Really",
        ),
        ("[[VIDEOID:0f]] A <b>fine</b> bar<br /><BR>Yes&amp;quot;", 'A fine bar|Yes"'),
        ("[b]A[/b] **fine** [bar](http://x.example/a.b) https://x.example/c.d", "A fine bar […]"),
        (
            "Good... not. By L. Cohen? Ask jo.Roe@x.example.",
            "Good... not.|By L. Cohen?|Ask jo.Roe@x.example.",
        ),
        ("[quote=a;1]It is. Good.[/quote]no. A <s>fine</s> bar\n> Yes", "no.|A […] bar"),
        ("☐ Good. Fun.\n☑ Bad", "☐ Good. Fun.|☑ Bad"),
        ("A \x1b[31mred\x1b[0m 😀 <3 and 2 < 3 > 1", "A red 😀 <3 and 2 < 3 > 1"),
    ],
)
def test_split_sentences_strips_markup_and_skips_abbreviations(text, expected):
    assert features.split_sentences(text) == expected.split("|")


def test_dropped_rows_are_counted_and_keep_their_pairs(tmp_path, capsys):
    good = ROWS[0][3]
    bad = [ROWS[0], ["a", "b", 1, " "], ["a", "d", "", good], ["NA", "b", 1, good]]
    bad += [["a", "c", 2, "hm"], ["a", "e", 1, "la piscina no funciona y hay mucho ruido"]]
    chain = [["new", "0.0", 3, good], ["new", "rare", 4, "The bed!"]]  # no item, so no user
    assert len(read_records(tmp_path, make_csv(ROWS + bad + chain))) == 12
    assert (
        "read 20 rows, kept 12; dropped: repeated pair 1, no text 1, no rating 1, no user or "
        "item 1, no sentence with a feature 2, too few reviews 2"
    ) in capsys.readouterr().err
    dropped = data.load(str(tmp_path / "r.csv")).dropped
    assert [(d.item, d.rating) for d in dropped] == [
        ("b", 1), ("d", None), ("c", 2), ("e", 1), ("0.0", 3), ("rare", 4)
    ]  # fmt: skip


def test_reviews_are_deduplicated_across_variants_but_short_phrases_are_not(tmp_path, capsys):
    variants = [["000", size, 5, "The collar of this shirt is really great"] for size in "SML"]
    variants += [["001", size, 4, "Great collar"] for size in "SML"]
    unrelated = [[user, item, 5, "Great bed"] for user in ("002", "003") for item in "xy"]
    records = read_records(tmp_path, make_csv(ROWS + variants + unrelated))
    assert [r.item for r in records[12:]] == [*"LLxyxy"]
    assert "copy of another review 4" in capsys.readouterr().err
    assert {d.rating for d in data.load(str(tmp_path / "r.csv")).dropped} == {None}


def test_boilerplate_keeps_its_ratings_and_merges_no_items(tmp_path):
    notes = {"a": "The bed was great, and I was given this stay for free", "b": "Great bed"}
    extra = [
        [user, f"{item}.0", 2 + item, text] for user, text in notes.items() for item in range(3)
    ]
    extra.append(["c", "0.0", 3, notes["a"]])  # another author changes nothing for the first
    assert len(read_records(tmp_path, make_csv(ROWS + extra), min_reviews=1)) == 12 + 1 + 3 + 1
    dropped = data.load(str(tmp_path / "r.csv"), options=data.ReadOptions(min_reviews=1)).dropped
    assert dropped == [("a", "1.0", 3), ("a", "2.0", 4)]


def test_forms_with_different_checkboxes_are_not_duplicates(tmp_path):
    forms = [
        "\n".join(f"{'☐☑'[index == key]} The bed is great" for index in range(12))
        for key in range(12)
    ]
    assert len(read_records(tmp_path, replace_column(3, *forms))) == 12


def test_terse_english_is_kept(tmp_path):
    terse = [
        f"Spotless lobby, attentive staff, a gorgeous view, bed {index}." for index in range(12)
    ]
    assert len(read_records(tmp_path, replace_column(3, *terse))) == 12


@parametrize("seed", range(30))
def test_csv_writer_output_round_trips(tmp_path, seed):
    rng, delimiter = random.Random(seed), ",;\t|"[seed % 4]
    fragments = [*[delimiter] * 4, "\n", "\n", "\r\n", '"', " ", "1", "2", "4.5", "$3", "fun", "\\"]
    lists = ["".join(rng.choices(fragments, k=rng.randrange(30))) for _ in ROWS]
    lists[:2] = (
        f"\n{delimiter.join('1123')}",
        f"\n{delimiter.join(['small', 'big', '5', 'per night'])}",
    )
    lists[2] = f"\n{delimiter.join('2145')} players"
    rows = [
        [index // 3, index % 3, 3, f"The bed was great.{extra}"]
        for index, extra in enumerate(lists)
    ]
    (tmp_path / "r.csv").write_text(make_csv(rows, delimiter=delimiter), newline="")
    actual = tables.Table(tmp_path / "r.csv", HEADER, "", "utf-8")
    assert [list(row.cells) for row in actual] == [list(map(str, row)) for row in rows]


@parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, zipfile.ZIP_ZSTANDARD])
def test_a_corrupt_zip_of_any_compression_is_reported(tmp_path, compression):
    archive = make_zip({"r.csv": make_csv()}, compression)
    with raises(InputError, match="r.zip is truncated or corrupt"):
        read_records(tmp_path, archive[:45] + b"\xff" * 20 + archive[65:], "r.zip")


def test_an_outlier_rating_of_a_dropped_row_is_logged_and_ignored(tmp_path, capsys):
    read_records(tmp_path, make_csv([*ROWS, ["a", "0.0", 99, ""], ["b", "0.0", 1, ""]]))
    assert "far outside 1.5 to 3.5: 99" in capsys.readouterr().err
    dataset = data.load(str(tmp_path / "r.csv"))
    assert [row.rating for row in dataset.dropped] == [None, 1]
    catalog = train.make_catalog(dataset, np.arange(12))
    assert (catalog.lowest, catalog.highest) == (1.5, 3.5)


def test_an_outlier_does_not_disambiguate_zero_and_an_empty_row_overwrites_no_rating(tmp_path):
    rows = [[user, item, 2 * r - 2, text] for user, item, r, text in ROWS]
    user_ratings = ("a", 99), ("b", 0), ("c", 2), ("c", "")
    read_records(tmp_path, make_csv([*rows, *([user, "0.0", r, ""] for user, r in user_ratings)]))
    assert [row.rating for row in data.load(str(tmp_path / "r.csv")).dropped] == [None, None, 2]


def test_a_split_column_is_used_and_held_out_ratings_are_masked(tmp_path, capsys):
    rows = [*ROWS, ["new", "0.0", 3, "The bed was great"], ["x", "0.0", 2, ""], ["y", "0.0", 2, ""]]
    read_records(
        tmp_path,
        make_split_csv(
            *["Train"] * 8, "DEV", "val", "test", "Test", "test", "test", "train", rows=rows
        ),
    )
    assert "train 8, validation 2, test 2; 4 held-out rows have" in capsys.readouterr().err
    raw = data.load(str(tmp_path / "r.csv"))
    data.write_dataset(raw, tmp_path / "set")
    for dataset in raw, data.load(str(tmp_path / "set")):
        assert [rows.tolist() for rows in dataset.split(1).values()] == [
            [*range(8)],
            [8, 9],
            [10, 11],
        ]
        assert [row.rating for row in dataset.dropped] == [None, None, 2]
    with raises(InputError, match="own split column"):
        raw.split(2)


def test_a_shared_anonymous_id_and_mojibake_are_logged(tmp_path, capsys):
    read_records(tmp_path, make_csv([*ROWS, *[["Guest", "0.0", 3, "The bed didnâ€™t creak"]] * 5]))
    output = capsys.readouterr().err
    assert "4 repeated pairs are by the user 'Guest'" in output and "1 reviews" in output
    assert "didnâ€™t" in output


def test_sentires_rows_keep_their_own_labels(tmp_path):
    rows = [dict(zip(HEADER, row, strict=True), sentence=[("a", "b", "c", -1)]) for row in ROWS]
    del rows[0]["sentence"]
    records = read_records(tmp_path, pickle.dumps(rows), "reviews.pickle")
    assert len(records) == 11 and records[0][3:8] == ("a", "b", "c", -1, "a")


GIVEN = ("bar", "open", "at 9 p . m . the bar was open. really")


@parametrize(
    "name, fields, columns",
    [
        ("r.pickle", {"text": GIVEN[2], "feature": "bar", "adj": "open"}, ""),
        ("r.csv", {"sentence": GIVEN[2].title(), "feature": "Bar", "opinion": "open"}, ""),
        ("r.csv", {"text": "A bar", "sentence": GIVEN[2], "feature": "bar", "adj": "open"}, ""),
        ("r.csv", {"template": (*GIVEN, 1)}, ""),
        ("r.csv", {"labels": (*GIVEN, 1, "extra")}, "text=labels"),
        ("r.csv", {"text": "A bar", "sentence": [(*GIVEN, 1), ("a", "b", "c", 1)]}, ""),
        ("r.json", {"template": (*GIVEN, 1)}, ""),
    ],
)
def test_a_row_keeps_its_own_feature_and_sentence(tmp_path, name, fields, columns):
    rows = [dict(zip(HEADER[:3], row, strict=False)) | fields for row in ROWS]
    for index, row in enumerate(rows):  # one user's identical texts would be duplicates
        row["user"] = f"user{index}"
    text = make_csv([row.values() for row in rows], rows[0])
    text = {"r.pickle": pickle.dumps(rows), "r.json": json.dumps(rows)}.get(name, text)
    records = read_records(tmp_path, text, name, columns=columns, min_reviews=1)
    assert [record[3:6] for record in records] == [GIVEN] * 12


@parametrize("text", ['("Wow", I said) The bed was great', "['great bed', 'a', 'b', 'c']"])
def test_text_that_starts_like_a_tuple_is_a_review(tmp_path, text):
    assert read_records(tmp_path, replace_column(3, text))[0].sentence == text.lower()


def test_a_pickle_of_whole_reviews_is_read_like_a_csv_file(tmp_path):
    rows = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    assert read_records(tmp_path, pickle.dumps(rows), "r.pkl") == read_records(tmp_path, make_csv())


def test_mentions_count_the_whole_review_and_not_just_its_sentence(tiny_gpt2, tmp_path):
    read_records(tmp_path, make_csv([[*row[:3], row[3] + ". A bed, a bed"] for row in ROWS]))
    data.write_dataset(data.load(str(tmp_path / "r.csv")), tmp_path / "set")
    make_run(tiny_gpt2, tmp_path / "run", data=str(tmp_path / "set"), max_steps=1).fit_and_score()
    model = uxrec.load(tmp_path / "run")
    count = model.catalog.reviews[0]
    assert model.profile.mentions[0] == {"pool": count, "bed": count}


def test_a_prepared_set_equals_its_file_and_is_never_overwritten(tmp_path, monkeypatch, capsys):
    read_records(tmp_path, make_csv([*ROWS, ["a", "0.0", 2, ""]]))
    flags = tmp_path / "r.csv", "--json", "--out", tmp_path / "set"
    assert json.loads(call_main(data, monkeypatch, capsys, *flags))["records"] == 12
    raw, prepared = (data.load(str(tmp_path / name)) for name in ("r.csv", "set"))
    assert raw.records == prepared.records and raw.dropped == prepared.dropped
    assert raw.hash_split(raw.split(5)).digest() == prepared.hash_split(prepared.split(5)).digest()
    assert prepared.dropped == [("a", "0.0", 2)]
    with raises(SystemExit, match="not empty"):
        data.main()


@parametrize("name", ["hotels", "instruments", "films"])
def test_the_features_found_are_mostly_the_labelled_ones(name):
    dataset = data.load(str(get_test_data(name)))
    texts = ["\n".join(features.split_clauses(r.sentence)) for r in dataset.records]
    actual, _ = features.find_words(texts)
    words = (word for text in texts for word in features.split_words(text))
    most_common = Counter(word for word in words if word in actual).most_common(100)
    precision = len(dict(most_common).keys() & {record.feature for record in dataset.records})
    recall = np.mean([record.feature in actual for record in dataset.records])
    print(f"{name}: {precision} of 100, {recall:.3f}")
    assert precision >= 90 and recall >= 0.75


def test_real_review_files_load_or_raise_with_advice():
    raw = get_test_data("raw")
    beauty = data.load(str(raw / "amazon2018_beauty.json.gz"))
    parts = {
        key: [beauty.records[index] for index in rows] for key, rows in beauty.split(1).items()
    }
    training_reviews = {(r.user, r.review) for r in parts["train"] if len(r.review.split()) > 5}
    assert len(parts["test"]) > 30 and training_reviews.isdisjoint(
        (r.user, r.review) for r in parts["test"]
    )
    with raises(InputError, match="too sparse"):
        data.load(str(raw / "yelp_open_sample.json"))
    with raises(InputError, match="--encoding cp1252"):
        data.load(str(raw / "datafiniti_hotels.csv"))
