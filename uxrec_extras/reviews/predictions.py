"""Read another system's predictions, for `train.py --score FILE`."""

from pathlib import Path
from typing import NamedTuple

import data
import metrics
from data import InputError
from uxrec_extras.reviews import cells
from uxrec_extras.reviews.tables import PAIR_ROLES, Table

COLUMNS_FLAG = "--prediction-columns"
OUTPUT_ROLES = ("text", "rating")


class Predictions(NamedTuple):
    """Outputs by (user, item). At least one of `texts` and `ratings` is not None."""

    texts: dict[tuple[str, str], str] | None  # None without a text column
    ratings: dict[tuple[str, str], float] | None  # omits empty cells; None if there are no others
    column_names: dict[str, str]  # the header of each role that the file has


def read_predictions(path: Path, columns: str, encoding: str) -> Predictions:
    """Read the table `path`. `columns` is the value of COLUMNS_FLAG."""
    table = Table(path, PAIR_ROLES + OUTPUT_ROLES, columns, encoding, OUTPUT_ROLES, COLUMNS_FLAG)
    outputs: dict[tuple[str, str], tuple[str, float | None]] = {}
    for location, (user, item, text, rating) in table:
        try:
            pair = cells.to_id(user), cells.to_id(item)
            text, rating = cells.to_cell(text), cells.to_cell(rating)
            output = text, data.to_rating(rating) if rating else None
            if len(metrics.words(text)) > metrics.MAX_WORDS:
                raise InputError(f"the text has more than {metrics.MAX_WORDS} words")
            if outputs.setdefault(pair, output) != output:
                raise InputError("an earlier row has another prediction for the same pair")
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
    if not outputs:
        raise InputError(f"{path} has a header and no rows")
    column_names = {role: names[0] for role, names in table.matched_columns.items()}
    texts = {pair: text for pair, (text, _) in outputs.items()} if "text" in column_names else None
    ratings = {pair: rating for pair, (_, rating) in outputs.items() if rating is not None}
    if texts is None and not ratings:
        raise InputError(
            f"{path}: found no text column and no ratings among {table.format_header()}. Name "
            f"their columns with {COLUMNS_FLAG} text=NAME,rating=NAME"
        )
    return Predictions(texts, ratings or None, column_names)
