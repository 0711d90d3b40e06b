"""Parse cell values: missing values, and IDs that a spreadsheet or pandas has corrupted."""

import re
from collections.abc import Collection
from typing import Any

from data import InputError, to_text

# The null values of R, pandas, SQL and Excel. Case-sensitive, as "Nan" and "Na" are also names.
MISSING_VALUES = {
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "None",
    "\\N",
}
MISSING_VALUES |= {"#NAME?", "#REF!", "#VALUE!"}
MISSING_RATINGS = {word.lower() for word in MISSING_VALUES}
SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")  # 9.78044E+12


def to_cell(value: Any) -> str:
    """Return `value` as stripped text, or "" if it is one of MISSING_VALUES."""
    text = "" if value is None else to_text(value).strip()
    return "" if text in MISSING_VALUES else text


def to_id(value: Any) -> str:
    if SCIENTIFIC_NOTATION.fullmatch(text := to_cell(value)):
        raise InputError(
            f"a spreadsheet has rounded the ID {text!r}, so different IDs may have become one. "
            "Export the file again with that column as text"
        )
    return text


def check_id_spellings(location_by_id: dict[str, str], role: str) -> None:
    """Raise if the IDs include both 7 and 7.0, as when pandas casts a column to float."""
    for key, location in location_by_id.items():
        if (match := re.fullmatch(r"(\d+)[.,]0+", key)) and match[1] in location_by_id:
            raise InputError(
                f"{location}: the {role} {key!r} is also written {match[1]!r}. If they are one "
                f"{role}, export the file again with that column as text"
            )


def is_zero_ambiguous(ratings: Collection[float]) -> bool:
    """Return whether 0 may mean "not rated": scales that end at 5 or 10 usually start at 1."""
    nonzero = set(ratings) - {0}
    return 0 in ratings and bool(nonzero) and min(nonzero) >= 0.5 and max(nonzero) in (5, 10)
