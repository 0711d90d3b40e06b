"""A trained model's ratings, intervals and recommendations, and the command line."""

import csv
import itertools
import json
import math
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx, raises

import data
import uxrec
from test_uxrec import ROOT, call_main, parametrize, run_python
from uxrec_extras.recommend import intervals, ranking, ranking_scores
from uxrec_extras.recommend.answers import Request
from uxrec_extras.recommend.graph import Graph
from uxrec_extras.recommend.ratings import BatchRater
from uxrec_extras.reviews.dataset import Dropped, ReviewDataset
from uxrec_extras.tests.helpers import make_run


def test_a_loaded_model_answers_as_training_did(default_run):
    model, dataset = uxrec.load(default_run, "cpu", "fp32"), data.load("demo")
    saved = [
        json.loads(line) for line in (default_run / "predictions.jsonl").read_text().splitlines()
    ]
    answers = model.explain_pairs([(line["user"], line["item"]) for line in saved])
    for key in ("text", "rating", "low", "high"):
        assert [getattr(answer, key) for answer in answers] == approx([line[key] for line in saved])
    count = sum(dataset.records[row].item == "hotel0" for row in dataset.split(1)["train"])
    assert model.explain("guest0", "hotel0").mentions == {"pool": count}


def test_a_new_user_is_flagged_and_an_unknown_item_raises(default_run):
    model = uxrec.load(default_run)
    generic = model.explain("new_user", "hotel0")
    assert generic.new_user and "pool" in generic.text and "new user" in str(generic)
    assert len(model.recommend("new_user", 100)) == 36
    with raises(ValueError, match="'motel'"):
        model.explain("guest0", "motel")


def test_intervals_cover_80_percent_and_widen_for_noisy_and_unseen_ids():
    rng, noise = np.random.default_rng(0), np.repeat([0.3, 1.0], 25)

    def sample_residuals(count):
        users = rng.integers(50, size=count)
        return users, rng.integers(20, size=count), rng.normal(0, noise[users])

    actual = intervals.calibrate_intervals(
        sample_residuals(5000), sample_residuals(2000), rng.normal(0, 3, 2000), 50, 21
    )
    covered = [
        abs(error) <= actual.get_half_width(u, i)
        for u, i, error in zip(*sample_residuals(5000), strict=True)
    ]
    assert np.mean(covered) == approx(0.8, abs=0.025)
    assert actual.get_half_width(49, 0) > 2 * actual.get_half_width(0, 0)
    assert actual.items[20] > 1.1 * np.mean(actual.items[:20])  # it has no training record
    assert np.mean(abs(rng.normal(0, 3, 5000)) <= actual.get_half_width(50, 0)) == approx(
        0.8, abs=0.04
    )
    assert (
        intervals.calibrate_intervals(
            sample_residuals(5000), sample_residuals(3), np.ones(3), 50, 21
        )
        is None
    )


def test_a_new_users_interval_covers_80_percent_of_validation(default_run):
    model, dataset = uxrec.load(default_run, "cpu", "fp32"), data.load("demo")
    records = [dataset.records[row] for row in dataset.split(1)["validation"]]
    actual = zip(model.explain_pairs([("new", r.item) for r in records]), records, strict=True)
    assert np.mean([a.low <= r.rating <= a.high for a, r in actual]) == approx(0.81, abs=0.015)


def test_because_names_only_items_that_the_user_rated_well(default_run):
    model, ratings = uxrec.load(default_run), {r[:2]: r.rating for r in data.demo()}
    source_ratings = [
        ratings[u, i]
        for u in model.users
        for *_, reviewed in model.rank_items(u, 3)
        for i in reviewed
    ]
    assert len(source_ratings) > 300 and min(source_ratings) >= model.catalog.liked


def test_answers_need_no_module_named_data_metrics_or_train(default_run, tmp_path):
    for name in ("data", "metrics", "train"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a user has this name')")
    script = f"import uxrec; print(uxrec.load({str(default_run)!r}).recommend('guest0', 1)[0])"
    assert "because" in run_python("-c", script, cwd=tmp_path, PYTHONPATH=str(ROOT))


@parametrize("seed", range(5))
def test_two_sparse_hops_equal_a_table_of_all_item_pairs(seed):
    X = np.random.default_rng(seed).random((12, 9)) < 0.4
    graph = Graph(*X.nonzero(), 12, 9)
    graph.is_hub[:] = np.arange(9) < 2 * seed  # from no cached item to nearly all
    pairs = (
        (X / np.sqrt(X.sum(1, keepdims=True).clip(1))).T @ X / np.sqrt(X.sum(0).clip(1))[:, None]
    )
    for user, reviewed in enumerate(X):
        assert graph.score_neighbours(graph.get_items(user)) == approx(reviewed @ pairs * ~reviewed)
        for item in np.flatnonzero(~reviewed):
            contributions = reviewed * pairs[:, item]
            expected = sorted(contributions[contributions > 0], reverse=True)[:3]
            assert contributions[graph.find_source_items(graph.get_items(user), item)] == approx(
                expected
            )


def test_an_item_that_all_users_share_is_expanded_only_once(monkeypatch):
    graph, edge_counts = Graph.from_lists([[0, 1 + user % 99] for user in range(990)], 100), []
    expand_edges = graph.items_by_user.expand_edges

    def count_edges(*arguments):
        edge_counts.append(len((edges := expand_edges(*arguments))[0]))
        return edges

    monkeypatch.setattr(graph.items_by_user, "expand_edges", count_edges)
    for user in range(990):
        graph.score_neighbours(graph.get_items(user))
        assert graph.find_source_items(np.array([1]), 0) == [1]
    assert sum(edge_counts) == 990 * 2 + 990 * 20  # the hub once, and each user's other item


@parametrize("seed", range(20))
def test_argsort_prefix_equals_the_prefix_of_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    keys, count = rng.integers(4, size=(1 + seed % 3, 30)), rng.integers(1, 35)
    assert ranking.argsort_prefix(keys, count).tolist() == np.lexsort(keys[::-1])[:count].tolist()


def rank_plainly(graph, ratings, user, k, blend):
    """The rule of docs/recipe.md for one user, with `liked` at 3.5 and a range of 4."""
    reviewed, degrees, size = graph.get_items(user), graph.item_degrees, ranking.SHORTLIST_SIZE
    neighbour_scores = graph.score_neighbours(reviewed)

    def compute_probabilities(items, blend):
        damped = neighbour_scores[items] / degrees[items] ** blend.damping
        mixture = (1 - blend.popularity) * damped / (damped.sum() or 1)
        mixture += blend.popularity * degrees[items] / degrees[items].sum()
        return dict(zip(items, mixture, strict=True))

    prior = compute_probabilities(range(len(degrees)), ranking.Blend())
    unreviewed = sorted((i for i in prior if i not in reviewed), key=lambda i: -prior[i])
    probable, shortfalls = unreviewed[:size], np.maximum(3.5 - ratings, 0)
    items = probable if sum(ratings[probable] >= 3.5) >= k else unreviewed
    items = sorted(items, key=lambda i: shortfalls[i])[: max(size, k)]
    scores = {
        i: math.log(probability) + blend.rating * ratings[i] / 4
        for i, probability in compute_probabilities(items, blend).items()
    }
    return sorted(items, key=lambda i: (shortfalls[i], i not in probable, -scores[i]))


@parametrize("seed", range(12))
def test_batched_ranking_equals_the_plain_rule(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(ranking, "SHORTLIST_SIZE", [5, 12, 300][seed % 3])
    monkeypatch.setattr(ranking, "MAX_BATCH_ELEMENTS", 100)
    is_reviewed = rng.random((10, 20)) < np.linspace(0, 1, 10)[:, None] ** 2  # from none to all
    graph, ratings = Graph(*is_reviewed.nonzero(), 10, 20), rng.integers(1, 6, (11, 20))
    ranker = ranking.Ranker(graph, lambda users, items: ratings[users[:, None], items], 4, 3.5)
    users, k, blends = [*range(10), None], [1, 3, 8, 30][seed % 4], ranking_scores.BLENDS[seed::13]
    for row, shortlist in enumerate(ranker.iterate_shortlists(users, k)):
        all_ranks = shortlist.compute_ranks(blends, np.arange(len(shortlist.items)))
        for blend, ranks in zip(blends, all_ranks, strict=True):
            expected = rank_plainly(graph, ratings[row], users[row], k, blend)
            assert shortlist.sort_items(blend).tolist() == expected
            assert ranks.tolist() == [expected.index(item) for item in shortlist.items]


@parametrize("is_edited", [False, True])
def test_batched_ratings_equal_those_of_the_models_rate(default_run, is_edited):
    predictor, rng = uxrec.load(default_run, "cpu", "fp32").predictor, np.random.default_rng(0)
    if is_edited:
        rate = predictor.model.rate
        predictor.model.rate = lambda users, items: rate(users, items).tanh()
    rater, users, items = BatchRater(predictor), rng.integers(80, size=4), rng.choice(36, (4, 5))
    expected = predictor.predict_ratings(users.repeat(5), items.ravel())
    assert rater.predict_ratings(users, items).ravel() == approx(expected, abs=1e-5)
    assert rater.is_dot_product != is_edited


def test_items_rated_below_liked_rank_last_regardless_of_popularity(monkeypatch):
    monkeypatch.setattr(ranking, "SHORTLIST_SIZE", 2)
    graph = Graph.from_lists([[0], [0, 1, 2], [0, 1, 2], [0, 1, 3], [4]], 5)
    ratings = np.array([5, 2, 3, 4, 4.5])
    ranker = ranking.Ranker(graph, lambda users, items: ratings[items], 4, liked=3.5)
    assert next(ranker.iterate_shortlists([0], 9)).sort_items(ranking.Blend()).tolist() == [
        3,
        4,
        2,
        1,
    ]
    assert next(ranker.iterate_shortlists([0], 1)).sort_items(ranking.Blend())[0] == 3


def test_hit_rate_ndcg_and_coverage_match_known_values(monkeypatch):
    monkeypatch.setattr(ranking_scores, "TOP", 2)
    graph = Graph.from_lists([[0], [0, 1], [0, 1, 2], [3]], 5)  # the most popular first
    ranker = ranking.Ranker(graph, lambda users, items: np.full(items.shape, 5.0), 4, 3.5)
    _, popular = ranking_scores.score_ranking(
        ranker, ranking.Blend(), np.array([0, 0, 3]), np.array([2, 4, 0])
    )
    assert popular == approx(
        {"hr10": 2 / 3, "ndcg10": (1 / math.log2(3) + 1) / 3, "coverage": 3 / 5}
    )


def test_recommendations_are_unreviewed_items_of_the_users_cluster(tiny_gpt2, tmp_path):
    rng, rows = random.Random(0), [("user", "item", "rating", "text")]
    for user in range(40):  # two clusters that share no item
        for n, item in enumerate(rng.sample(range(12), 6)):
            text = "The pool was good" if n else ""  # its row is dropped
            rows.append((user, f"{'ab'[user % 2]}{item}", 4 + item % 2, text))
    rows += [("no_text", "a0", 5, ""), ("no_text", "a1", 5, "")]
    with (tmp_path / "r.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    scores = make_run(
        tiny_gpt2, tmp_path / "run", data=str(tmp_path / "r.csv"), max_steps=1
    ).fit_and_score()
    assert scores["hr10"] > scores["controls"]["popularity"]["hr10"]
    model = uxrec.load(tmp_path / "run")
    for user, cluster in [(0, "a"), (1, "b"), ("no_text", "a")]:
        reviewed = {row[1] for row in rows if row[0] == user}
        ranked = model.recommend(user, 100)
        assert {answer.item for answer in ranked} == set(model.items) - reviewed
        assert [a.item for a in model.recommend(user, 3)] == [a.item for a in ranked[:3]]
        assert all(a.item[0] == cluster and set() < set(a.because) <= reviewed for a in ranked[:3])
    assert [(a.because, a.rating > 4.5) for a in model.recommend("new_user", 2)] == [([], True)] * 2


def test_ratings_without_a_text_are_learned_from(tiny_gpt2, tmp_path, monkeypatch):
    dataset, ratings = data.load("demo"), []
    rating_only_users = sorted(
        set(dataset.user_ids) - {r.user for r in dataset.records if r.item == "hotel0"}
    )
    monkeypatch.setattr(data, "load", lambda *_: dataset)
    for dropped in ([], [Dropped(user, "hotel0", 1.0) for user in rating_only_users]):
        dataset = ReviewDataset("demo", data.demo(), dropped)
        make_run(tiny_gpt2, tmp_path, max_steps=1, overwrite=True).fit_and_score()
        ratings.append(uxrec.load(tmp_path).explain("new_user", "hotel0").rating)
    assert ratings[1] < ratings[0] - 0.5


@parametrize(
    "text",
    [
        "guest1,hotel2\n\nguest3,hotel4",
        "guest1 hotel2\r\nguest3 hotel4\r\n",
        "asin,parent_asin,user_id\nhotel7,hotel2,guest1\nhotel7,hotel4,guest3",
        "item user\nhotel2  guest1 \nhotel4 guest3",
        "Picks\nItem ID;Score;User\nhotel2;0,5;guest1\n;;\nhotel4;1;guest3",
    ],
)
def test_pairs_are_read_from_a_file_and_printed_as_json(
    default_run, tmp_path, monkeypatch, capsys, text
):
    (tmp_path / "pairs").write_text(text)
    output = call_main(
        uxrec, monkeypatch, capsys, default_run, "--pairs", tmp_path / "pairs", "--json"
    )
    pairs = [(answer["user"], answer["item"]) for answer in json.loads(output)]
    assert pairs == [("guest1", "hotel2"), ("guest3", "hotel4")]


def test_invalid_pairs_are_logged_and_skipped(default_run, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "p.csv").write_text("user,item\na,motel\nb,hotel1\nc,\n")
    with raises(SystemExit, match="2 pairs"):
        call_main(uxrec, monkeypatch, capsys, default_run, "--pairs", file, "--json")
    out, err = capsys.readouterr()
    assert [answer["user"] for answer in json.loads(out)] == ["b"]
    assert "line 2: unknown item 'motel'" in err and "line 4: the row lacks" in err


def test_top_without_a_user_is_every_users_list(default_run, monkeypatch, capsys):
    all_users = json.loads(call_main(uxrec, monkeypatch, capsys, default_run, "--top", 2, "--json"))
    one_user = json.loads(
        call_main(uxrec, monkeypatch, capsys, default_run, "--user", "guest1", "--top", 2, "--json")
    )
    assert len(all_users) == 160
    assert [(a["item"], a["text"]) for a in all_users[2:4]] == [
        (a["item"], a["text"]) for a in one_user
    ]


def test_item_without_a_user_is_answered_as_for_a_new_user(default_run, monkeypatch, capsys):
    def run_main(*flags):
        return call_main(uxrec, monkeypatch, capsys, default_run, "--item", "hotel0", *flags)

    (expected,) = json.loads(run_main("--user", "new_user", "--json"))
    assert json.loads(run_main("--json")) == [expected | {"user": None}]
    assert run_main().startswith("item hotel0: ")


def test_answers_stream_from_an_infinite_iterator(default_run):
    model = uxrec.load(default_run)
    stream = model.answer_queries(itertools.repeat(("guest0", "hotel0", [])), Request())
    assert next(stream).text == model.explain("guest0", "hotel0").text


@pytest.mark.skipif(sys.platform == "win32", reason="it has neither signal")
@parametrize("interruption, status", [("close", 141), ("ctrl-c", 130)])
def test_a_closed_pipe_and_ctrl_c_leave_no_traceback(default_run, tmp_path, interruption, status):
    (tmp_path / "p.csv").write_text("guest0,hotel0\n" * 20_000)
    command = [sys.executable, ROOT / "uxrec.py", default_run, "--pairs", tmp_path / "p.csv"]
    options = dict(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), text=True)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    ) as process:
        process.stdout.readline()
        if interruption == "close":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert "Traceback" not in process.stderr.read() and process.wait() == status


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such status")
def test_metrics_py_leaves_no_traceback_on_a_closed_pipe(default_run):
    command = [sys.executable, ROOT / "metrics.py", default_run / "generated.txt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141


def test_track_progress_logs_the_remaining_time(monkeypatch, capsys):
    clock = itertools.count(step=3)
    monkeypatch.setattr(data.time, "monotonic", lambda: next(clock))
    monkeypatch.setattr(data, "last_message_time", 0)
    assert list(data.track_progress("abc", "spelling")) == ["a", "b", "c"]
    assert capsys.readouterr().err == "spelling: 2 of 3, 3 s left\n"
    monkeypatch.setattr(data, "last_message_time", -100)  # so the first message is due at once
    assert list(data.track_progress("ab", "spelling")) == ["a", "b"]
    assert capsys.readouterr().err == "spelling: 1 of 2, 3 s left\n"
