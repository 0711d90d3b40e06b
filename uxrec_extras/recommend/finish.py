"""The steps that uxrec_extras adds to a run: reasons, intervals, ranking, and their scores."""

import itertools
import json
from collections import Counter, defaultdict
from dataclasses import asdict

import numpy as np

import metrics
import uxrec
from data import Dataset, Parts, Record, track_progress
from train import HeldOut
from uxrec_extras import features
from uxrec_extras.reasons import candidates, choice
from uxrec_extras.recommend import intervals, ranking, ranking_scores
from uxrec_extras.recommend.answers import Profile, Recommender, Request
from uxrec_extras.recommend.graph import Adjacency, Graph

ITEM_BATCH_SIZE = 64  # items whose sentences are scored together


def add_reviews(
    checkpoint: uxrec.Checkpoint, dataset: Dataset, parts: Parts, reasons: bool
) -> None:
    """Add mention counts, liked items and candidates to `checkpoint`, from training records."""
    catalog, train_rows = checkpoint.catalog, parts["train"]
    records = [dataset.records[row] for row in train_rows.tolist()]
    records_by_item: list[list[Record]] = [[] for _ in dataset.item_ids]
    for item, record in zip(dataset.items[train_rows].tolist(), records, strict=True):
        records_by_item[item].append(record)
    labels = {record.feature.lower() for record in records}
    mentions = [
        count_mentions(group, labels)
        for group in track_progress(records_by_item, "counting features")
    ]
    users, items, ratings, rows = dataset.collect_ratings(train_rows)
    rows = rows[ratings[rows] >= catalog.liked]
    liked_by_user = Adjacency(users[rows], items[rows], len(catalog.reviewed))
    liked = [liked_by_user[user].tolist() for user in range(len(catalog.reviewed))]
    checkpoint.extras["profile"] = json.dumps(vars(Profile(mentions, liked)))
    if reasons:
        add_candidates(checkpoint, records, records_by_item)


def count_mentions(records: list[Record], labels: set[str]) -> dict[str, int]:
    """Return for each feature in `labels` the number of `records` that name it."""
    texts = (f"{record.sentence} {record.mentions}" for record in records)
    return Counter([*features.find_named_features(text, labels) for text in texts])


def add_candidates(
    checkpoint: uxrec.Checkpoint, records: list[Record], records_by_item: list[list[Record]]
) -> None:
    reviews = [record.review or record.sentence for record in records]
    feature_sets = candidates.find_features(reviews, [record.feature for record in records])
    is_english = features.is_english([record.sentence for record in records])
    checkpoint.extras["sentences"] = texts = []
    for group in track_progress(records_by_item, "finding quotable sentences"):
        rated = [(record.review or record.sentence, record.rating) for record in group]
        texts.append(
            candidates.extract_candidates(rated, feature_sets, checkpoint.catalog, is_english)
        )
    if checkpoint.vocabulary:  # a sentence can be scored only if its tokens are in the softmax
        quotable = (*candidates.parse_candidates(text) for text in texts)
        sentences = (choice.normalize_sentence(candidate.sentence) for candidate in quotable)
        tokens = set().union(*map(checkpoint.tokenizer.encode_ordinary, sentences))
        checkpoint.vocabulary = sorted(tokens.union(checkpoint.vocabulary))


def calibrate(
    model: uxrec.UXRec,
    checkpoint: uxrec.Checkpoint,
    dataset: Dataset,
    parts: Parts,
    precision: str,
    seed: int,
) -> Recommender:
    """Fit the intervals, blend and rescore margin on validation, and add them to `checkpoint`."""
    recommender = Recommender(model, checkpoint, precision)
    recommender.profile.intervals = fit_intervals(recommender, dataset, parts)
    ranker = make_training_ranker(recommender, dataset, parts)
    blend = ranking_scores.select_blend(
        ranker, *select_positive_pairs(dataset, parts, "validation")
    )
    recommender.profile.blend = list(blend)
    checkpoint.extras["profile"] = json.dumps(vars(recommender.profile))
    if selector := recommender.selector:
        save_generic_scores(selector, make_pairs(recommender, dataset, parts["test"]))
        rows = np.random.default_rng(seed).permutation(parts["validation"])
        pairs = make_pairs(recommender, dataset, rows)
        selector.rescore_margin = selector.estimate_rescore_margin(pairs)
        checkpoint.extras["reach"] = str(selector.rescore_margin)
    return recommender


def fit_intervals(
    recommender: Recommender, dataset: Dataset, parts: Parts
) -> list[list[float]] | None:
    def compute_residuals(rows: np.ndarray, users: np.ndarray) -> intervals.Residuals:
        items = dataset.items[rows]
        predicted = recommender.predictor.predict_ratings(users, items)
        return users, items, dataset.ratings[rows] - predicted

    train = compute_residuals(parts["train"], dataset.users[parts["train"]])
    rows = parts["validation"]
    validation = compute_residuals(rows, dataset.users[rows])
    *_, cold_start = compute_residuals(rows, np.full(len(rows), recommender.average_user))
    counts = len(dataset.user_ids), len(dataset.item_ids)
    widths = intervals.calibrate_intervals(train, validation, cold_start, *counts)
    return list(widths) if widths else None


def make_pairs(recommender: Recommender, dataset: Dataset, rows: np.ndarray) -> list[choice.Pair]:
    """Return the pairs of `rows`, with their predicted ratings."""
    users, items = dataset.users[rows], dataset.items[rows]
    ratings = recommender.predictor.predict_ratings(users, items)
    return list(map(choice.Pair, users.tolist(), items.tolist(), ratings.tolist(), strict=True))


def save_generic_scores(selector: choice.ReasonSelector, pairs: list[choice.Pair]) -> None:
    """Serialize the generic scores that `pairs` need. Any others are computed on first use."""
    store, pairs_by_item = selector.candidates, defaultdict(list)
    for pair in pairs:
        pairs_by_item[pair.item].append(pair)
    batches = list(itertools.batched(sorted(pairs_by_item), ITEM_BATCH_SIZE, strict=False))
    for items in track_progress(batches, "scoring the items' sentences, in batches"):
        by_item = {item: store.get_candidates(item) for item in items}
        batch = (*pairs_by_item[item] for item in items)
        pools = [(pair.item, pool) for pair in batch for pool in selector.make_pools(pair, "")]
        selector.fill_generic_scores(pools)
        for item in items:
            store.texts[item] = candidates.serialize_candidates(by_item[item])


def make_training_ranker(
    recommender: Recommender, dataset: Dataset, parts: Parts
) -> ranking.Ranker:
    """Return a ranker whose graph has no held-out review."""
    users, items, _, train = dataset.collect_ratings(parts["train"])
    counts = len(recommender.catalog.reviewed), len(dataset.item_ids)
    return recommender.make_ranker(Graph(users[train], items[train], *counts))


def select_positive_pairs(
    dataset: Dataset, parts: Parts, part: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the users and items of `part` whose rating is at least the training median."""
    rows = parts[part][dataset.ratings[parts[part]] >= np.median(dataset.ratings[parts["train"]])]
    return dataset.users[rows], dataset.items[rows]


def score_recommender(recommender: Recommender, held_out: HeldOut) -> None:
    """Add the intervals, the ranking and the reasons to a part's predictions and scores."""
    dataset, parts = held_out.dataset, held_out.parts
    score_intervals(recommender, held_out)
    ranker = make_training_ranker(recommender, dataset, parts)
    blend = ranking.Blend(*recommender.profile.blend)
    pairs = select_positive_pairs(dataset, parts, held_out.part)
    blend_scores, popularity_scores = ranking_scores.score_ranking(ranker, blend, *pairs)
    held_out.scores |= blend_scores
    held_out.scores["controls"]["popularity"] = popularity_scores
    if recommender.selector:
        score_reasons(recommender, held_out)


def score_intervals(recommender: Recommender, held_out: HeldOut) -> None:
    dataset, predictions = held_out.dataset, held_out.predictions
    users, items = dataset.users[held_out.rows].tolist(), dataset.items[held_out.rows].tolist()
    for prediction, user, item in zip(predictions, users, items, strict=True):
        pair = choice.Pair(user, item, prediction["rating"])
        prediction["low"], prediction["high"] = recommender.get_interval(pair)
    if recommender.profile.intervals:
        low, true, high = np.array([(p["low"], p["true_rating"], p["high"]) for p in predictions]).T
        held_out.scores["interval_coverage"] = float(np.mean((low <= true) & (true <= high)))
        held_out.scores["interval_width"] = float(np.mean(high - low))


def score_reasons(recommender: Recommender, held_out: HeldOut) -> None:
    predictions, batch_size = held_out.predictions, recommender.predictor.batch_size
    stream = recommender.answer_queries(
        ((p["user"], p["item"], []) for p in predictions), Request()
    )
    answers = list(track_progress(stream, "choosing reasons", len(predictions), batch_size))
    for prediction, answer in zip(predictions, answers, strict=True):
        prediction |= {"text": answer.text, "reasons": [asdict(r) for r in answer.reasons]}
    # Normalise reasons like the references: lower case, without final punctuation.
    texts = [". ".join(choice.normalize_sentence(r.text) for r in a.reasons) for a in answers]
    held_out.scores["reasons"] = held_out.scorer.score_outputs(list(map(metrics.words, texts)))
    held_out.scores["no_reason"] = texts.count("") / len(texts)
