"""With a split column, held-out text does not affect training."""

import random

import torch

import data
import train
from test_uxrec import parametrize
from uxrec_extras.tests.helpers import make_run
from uxrec_extras.tests.test_reviews import HEADER, make_csv

NOUNS = [f"{prefix}room" for prefix in "bed bath ball sun tea play class dark show mail".split()]
LONG_TEXT = "The bedroom was great" + ", and we saw the bathroom" * 6


def make_text(rng):
    """Return a text that may add a feature or an opinion, repeat another, or give no record."""
    noun, other_noun = rng.choices(NOUNS, k=2)
    ordinary = f"The {noun} was snug. A great {other_noun} on day {rng.randrange(1000)}"
    special = ["", "hm", f"very snug {noun}", LONG_TEXT, f"The {noun} was great, as I have said"]
    return rng.choice([ordinary] * 5 + special)


def make_rows(seed):
    """Return sparse rows, with repeated pairs, cold-start IDs and the parts interleaved."""
    rng = random.Random(seed)
    return [
        [rng.randrange(40), rng.randrange(25), rng.randint(1, 5), make_text(rng), part]
        for part in rng.choices(data.PARTS, weights=(2, 1, 1), k=200)
    ]


def replace_texts(rows, parts, seed):
    rng = random.Random(seed)
    extremes = ["房间很干净", "la piscina no funciona " * 300, "The bedroom " * 12_000]
    texts = rng.choices([*extremes, *(make_text(rng) for _ in range(20))], k=len(rows))
    return [
        [*row[:3], text, row[4]] if row[4] in parts else row
        for row, text in zip(rows, texts, strict=True)
    ]


def load_rows(path, rows):
    path.write_text(make_csv(rows, [*HEADER, "split"]), "utf-8", newline="")
    return data.load(str(path))


def get_training_inputs(dataset):
    rows = dataset.split(1)["train"]
    ratings, catalog = dataset.collect_ratings(rows), train.make_catalog(dataset, rows)
    catalog.reviewed = [sorted(items) for items in catalog.reviewed]
    rating_columns = [column[ratings.train].tolist() for column in ratings[:3]]
    return [dataset.records[row] for row in rows], rating_columns, catalog


@parametrize("seed", range(8))
def test_held_out_text_changes_no_training_input(tmp_path, seed):
    rows = make_rows(seed)
    original = load_rows(tmp_path / "a.csv", rows)
    changed = load_rows(tmp_path / "b.csv", replace_texts(rows, ("validation", "test"), seed))
    assert len(changed.records) != len(original.records)
    assert get_training_inputs(changed) == get_training_inputs(original)
    data.write_dataset(changed, tmp_path / "set")
    assert get_training_inputs(data.load(str(tmp_path / "set"))) == get_training_inputs(original)


def test_test_text_changes_no_weight(tiny_gpt2, tmp_path):
    rows, states = make_rows(0), []
    for name, variant in ("a", rows), ("b", replace_texts(rows, ["test"], 0)):
        load_rows(path := tmp_path / f"{name}.csv", variant)
        run = make_run(tiny_gpt2, tmp_path / name, data=str(path), epochs=2, precision="fp32")
        run.fit_and_score()
        states.append(torch.load(tmp_path / name / "model.pt")["state"])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_held_out_copy_of_a_training_review_is_dropped(tmp_path):
    rows = [
        [user, item, 3, "A great bed", part]
        for user, part in enumerate(["test", "validation", "train", "train"])
        for item in range(4)
    ]
    rows[0][3] = rows[-1][3] = LONG_TEXT + ", a great bed"
    assert load_rows(tmp_path / "r.csv", rows).dropped == [("0", "0", None)]
