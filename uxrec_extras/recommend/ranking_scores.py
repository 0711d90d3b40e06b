"""Scores of a ranker on held-out pairs, and the selection of its blend on validation."""

import itertools
from collections.abc import Iterator

import numpy as np

from data import track_progress
from uxrec_extras.recommend.graph import Adjacency
from uxrec_extras.recommend.ranking import Blend, Ranker, Shortlist

SCORED_USERS, SELECTION_USERS = 2000, 1000  # the most that are sampled to score or select a blend
TOP = 10  # the length of the lists that are scored
SELECTION_DEPTH = 50  # the DCG at this depth selects the blend: it has less variance than at TOP
BLENDS = [
    Blend(*b) for b in itertools.product((0, 0.25, 0.5, 0.75), (0.1, 0.3, 0.6, 0.9), (0.5, 2, 4, 8))
]


def iterate_targets(
    ranker: Ranker, users: np.ndarray, items: np.ndarray, k: int, max_users: int
) -> Iterator[tuple[int, Shortlist, np.ndarray]]:
    """Yield up to `max_users` evenly spaced users, with their shortlists and held-out items."""
    targets_by_user, ids = Adjacency(users, items, ranker.graph.user_count), np.unique(users)
    sample = ids[np.linspace(0, len(ids) - 1, min(len(ids), max_users)).astype(int)].tolist()
    shortlists = ranker.iterate_shortlists(sample, k)
    for user, shortlist in zip(track_progress(sample, "ranking"), shortlists, strict=True):
        yield user, shortlist, targets_by_user[user]


def compute_gains(ranked: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return 1 / log2(1 + rank) for each target, or 0 if it is not in `ranked`."""
    return (ranked == targets[:, None]) @ (1 / np.log2(np.arange(len(ranked)) + 2))


def select_blend(ranker: Ranker, users: np.ndarray, items: np.ndarray) -> Blend:
    """Return the blend with the highest DCG on the validation pairs `users` and `items`."""
    totals = np.zeros(len(BLENDS))
    sample = iterate_targets(ranker, users, items, SELECTION_DEPTH, SELECTION_USERS)
    for _, shortlist, targets in sample:
        _, indices = np.nonzero(shortlist.items == targets[:, None])
        if len(indices):
            ranks = shortlist.compute_ranks(BLENDS, indices)
            totals += ((ranks < SELECTION_DEPTH) / np.log2(ranks + 2)).sum(1)
    return BLENDS[int(totals.argmax())] if totals.any() else Blend()


def score_ranking(
    ranker: Ranker, blend: Blend, users: np.ndarray, items: np.ndarray
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the scores of `blend` and of popularity, on positive held-out pairs."""
    gains: list[list[float]] = [[], []]
    recommended: list[set[int]] = [set(), set()]
    for user, shortlist, targets in iterate_targets(ranker, users, items, TOP, SCORED_USERS):
        rankings = shortlist.sort_items(blend)[:TOP], ranker.rank_by_popularity(user, TOP)
        for n, ranked in enumerate(rankings):
            gains[n] += compute_gains(ranked, targets).tolist()
            recommended[n].update(ranked.tolist())
    blend_scores, popularity_scores = (
        {
            "hr10": float(np.count_nonzero(values) / max(len(values), 1)),
            "ndcg10": sum(values) / max(len(values), 1),
            "coverage": len(distinct) / ranker.graph.item_count,
        }
        for values, distinct in zip(gains, recommended, strict=True)
    )
    return blend_scores, popularity_scores
