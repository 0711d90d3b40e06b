"""A matrix factorisation, solved before training.

One epoch of Adam is too little for a rare ID to learn its rating. The vectors begin as
u = (1, bias, factors, 0...) and i = (bias, 1, factors, 0...), so that Eq. 6's bare dot product is
the two biases plus the factors' product. Shapes: R ratings, K solved numbers in a vector.
"""

import math

import numpy as np

import metrics
from data import Ratings, track_progress
from uxrec import Catalog

RIDGES = (48.0, 24.0, 12.0, 6.0, 3.0)  # for the factors, in descending order
ALS_ITERATIONS = 12  # each solves the users and then the items
MIN_GAIN = 1.5  # in standard errors: the validation gain that a weaker ridge needs


def solve_factors(
    rating_table: Ratings, validation: np.ndarray, catalog: Catalog, rank: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first K columns of both tables. Validation selects only the ridge strengths."""
    parts = {"train": rating_table.train, "validation": validation}
    bias_ridge = metrics.select_ridge(
        rating_table.users, rating_table.items, rating_table.values, parts
    )
    standardised = rating_table._replace(
        values=(rating_table.values - catalog.shift) / catalog.scale
    )
    counts = len(catalog.reviewed), len(catalog.items)
    best = None
    for ridge in track_progress(RIDGES, "solving the ratings"):
        users, items = run_als(standardised, counts, rank, bias_ridge, ridge, seed)
        predicted = (
            users[rating_table.users[validation]] * items[rating_table.items[validation]]
        ).sum(1)
        errors = (predicted - standardised.values[validation]) ** 2
        gain = errors if best is None else best[0] - errors
        if best is None or gain.mean() > MIN_GAIN * gain.std() / math.sqrt(len(gain)):
            best = errors, users[: len(catalog.users)], items
    assert best is not None
    return best[1], best[2]


def run_als(
    rating_table: Ratings,
    counts: tuple[int, int],
    rank: int,
    bias_ridge: float,
    ridge: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Alternating least squares: ridge regression for the users given the items, and conversely."""
    users, items, ratings = (column[rating_table.train] for column in rating_table[:3])
    identity = np.eye(rank)  # the constant 1 is a user's column 0 and an item's column 1
    user_ridges, item_ridges = (np.where(identity[n], bias_ridge, ridge) for n in (1, 0))
    item_vectors = identity[1] + np.random.default_rng(seed).normal(0, 0.1, (counts[1], rank))
    for _ in range(ALS_ITERATIONS):
        user_vectors = solve_ridge_regressions(
            users, counts[0], item_vectors[items], ratings, identity[0], user_ridges
        )
        item_vectors = solve_ridge_regressions(
            items, counts[1], user_vectors[users], ratings, identity[1], item_ridges
        )
    return user_vectors, item_vectors


def solve_ridge_regressions(
    ids: np.ndarray, count: int, x: np.ndarray, y: np.ndarray, prior: np.ndarray, ridges: np.ndarray
) -> np.ndarray:
    """Regress each ID's rows of `y` (R,) on `x` (R, K), shrinking towards `prior`; (count, K)."""
    columns = np.ascontiguousarray(x.T)
    gram = np.zeros((count, len(prior), len(prior)))
    for j, k in zip(*np.triu_indices(len(prior)), strict=True):
        gram[:, j, k] = gram[:, k, j] = np.bincount(ids, columns[j] * columns[k], count)
    moments = np.stack([np.bincount(ids, column * y, count) for column in columns], 1)
    return np.linalg.solve(gram + np.diag(ridges), (moments + ridges * prior)[:, :, None])[:, :, 0]
