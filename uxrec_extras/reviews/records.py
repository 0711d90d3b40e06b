"""Convert whole reviews to the paper's records, with one feature and one sentence each.

data.py calls it:

    python data.py reviews.csv [--columns user=...,text=...] [--out DIR]

With a split column, no held-out text may affect the training records, the ratings that are
trained on, or the numbering of IDs. Of a held-out row, those use only its user and its item.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np

import data
from data import (
    MIN_RECORDS,
    PARTS,
    Dataset,
    DatasetPath,
    InputError,
    ReadOptions,
    Record,
    log_info,
    track_progress,
)
from uxrec_extras import features
from uxrec_extras.reviews import cells, ratings
from uxrec_extras.reviews.copies import Copies, Pair
from uxrec_extras.reviews.dataset import Dropped, ReviewDataset, mask_outlier_ratings
from uxrec_extras.reviews.rows import Review, RowCollector
from uxrec_extras.reviews.tables import COLUMN_NAMES, Row, Table
from uxrec_extras.reviews.templates import Template

MAX_GIVEN_WORDS = 20  # a lowercase line of this length is already in the paper's format


def read_review_file(name: str, path: Path, options: ReadOptions) -> Dataset:
    """Read the review file `path`, and log its columns and the counts of dropped rows."""
    table = Table(path, list(COLUMN_NAMES), options.columns, options.encoding)
    return make_dataset(name, table, table, options)


def read_other_pickle(
    name: str, pickled_rows: list[dict[str, Any]], file: DatasetPath, options: ReadOptions
) -> Dataset:
    """Read flat records, or Sentires' output, as the objects of a JSON file are read."""
    # The table does not open `file`: it only names it in messages.
    table = Table(cast(Path, file), list(COLUMN_NAMES), options.columns, options.encoding)
    objects = [(f"{file}, record {index}", row) for index, row in enumerate(pickled_rows)]
    return make_dataset(name, table, table.iterate_object_rows(objects, objects), options)


def make_dataset(
    name: str, table: Table, table_rows: Iterable[Row], options: ReadOptions
) -> ReviewDataset:
    rows = RowCollector(table, table_rows, options)
    columns = ", ".join(f"{role}={names[0]!r}" for role, names in table.matched_columns.items())
    log_info(f"{rows.file}: columns {columns}")
    ratings.drop_sentinel_ratings(rows)
    ratings.check_zeros(rows)
    ratings.check_rating_column(rows)
    check_parts(rows, rows.parts.values())
    copies = drop_copies(rows)
    usable_records = make_records(rows)
    # A held-out row counts for --min-reviews whether or not its text gives a record.
    pairs = {record[:2] for record in usable_records} | set(filter(rows.is_held_out, rows.parts))
    core = find_k_core(pairs, options.min_reviews)
    records = [record for record in usable_records if record[:2] in core]
    advice = format_sparsity_advice(rows, usable_records)
    report_counts(rows, records, len(usable_records), advice)
    parts = make_column_split(rows, records) if rows.parts else None
    dropped = collect_dropped_rows(rows, records, copies)
    id_order = [pair for pair in rows.parts if pair in core]
    return ReviewDataset(name, records, dropped, parts, id_order=id_order, sparsity_advice=advice)


# ---- Features and sentences ----


def make_records(rows: RowCollector) -> list[Record]:
    """Return a record for each review that has a sentence with a feature."""
    sentences, clauses = {}, {}  # one per line; clauses are split as in the paper's data
    for pair, review in track_progress(rows.reviews.items(), "splitting sentences"):
        sentences[pair] = "\n".join(features.split_sentences(review.text))
        clauses[pair] = "\n".join(features.split_clauses(sentences[pair]))
    training_pairs = [pair for pair in rows.reviews if not rows.is_held_out(pair)]
    # If a toolkit labelled the file, a review that it left without a template has no feature.
    has_label_column = not rows.table.matched_columns.keys().isdisjoint(("template", "sentence"))
    is_labelled = has_label_column and any(rows.reviews[pair].templates for pair in training_pairs)
    check_language(rows, {pair: clauses[pair] for pair in training_pairs}, is_labelled)
    texts = [] if is_labelled else [clauses[pair] for pair in training_pairs]
    feature_words, opinion_words = features.find_words(features.sample_texts(texts))
    all_features = feature_words | {rows.reviews[pair].feature for pair in training_pairs}
    records = []
    for pair, review in track_progress(rows.reviews.items(), "finding features"):
        text, template = clauses[pair], get_given_template(review)
        if template and template.sentence == review.text.lower():
            sentences[pair] = features.normalize_whitespace(features.strip_markup(review.text))
        if text and not template:
            picked = features.pick_sentence(text, feature_words, opinion_words, review.feature)
            template = Template(*picked) if picked else None
        if not template:
            rows.drop_counts["no sentence with a feature"] += 1
            continue
        mentions = [given.feature for given in review.templates]
        mentions = mentions or sorted(all_features.intersection(features.split_words(text)))
        fields = *pair, review.rating, *template, " ".join(mentions), sentences[pair]
        records.append(Record._make(fields))
    return records


def get_given_template(review: Review) -> Template | None:
    """Return the row's own feature and sentence, if it has both."""
    if review.templates:
        return review.templates[0]
    if not review.feature:
        return None
    text = review.text
    is_sentence = text == text.lower() and "\n" not in text and len(text.split()) <= MAX_GIVEN_WORDS
    sentence = features.strip_markup(review.sentence or (text if is_sentence else ""))
    sentence = features.normalize_whitespace(sentence.replace(features.OMISSION, ""))
    return Template(review.feature, review.opinion, sentence) if sentence else None


def check_language(rows: RowCollector, texts: dict[Pair, str], is_labelled: bool) -> None:
    """Raise if `texts` cannot be split into words, or need features and are not English."""
    if sum(bool(features.UNSPACED_SCRIPT.search(text)) for text in texts.values()) > len(texts) / 2:
        raise InputError(
            f"{rows.file} is in a script without spaces, so each sentence would be scored as one "
            "word. Put spaces between the words, and add a feature column"
        )
    reviews = {pair: rows.reviews[pair] for pair in texts}
    unlabelled = [
        texts[pair] for pair, row in reviews.items() if not (row.feature or row.templates)
    ]
    if not is_labelled and len(unlabelled) > len(texts) / 2 and not features.is_english(unlabelled):
        raise InputError(
            f"{rows.file} is mostly not English, and has no feature column. Features are found "
            "only in English: add a column named feature"
        )


# ---- Filtering ----


def drop_copies(rows: RowCollector) -> Copies:
    """Drop duplicate reviews, and return the `Copies` of the training rows.

    Each part is compared with itself and the parts before it, and loses only its own rows.
    """
    reviews: dict[Pair, tuple[float, str]] = {}
    copies_by_part = {}
    for part in PARTS if rows.parts else ["train"]:
        earlier_pairs = set(reviews)
        for pair, review in rows.reviews.items():
            if rows.parts.get(pair, "train") == part:
                reviews[pair] = review.rating, review.text
        copies_by_part[part] = copies = Copies(reviews, earlier_pairs)
        rows.drop_reviews(copies.duplicates - earlier_pairs, "copy of another review")
    return copies_by_part["train"]


def format_sparsity_advice(rows: RowCollector, records: list[Record]) -> str:
    """Describe the data set that --min-reviews 1 gives, which has all of `records`."""
    dataset = Dataset(rows.file, records)
    verb = "would keep" if rows.options.min_reviews > 1 else "keeps"
    advice = (
        f"--min-reviews 1 {verb} {len(records)} reviews by {len(dataset.user_ids)} users of "
        f"{len(dataset.item_ids)} items"
    )
    try:
        if not rows.parts:
            dataset.split(1)
    except InputError:
        advice += ", too few per user and item for a random split: use a larger export"
    return advice


def report_counts(rows: RowCollector, kept: list[Record], usable_count: int, advice: str) -> None:
    """Log the row counts, or raise if too few are `kept` of the `usable_count` records."""
    min_reviews = rows.options.min_reviews
    rows.drop_counts["too few reviews"] = usable_count - len(kept)
    reasons = ", ".join(f"{reason} {count}" for reason, count in rows.drop_counts.items() if count)
    summary = f"read {len(kept) + rows.drop_counts.total()} rows, kept {len(kept)}"
    summary += f"; dropped: {reasons or 'none'}"
    if usable_count < MIN_RECORDS:
        raise InputError(
            f"{rows.file} has {usable_count} usable reviews, and an 8:1:1 split needs at least "
            f"{MIN_RECORDS} records ({summary})"
        )
    if len(kept) < MIN_RECORDS:
        raise InputError(
            f"{rows.file} is too sparse for --min-reviews {min_reviews} ({summary}). {advice}"
        )
    values = [record.rating for record in kept]
    log_info(f"{rows.file}: {summary}; ratings {min(values):g} to {max(values):g}")
    if len(kept) < usable_count / 2:
        log_info(f"{rows.file}: --min-reviews {min_reviews} drops most usable reviews. {advice}")


def find_k_core(pairs: set[Pair], min_count: int) -> set[Pair]:
    """Return the largest subset of `pairs` in which each user and item has `min_count` pairs."""
    pairs_by_id: dict[tuple[int, str], set[Pair]] = {}  # of each user (0, ID) and item (1, ID)
    for pair in pairs:
        for key in enumerate(pair):
            pairs_by_id.setdefault(key, set()).add(pair)
    rare_ids = [key for key in pairs_by_id if len(pairs_by_id[key]) < min_count]
    while rare_ids:
        for pair in list(pairs_by_id[rare_ids.pop()]):
            for key in enumerate(pair):
                pairs_by_id[key].discard(pair)
                if len(pairs_by_id[key]) == min_count - 1:
                    rare_ids.append(key)
    return set().union(*pairs_by_id.values())


def check_parts(rows: RowCollector, part_names: Iterable[str]) -> None:
    """Raise if the file has a split column, and one of PARTS is not in `part_names`."""
    present = set(part_names)
    if rows.parts and (missing := [part for part in PARTS if part not in present]):
        raise InputError(
            f"{rows.file}: the column {rows.get_column_name('split')!r} gives no usable "
            f"{missing[0]} row. Add some, or remove the column to get a random 8:1:1 split"
        )


def make_column_split(rows: RowCollector, records: list[Record]) -> data.Parts:
    """Return the split that the split column defines."""
    column, names = rows.get_column_name("split"), [rows.parts[record[:2]] for record in records]
    check_parts(rows, names)
    parts = {part: np.flatnonzero(np.array(names) == part) for part in PARTS}
    users, items = ({records[index][field] for index in parts["train"]} for field in (0, 1))
    held_out = filter(rows.is_held_out, rows.reviews)
    cold_start_count = sum(user not in users or item not in items for user, item in held_out)
    sizes = ", ".join(f"{part} {len(indices)}" for part, indices in parts.items())
    log_info(
        f"{rows.file}: using the split in its column {column!r}: {sizes}; "
        f"{cold_start_count} held-out rows have a user or an item with no training row"
    )
    return parts


def collect_dropped_rows(
    rows: RowCollector, records: list[Record], copies: Copies
) -> list[Dropped]:
    """Return the pairs with no record. A rating that must not be trained on is None."""
    pairs = {record[:2] for record in records}
    rated_pairs = pairs.union(filter(rows.is_held_out, rows.parts))
    rated_products = {(user, copies.find_product(item)) for user, item in rated_pairs}
    values = [record.rating for record in records if not rows.is_held_out(record[:2])]
    candidates = [
        Dropped(*pair, None if rows.is_held_out(pair) else rating)
        for pair, rating in rows.ratings.items()
        if pair not in pairs
    ]
    candidates = mask_outlier_ratings(candidates, min(values), max(values))
    values += [row.rating for row in candidates if row.rating is not None]
    is_zero_ambiguous = not rows.options.zero and cells.is_zero_ambiguous(values)
    dropped = []
    for user, item, rating in candidates:
        # A rating under another variant of the same product is a copy of that one.
        key = user, copies.find_product(item)
        if key in rated_products or (is_zero_ambiguous and rating == 0):
            rating = None
        elif rating is not None:
            rated_products.add(key)
        dropped.append(Dropped(user, item, rating))
    if count := sum(row.rating is not None for row in dropped):
        log_info(f"{rows.file}: {count} of the dropped rows keep their rating")
    return dropped
