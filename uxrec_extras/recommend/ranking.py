"""Item ranking for recommendations, from the review graph and predicted ratings. Not in the paper.

The graph gives the probability that an item is the user's next. The most probable items form a
shortlist, which a blend of that probability and the predicted rating then orders.
Shapes: B users, I items, S items on a shortlist, N blends.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uxrec_extras.recommend.graph import Graph

SHORTLIST_SIZE = 300  # the most probable items; others are rated only if too few are liked
MAX_BATCH_ELEMENTS = 2**20  # B * I
# Maps users (B,) and items (B, S) to ratings (B, S). The user `graph.user_count` is a new one.
type RatingFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Blend(NamedTuple):
    damping: float = 0.25  # neighbour scores are divided by the item's degree to this power
    popularity: float = 0.3  # the mixture weight of the popularity distribution
    rating: float = 2.0  # the weight of rating / range, added to the log-probability


NEW_USER_BLEND = Blend(rating=8.0)  # a new user has no neighbour scores


class Shortlist(NamedTuple):
    """One user's candidate items, none of which the user has reviewed. Each field is (S,)."""

    items: np.ndarray
    tiers: np.ndarray  # ascending; a blend reorders items only within a tier
    neighbour_scores: np.ndarray
    degrees: np.ndarray
    scaled_ratings: np.ndarray  # divided by the range of the scale

    def compute_scores(self, blends: Sequence[Blend]) -> np.ndarray:
        """Return the items' scores under each blend; (N, S)."""
        damping, popularity, rating_weight = np.array(blends).T[:, :, None]
        damped = self.neighbour_scores * np.exp(-damping * np.log(self.degrees))
        probabilities = mix_distributions(damped, self.degrees, popularity)
        return np.log(probabilities) + rating_weight * self.scaled_ratings

    def sort_items(self, blend: Blend) -> np.ndarray:
        """Return the items, the best first."""
        return self.items[np.lexsort((-self.compute_scores([blend])[0], self.tiers))]

    def compute_ranks(self, blends: Sequence[Blend], indices: np.ndarray) -> np.ndarray:
        """Return the index in `sort_items` of each of `items[indices]`, for each blend (row)."""
        scores, ranks = self.compute_scores(blends), np.zeros((len(blends), len(indices)), int)
        for column, index in enumerate(indices):
            start, end = np.searchsorted(self.tiers, [self.tiers[index], self.tiers[index] + 1])
            score = scores[:, index, None]
            is_ahead = np.hstack((scores[:, start:index] >= score, scores[:, index:end] > score))
            ranks[:, column] = start + is_ahead.sum(1)
        return ranks


class Ranker:
    def __init__(
        self, graph: Graph, predict_ratings: RatingFunction, rating_range: float, liked: float
    ) -> None:
        self.graph, self.predict_ratings = graph, predict_ratings
        self.rating_range, self.liked = rating_range or 1.0, liked
        self.damping_factors = graph.item_degrees ** -Blend().damping
        self.popularity_order = np.argsort(-graph.item_degrees, kind="stable")

    def iterate_shortlists(self, users: Iterable[int | None], k: int) -> Iterator[Shortlist]:
        """Yield each user's shortlist for a ranking of `k` items. None is a new user."""
        batch_size = max(MAX_BATCH_ELEMENTS // self.graph.item_count, 1)
        for batch in itertools.batched(users, batch_size, strict=False):
            yield from self.make_shortlists(batch, k)

    def make_shortlists(self, users: Sequence[int | None], k: int) -> Iterator[Shortlist]:
        """Yield the shortlists of one batch, with at most two calls to `predict_ratings`."""
        graph, size = self.graph, max(SHORTLIST_SIZE, k)
        reviewed = [graph.get_items(user) for user in users]
        neighbour_scores = np.stack([graph.score_neighbours(items) for items in reviewed])  # (B, I)
        damped = neighbour_scores * self.damping_factors
        costs = -mix_distributions(damped, graph.item_degrees, Blend().popularity)  # ascending
        for row, items in enumerate(reviewed):
            costs[row, items] = np.inf
        probable = np.stack([argsort_prefix([row_costs], SHORTLIST_SIZE) for row_costs in costs])

        user_indices = np.array([graph.user_count if user is None else user for user in users])
        rows, ratings = np.arange(len(users))[:, None], np.full(costs.shape, -np.inf)
        ratings[rows, probable] = self.predict_ratings(user_indices, probable)
        is_unreviewed = costs < np.inf
        needs_fallback = ((ratings >= self.liked) & is_unreviewed).sum(1) < k
        if graph.item_count > SHORTLIST_SIZE and needs_fallback.any():
            shape = int(needs_fallback.sum()), graph.item_count
            all_items = np.broadcast_to(np.arange(graph.item_count), shape)
            ratings[needs_fallback] = self.predict_ratings(user_indices[needs_fallback], all_items)

        # Items rated below `liked` come last, in descending rating, whatever their probability.
        shortfalls = np.where(is_unreviewed, np.maximum(self.liked - ratings, 0), np.inf)
        for row, shortfall in enumerate(shortfalls):
            items = argsort_prefix([shortfall, costs[row]], size)
            items = items[is_unreviewed[row, items]]
            # At equal shortfall, the probable items precede those that the fallback added.
            tier_keys = np.stack((shortfall[items], np.isin(items, probable[row])))
            tiers = np.diff(tier_keys, prepend=-1).any(0).cumsum()
            scaled_ratings = ratings[row, items] / self.rating_range
            degrees = graph.item_degrees[items]
            yield Shortlist(items, tiers, neighbour_scores[row, items], degrees, scaled_ratings)

    def rank_by_popularity(self, user: int, k: int) -> np.ndarray:
        """Return the control: the `k` most reviewed items that `user` has not reviewed."""
        reviewed = self.graph.get_items(user)
        items = self.popularity_order[: k + len(reviewed)]
        return items[~np.isin(items, reviewed)][:k]


def mix_distributions(
    neighbour_scores: np.ndarray, degrees: np.ndarray, popularity: float | np.ndarray
) -> np.ndarray:
    """Normalise each row of `neighbour_scores`, and `degrees`, which gets weight `popularity`."""
    totals = neighbour_scores.sum(1, keepdims=True)
    neighbour_weight = (1 - popularity) / np.where(totals > 0, totals, 1)
    return neighbour_weight * neighbour_scores + popularity * (degrees / degrees.sum())


def argsort_prefix(keys: Sequence[np.ndarray], count: int) -> np.ndarray:
    """Return the first `count` indices of a stable sort by `keys`, sorting only those.

    The first key is the primary one.
    """
    tied, selected = np.arange(len(keys[0])), []
    for key in keys:
        if len(tied) > count:
            values = key[tied]
            threshold = np.partition(values, count - 1)[count - 1]
            selected.append(tied[values < threshold])
            tied, count = tied[values == threshold], count - len(selected[-1])
    indices = np.concatenate((*selected, tied[:count]))
    return indices[np.lexsort([key[indices] for key in reversed(keys)])]
