"""Check a review file's ratings for item averages, sentinel values and ambiguous zeros."""

import itertools
from collections import defaultdict

import numpy as np

from data import InputError, log_info
from uxrec_extras.reviews import cells
from uxrec_extras.reviews.rows import RowCollector

MAX_AVERAGE_DEVIATION = 0.02  # of an item's average, as a fraction of the highest rating
MAX_SENTINEL_FRACTION = 0.1  # of the ratings; more frequent values are part of the scale
SCALE_MAXIMA = 5, 100  # the range of the highest rating, on common scales


def find_sentinels(ratings: list[float]) -> set[float]:
    """Return the rare values that are far outside a rating scale, such as 99 or -1 beside 1 to 5.

    Ratings above 100 with no such gap below them, such as play counts, have no scale.
    """
    ratings = sorted(ratings)
    max_count = max(int(MAX_SENTINEL_FRACTION * len(ratings)), 1)
    sentinels: set[float] = set()
    for lower, upper in itertools.pairwise(ratings[-max_count - 1 :]):
        if lower <= SCALE_MAXIMA[1] and upper >= 2 * max(lower, SCALE_MAXIMA[0]):
            sentinels = {rating for rating in ratings if rating >= upper}
            break
    negatives = [rating for rating in ratings if rating < 0]
    # A scale such as -1 to 1 is symmetric, and a wider one has several negative values.
    if len(set(negatives)) == 1 and len(negatives) <= max_count and ratings[-1] >= SCALE_MAXIMA[0]:
        sentinels.add(negatives[0])
    return sentinels


def drop_sentinel_ratings(rows: RowCollector) -> None:
    """Drop the reviews whose rating is a sentinel, and log the first."""
    training_ratings = (
        rating for pair, rating in rows.ratings.items() if not rows.is_held_out(pair)
    )
    training_sentinels = find_sentinels([value for value in training_ratings if value is not None])
    all_sentinels = find_sentinels(rows.list_ratings())
    pairs = [
        pair
        for pair, review in rows.reviews.items()
        if review.rating in (all_sentinels if rows.is_held_out(pair) else training_sentinels)
    ]
    if pairs:
        first = rows.reviews[pairs[0]]
        log_info(
            f"{first.location}: the rating {first.rating:g} is far outside the others' scale. "
            f"Rows dropped for that reason: {len(pairs)}"
        )
        rows.drop_reviews(pairs, "rating outside the scale")
        rows.ratings |= dict.fromkeys(pairs)


def check_zeros(rows: RowCollector) -> None:
    ratings = {review.rating for review in rows.reviews.values()}
    if not rows.options.zero and cells.is_zero_ambiguous(ratings):
        raise InputError(
            f"{rows.file} has ratings of 0, which on a scale of stars often means 'not rated'. "
            "Add --zero unrated to drop them, or --zero rating if 0 is the lowest rating"
        )


def check_rating_column(rows: RowCollector) -> None:
    """Raise if the rating column looks like an item average, and there is another candidate."""
    names = rows.table.matched_columns["rating"]
    if len(names) == 1:
        return
    sentinels = find_sentinels(rows.list_ratings())
    ratings_by_item: dict[str, list[float]] = defaultdict(list)
    for (_, item), rating in rows.ratings.items():
        if rating is not None and rating not in sentinels:
            ratings_by_item[item].append(rating)
    deviations = [np.std(ratings) for ratings in ratings_by_item.values() if len(ratings) > 1]
    highest = max(map(max, ratings_by_item.values()), default=0)
    if deviations and np.mean(deviations) <= MAX_AVERAGE_DEVIATION * highest:
        raise InputError(
            f"{rows.file}: {names[0]!r} hardly varies among an item's reviews, like an average, "
            f"and {names[1]!r} could be the rating too. Choose with --columns rating=NAME"
        )
