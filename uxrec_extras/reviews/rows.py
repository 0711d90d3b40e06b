"""Validate a table's rows, and keep one review for each (user, item) pair."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import data
from data import InputError, ReadOptions, log_info, track_progress
from uxrec_extras import features
from uxrec_extras.reviews import cells
from uxrec_extras.reviews.copies import Pair
from uxrec_extras.reviews.tables import PAIR_ROLES, Row, Table, is_number
from uxrec_extras.reviews.templates import Template, parse_templates

PART_NAMES = {name: "validation" for name in ("validation", "valid", "val", "dev")}
PART_NAMES |= {"train": "train", "training": "train", "test": "test", "testing": "test"}
TEXT_ROLES = ("template", "sentence", "text")  # their cells may contain templates


class Review(NamedTuple):
    rating: float
    text: str
    location: str
    # The rest are empty unless the row has them.
    feature: str
    opinion: str
    sentence: str
    templates: list[Template]


class RowCollector:
    """Keeps the first complete review of each (user, item) pair, and counts the dropped rows."""

    def __init__(self, table: Table, rows: Iterable[Row], options: ReadOptions) -> None:
        self.table, self.file, self.options = table, str(table.path), options
        self.drop_counts: Counter[str] = Counter()  # of dropped rows, by reason
        self.repeat_counts: Counter[str] = Counter()  # of repeated pairs, by user
        self.reviews: dict[Pair, Review] = {}
        self.ratings: dict[Pair, float | None] = {}  # of every pair, with a review or not
        self.parts: dict[Pair, str] = {}  # likewise, if there is a split column
        self.id_locations: dict[str, dict[str, str]] = {"user": {}, "item": {}}  # first occurrences
        for location, values in track_progress(rows, "reading rows"):
            try:
                if reason := self.add_row(dict(zip(table.roles, values, strict=True)), location):
                    self.drop_counts[reason] += 1
            except InputError as error:
                raise InputError(f"{location}: {error}") from error
        self.check_ids()
        self.log_mojibake()

    def get_column_name(self, role: str) -> str:
        return self.table.matched_columns[role][0]

    def is_held_out(self, pair: Pair) -> bool:
        """Without a split column no pair is held out, as the split is made from the records."""
        return self.parts.get(pair, "train") != "train"

    def list_ratings(self) -> list[float]:
        return [rating for rating in self.ratings.values() if rating is not None]

    def drop_reviews(self, pairs: Iterable[Pair], reason: str) -> None:
        for pair in pairs:
            del self.reviews[pair]
            self.drop_counts[reason] += 1

    def add_row(self, row: dict[str, Any], location: str) -> str:
        """Store `row`, a value for each role, and return ""; or return why it is dropped."""
        templates = extract_templates(row)
        for role, value in row.items():
            if isinstance(value, dict | list | tuple):
                raise InputError(
                    f"the {role} column {self.get_column_name(role)!r} has a nested value, not "
                    f"text or a number. Flatten it, or choose another with --columns {role}=NAME"
                )
        user, item = pair = cells.to_id(row["user"]), cells.to_id(row["item"])
        for role, key in zip(PAIR_ROLES, pair, strict=True):
            if key:
                self.id_locations[role].setdefault(key, location)
        if not (user and item):
            return "no user or item"
        rating = self.parse_rating(cells.to_cell(row["rating"]))
        is_repeated = pair in self.reviews
        if "split" in self.table.matched_columns:
            # The first row decides a pair's part, even if it has no text.
            part = self.parse_part(cells.to_cell(row["split"]))
            is_repeated |= self.parts.setdefault(pair, part) != part
        if is_repeated:
            self.repeat_counts[user] += 1
            return "repeated pair"
        if rating is not None or pair not in self.ratings:
            self.ratings[pair] = rating
        if any(isinstance(row[r], str) and len(row[r]) > data.MAX_CHARACTERS for r in TEXT_ROLES):
            return f"over {data.MAX_CHARACTERS} characters"
        feature, opinion, sentence = (
            cells.to_cell(row[role]).lower() for role in ("feature", "opinion", "sentence")
        )
        sentence = "" if is_number(sentence) else sentence  # an index, beside the text column
        if not (text := cells.to_cell(row["text"]) or sentence):
            return "no text"
        if rating is None:
            return "no rating"
        self.reviews[pair] = Review(rating, text, location, feature, opinion, sentence, templates)
        return ""

    def parse_rating(self, cell: str) -> float | None:
        rating = None if cell.lower() in cells.MISSING_RATINGS else data.to_rating(cell)
        return None if rating == 0 and self.options.zero == "unrated" else rating

    def parse_part(self, cell: str) -> str:
        if cell.lower() not in PART_NAMES:
            raise InputError(
                f"the column {self.get_column_name('split')!r} has {cell[:40]!r}, which is not "
                "train, validation or test. If it does not define a split, rename it"
            )
        return PART_NAMES[cell.lower()]

    def check_ids(self) -> None:
        for role, location_by_id in self.id_locations.items():
            cells.check_id_spellings(location_by_id, role)
            if not location_by_id and self.drop_counts["no user or item"]:
                raise InputError(
                    f"{self.file}: the {role} column {self.get_column_name(role)!r} is empty in "
                    f"every row. Choose another with --columns {role}=NAME"
                )
        for user, count in self.repeat_counts.most_common(1):
            if count > max(self.repeat_counts.total() / 5, 2):
                log_info(
                    f"{self.file}: {count} repeated pairs are by the user {user!r}. If that is the "
                    "name of all anonymous users, empty it in the file, or give each an ID"
                )

    def log_mojibake(self) -> None:
        texts = (review.text for review in self.reviews.values())
        if matches := list(filter(None, map(features.DECODED_TWICE.search, texts))):
            start, end = matches[0].span()
            example = matches[0].string[max(start - 10, 0) : end + 10]
            log_info(
                f"{self.file}: {len(matches)} reviews have text that was decoded twice, such as "
                f"{example!r}. Those sentences are never shown as reasons"
            )


def extract_templates(row: dict[str, Any]) -> list[Template]:
    """Return the templates of `row`, and replace each cell that has some by their sentences."""
    row_templates: list[Template] = []
    for role in TEXT_ROLES:
        if (templates := parse_templates(row[role])) or row[role] in ([], "[]"):
            row[role] = "\n".join(dict.fromkeys(template.sentence for template in templates))
            row_templates = row_templates or templates
    if row_templates and not row["text"]:
        row["text"] = row_templates[0].sentence
    return [template for template in row_templates if template.sentence.strip()]
