"""What each release saved still opens.

Each release wrote its own zip, from a part of the made-up demo: a tiny GPT-2, a review file, the
set prepared from it, and a finished and an unfinished run of each recipe with FLAGS. answers.json
has what each of the four answered then.
"""

import json
import statistics
import zipfile
from pathlib import Path

import pytest
import torch
from pytest import approx

import data
import train
import uxrec
from uxrec_extras.runs import rescore

FLAGS = "--model tiny --epochs 8 --batch-size 16 --lr 0.01 --dropout 0 --precision fp32".split()
FLAGS += "--device cpu --resume".split()


@pytest.fixture(autouse=True, params=["0_2_0", "0_3_0", "0_4_0"])
def release(request, tmp_path, monkeypatch):
    zipfile.ZipFile(Path(__file__).with_name(f"release_{request.param}.zip")).extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def resume_run(run, source="prepared"):
    train.main([*FLAGS, "--data", source, "--recipe", run.split("-")[0], "--out", run])


def read_predictions(run):
    return [json.loads(line) for line in Path(run, "predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("end", ["finished", "unfinished"])
@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_a_run_gives_its_ratings_and_intervals_and_a_paper_run_its_sentences(recipe, end, release):
    saved = json.loads(Path("answers.json").read_text())[run := f"{recipe}-{end}"]
    current = uxrec.load(run, "cpu", "fp32").explain_pairs([(a["user"], a["item"]) for a in saved])
    for key in ("rating", "low", "high"):
        assert [getattr(a, key) for a in current] == approx([a.get(key) for a in saved], abs=1e-5)
    quoted = [(a.item, reason.text) for a in current for reason in a.reasons]
    assert bool(quoted) == (recipe == "default" and release != "0_2_0")
    records = data.load("prepared").records
    assert set(quoted) <= {(r.item, line) for r in records for line in r.review.split("\n")}
    if recipe == "paper" or release == "0_4_0":
        assert [(a.text, a.mentions) for a in current] == [
            (a["text"], a["mentions"]) for a in saved
        ]


@pytest.mark.parametrize("recipe", ["paper", "default"])
def test_an_unfinished_run_ends_as_the_uninterrupted_one_did(capsys, recipe, release):
    if recipe == "default" and release != "0_4_0":
        pytest.skip("that release's default recipe trained on other text")
    resume_run(f"{recipe}-unfinished")
    assert "resuming at step 45" in capsys.readouterr().err
    current, saved = (
        read_predictions(f"{recipe}-unfinished"),
        read_predictions(f"{recipe}-finished"),
    )
    assert [p["text"] for p in current] == [p["text"] for p in saved]
    assert [p["rating"] for p in current] == approx([p["rating"] for p in saved], abs=1e-3)


@pytest.mark.parametrize("release", ["0_2_0", "0_3_0"], indirect=True)
def test_an_unfinished_default_run_resumes_from_its_weights(release):
    saved = uxrec.read_contents(Path("default-unfinished/resume.pt"))["state"]
    flags = "--data prepared --model tiny --out default-unfinished --resume --lr 1e-9"
    train.main(flags.split())
    after = uxrec.read_contents(Path("default-unfinished/model.pt"))["state"]
    torch.testing.assert_close(after, saved)
    assert any(line["reasons"] for line in read_predictions("default-unfinished"))


@pytest.mark.parametrize("run", ["paper-finished", "default-finished"])
def test_because_uses_saved_ratings_or_else_predicted_ones(run, release):
    model = uxrec.load(run)
    reviewed = [model.catalog.items[item] for item in model.catalog.reviewed[0]]
    ratings = {item: model.explain("guest0", item).rating for item in reviewed}
    if release == "0_4_0":
        rows = [*data.read_pickle(Path("prepared/reviews.pickle"))]
        rows += data.read_pickle(Path("prepared/dropped.pickle"))
        ratings = {row["item"]: row["rating"] for row in rows if row["user"] == "guest0"}
    else:  # the paper run predicts no rating above its own threshold
        model.catalog.liked = statistics.median(ratings.values()) + 1e-4
    liked = {item for item, rating in ratings.items() if rating >= model.catalog.liked}
    because = {item for answer in model.recommend("guest0", 9) for item in answer.because}
    assert set() < because <= liked < set(reviewed)


@pytest.mark.parametrize("run", ["paper-finished", "default-finished"])
def test_a_finished_run_shows_its_table_and_is_scored_again(run, capsys):
    saved = json.loads(Path(run, "metrics.json").read_text())
    resume_run(run)
    assert f"{saved['rmse']:.3f}" in capsys.readouterr().out
    assert rescore.score_path(Path(run))["rmse"] == approx(saved["rmse"])


def test_a_run_on_a_prepared_set_resumes_on_that_sets_file_and_on_no_other_data():
    with pytest.raises(SystemExit, match="changed: data.*data.py FILE"):
        resume_run("paper-unfinished", "demo")
    resume_run("paper-unfinished", "reviews.csv")
    assert len(read_predictions("paper-unfinished")) == len(read_predictions("paper-finished"))


def test_a_prepared_set_has_the_records_and_splits_that_it_had():
    prepared = data.load("prepared")
    identity = train.read_scores(Path("paper-finished"))["resume_key"]
    assert prepared.hash_split(prepared.split(1)).hexdigest()[:16] == identity["data"]


@pytest.mark.parametrize("release", ["0_2_0", "0_3_0"], indirect=True)
def test_a_run_that_was_saved_on_windows_has_the_same_data(release):
    prepared, file = data.load("prepared"), Path("paper-finished/metrics.json")
    scores = json.loads(file.read_text())
    scores["identity"]["data"] = prepared.hash_split(prepared.split(1), "<i4").hexdigest()[:16]
    file.write_text(json.dumps(scores))
    resume_run("paper-finished")
    assert rescore.score_path(file.parent)["rmse"] == approx(scores["rmse"])
