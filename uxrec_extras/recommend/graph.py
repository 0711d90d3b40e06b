"""The graph of users and the items that they reviewed, and its two-hop paths.

A path goes from an item, through a user who reviewed it, to any item of that user. Its weight is
1 / √(the user's degree). No item-item matrix is stored. Shapes: I items.
"""

import itertools

import numpy as np

MAX_SOURCE_ITEMS = 3  # in an answer's `because`
HUB_CACHE_BYTES = 2**27


class Adjacency:
    """One list of `values` for each key from 0 to `count` - 1, in compressed sparse row form."""

    def __init__(self, keys: np.ndarray, values: np.ndarray, count: int) -> None:
        self.values = values[np.argsort(keys, kind="stable")]
        self.lengths = np.bincount(keys, minlength=count)
        self.ends = self.lengths.cumsum()

    def __getitem__(self, key: int) -> np.ndarray:
        return self.values[self.ends[key] - self.lengths[key] : self.ends[key]]

    def expand_edges(self, keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated lists of `keys`, and for each value its key's weight."""
        lengths = self.lengths[keys]
        offsets = (self.ends[keys] - lengths.cumsum()).repeat(lengths)
        return self.values[offsets + np.arange(len(offsets))], weights.repeat(lengths)


class Graph:
    def __init__(
        self, users: np.ndarray, items: np.ndarray, user_count: int, item_count: int
    ) -> None:
        self.user_count, self.item_count = user_count, item_count
        self.items_by_user = Adjacency(users, items, user_count)
        self.users_by_item = Adjacency(items, users, item_count)
        self.user_degrees = np.maximum(self.items_by_user.lengths, 1)
        self.item_degrees = np.maximum(self.users_by_item.lengths, 1)
        # A hub has more paths than there are items, so its sums (I,) are cached. Otherwise an item
        # that all users share would cost each of them a pass over the whole graph.
        path_counts = np.bincount(items, self.user_degrees[users], item_count)
        largest = np.argsort(-path_counts)[: HUB_CACHE_BYTES // (8 * item_count)]
        self.is_hub = np.zeros(item_count, bool)
        self.is_hub[largest] = path_counts[largest] > item_count
        self.hub_cache: dict[int, np.ndarray] = {}

    @classmethod
    def from_lists(cls, reviewed: list[list[int]], item_count: int) -> Graph:
        users = np.repeat(np.arange(len(reviewed)), [len(items) for items in reviewed])
        items = np.fromiter(itertools.chain.from_iterable(reviewed), int, len(users))
        return cls(users, items, len(reviewed), item_count)

    def get_items(self, user: int | None) -> np.ndarray:
        return np.zeros(0, int) if user is None else self.items_by_user[user]

    def score_neighbours(self, reviewed: np.ndarray) -> np.ndarray:
        """Sum 1 / √(item degree · user degree) over each item's paths from `reviewed`; (I,)."""
        weights, is_hub = self.item_degrees[reviewed] ** -0.5, self.is_hub[reviewed]
        scores = self.sum_paths(reviewed[~is_hub], weights[~is_hub])
        for hub, weight in zip(reviewed[is_hub].tolist(), weights[is_hub], strict=True):
            scores += weight * self.sum_item_paths(hub)
        scores[reviewed] = 0
        return scores

    def find_source_items(self, reviewed: np.ndarray, item: int) -> list[int]:
        """Return the items of `reviewed` that contribute most to the neighbour score of `item`."""
        # A path has the same weight in both directions.
        contributions = self.sum_item_paths(item)[reviewed] / np.sqrt(self.item_degrees[reviewed])
        top = np.argsort(-contributions, kind="stable")[:MAX_SOURCE_ITEMS]
        return reviewed[top[contributions[top] > 0]].tolist()

    def sum_item_paths(self, item: int) -> np.ndarray:
        """Return `sum_paths` from one item. The caller must not modify the result."""
        if (sums := self.hub_cache.get(item)) is None:
            sums = self.sum_paths(np.array([item]), np.ones(1))
            if self.is_hub[item]:
                self.hub_cache[item] = sums
        return sums

    def sum_paths(self, items: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum the paths from `items` by destination, each times its origin's weight; (I,)."""
        users, weights = self.users_by_item.expand_edges(items, weights)
        users, indices = np.unique(users, return_inverse=True)  # so each list is expanded once
        weights = np.bincount(indices, weights) / np.sqrt(self.user_degrees[users])
        destinations, weights = self.items_by_user.expand_edges(users, weights)
        return np.bincount(destinations, weights, self.item_count).astype(float, copy=False)
