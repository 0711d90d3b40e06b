"""80% prediction intervals for ratings, by split conformal prediction. Not in the paper.

A pair's width scales with the training residuals of its user and its item. One factor, fitted on
the validation part, gives the target coverage. New users have a separate factor.
"""

import math
from typing import NamedTuple

import numpy as np

COVERAGE = 0.8
PRIOR_RECORDS = 8  # the prior's weight, in records, on an ID's mean squared error
MIN_ROWS = 4  # the largest of n errors exceeds a new one with probability n / (n + 1)


class Intervals(NamedTuple):
    users: list[float]  # half widths at an item factor of 1; the last is a new user's
    items: list[float]  # multipliers of the half width

    def get_half_width(self, user: int, item: int) -> float:
        return self.users[user] * self.items[item]


type Residuals = tuple[np.ndarray, np.ndarray, np.ndarray]  # users, items, true - predicted


def calibrate_intervals(
    train: Residuals,
    validation: Residuals,
    cold_start_residuals: np.ndarray,
    user_count: int,
    item_count: int,
) -> Intervals | None:
    """`cold_start_residuals` are the validation residuals under the average user's vector."""
    if len(cold_start_residuals) < MIN_ROWS:
        return None
    squares = train[2] ** 2
    relative_squares = squares / squares.mean() if squares.any() else np.ones_like(squares)

    def estimate_scales(ids: np.ndarray, count: int) -> np.ndarray:
        record_counts = np.bincount(ids, minlength=count)
        variance = (np.bincount(ids, relative_squares, count) + PRIOR_RECORDS) / (
            record_counts + PRIOR_RECORDS
        )
        inflation = 1 + 1 / (record_counts + 2)  # for the variance of the ID's estimated bias
        return np.sqrt(variance * inflation).round(4)

    def get_conformal_quantile(residuals: np.ndarray) -> float:
        return float(np.sort(abs(residuals))[math.ceil(COVERAGE * (len(residuals) + 1)) - 1])

    users, items = estimate_scales(train[0], user_count), estimate_scales(train[1], item_count)
    known_user_factor = get_conformal_quantile(
        validation[2] / (users[validation[0]] * items[validation[1]])
    )
    new_user_factor = get_conformal_quantile(cold_start_residuals / items[validation[1]])
    return Intervals([*(known_user_factor * users).tolist(), new_user_factor], items.tolist())
