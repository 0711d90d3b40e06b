"""A data set that was read from a review file: it also has dropped rows, and perhaps a split."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import data
from data import Dataset, DatasetPath, InputError, Parts, Ratings, Record, log_info

DROPPED_FILE, ID_ORDER_FILE = "dropped.pickle", "id_order.pickle"


class Dropped(NamedTuple):
    """A review that gave no record. Its user and item are known, and often its rating."""

    user: str
    item: str
    rating: float | None


class ReviewDataset(Dataset):
    """`column_parts` is the split that the file's split column defines, if it has one.

    `id_order` has (user, item) pairs whose IDs are numbered first, even those with no record.
    `sparsity_advice` is appended to the error if the records are too sparse for a random split.
    """

    def __init__(
        self,
        name: str,
        records: list[Record],
        dropped: Sequence[Dropped],
        column_parts: Parts | None = None,
        index_directory: DatasetPath | None = None,
        id_order: Sequence[tuple[str, str]] = (),
        sparsity_advice: str = "",
    ) -> None:
        super().__init__(name, records, index_directory)
        record_ids = self.user_ids, self.item_ids
        if id_order:
            pairs = [*id_order, *(record[:2] for record in records)]
            self.user_ids, users = data.number([user for user, _ in pairs])
            self.item_ids, items = data.number([item for _, item in pairs])
            self.users, self.items = users[len(id_order) :], items[len(id_order) :]
        self.id_order = () if (self.user_ids, self.item_ids) == record_ids else id_order
        self.dropped = mask_outlier_ratings(dropped, self.ratings.min(), self.ratings.max())
        self.column_parts, self.sparsity_advice = column_parts, sparsity_advice
        if column_parts:
            self.split_numbers = (1,)

    def split(self, number: int) -> Parts:
        if not self.column_parts:
            try:
                return super().split(number)
            except InputError as error:
                if not self.sparsity_advice:
                    raise
                raise InputError(f"{error}. {self.sparsity_advice}") from error
        if number != 1:
            raise InputError(f"{self.name} has its own split column, so it has no split {number}")
        return self.column_parts

    def index_dropped_rows(self) -> list[tuple[str, int, float | None]]:
        """Return the user ID, item index and rating of each dropped row whose item has a record."""
        item_indices = {item: index for index, item in enumerate(self.item_ids)}
        return [
            (user, item_indices[item], rating)
            for user, item, rating in self.dropped
            if item in item_indices
        ]

    def list_reviewed_items(self) -> dict[str, list[int]]:
        """Users who have only dropped rows follow those of `user_ids`."""
        reviewed = super().list_reviewed_items()
        for user, item, _ in self.index_dropped_rows():
            reviewed.setdefault(user, []).append(item)
        return reviewed

    def collect_ratings(self, train_rows: np.ndarray) -> Ratings:
        """The dropped rows' ratings follow the records', and all of them may be trained on."""
        user_indices = {user: index for index, user in enumerate(self.list_reviewed_items())}
        rated = [
            (user_indices[user], item, rating)
            for user, item, rating in self.index_dropped_rows()
            if rating is not None
        ]
        users, items, values = (
            np.concatenate((column, np.array([row[index] for row in rated], column.dtype)))
            for index, column in enumerate((self.users, self.items, self.ratings))
        )
        dropped_rows = np.arange(len(self.records), len(users))
        return Ratings(users, items, values, np.append(train_rows, dropped_rows))

    def to_pickles(self) -> dict[str, list[dict[str, Any]]]:
        extra_files = {
            DROPPED_FILE: [row._asdict() for row in self.dropped],
            ID_ORDER_FILE: [{"user": user, "item": item} for user, item in self.id_order],
        }
        return super().to_pickles() | {name: rows for name, rows in extra_files.items() if rows}


def attach_dropped_rows(dataset: Dataset) -> Dataset:
    """Return `dataset` with the extra files that `data.py --out` wrote beside it, if any."""
    if not (directory := dataset.index_directory):
        return dataset
    dropped = read_optional_pickle(directory / DROPPED_FILE, to_dropped)
    id_order = read_optional_pickle(directory / ID_ORDER_FILE, to_pair)
    if not (dropped or id_order):
        return dataset
    return ReviewDataset(dataset.name, dataset.records, dropped, None, directory, id_order)


def read_optional_pickle[T](file: DatasetPath, convert: Callable[[Any], T]) -> list[T]:
    return (
        data.convert_rows(data.read_pickle(file), convert, file) if data.path_exists(file) else []
    )


def to_pair(row: dict[str, Any]) -> tuple[str, str]:
    return data.to_text(row["user"]), data.to_text(row["item"])


def to_dropped(row: dict[str, Any]) -> Dropped:
    return Dropped(*to_pair(row), None if row["rating"] is None else data.to_rating(row["rating"]))


def mask_outlier_ratings(dropped: Sequence[Dropped], low: float, high: float) -> list[Dropped]:
    """Replace by None each rating far outside `low` to `high`: it is a sentinel, such as 99."""
    margin = (high - low) / 3  # so that a 1 is accepted beside ratings of 2 to 5
    ratings = {row.rating for row in dropped if row.rating is not None}
    if outliers := {rating for rating in ratings if not low - margin <= rating <= high + margin}:
        values = ", ".join(f"{rating:g}" for rating in sorted(outliers)[:5])
        log_info(
            f"ignoring dropped rows' ratings that are far outside {low:g} to {high:g}: {values}"
        )
    return [row._replace(rating=None) if row.rating in outliers else row for row in dropped]
